// Requests as they are read, and answers as they are written.

#include "server/http/server.h"
#include "server/openai/answer.h"
#include "support/support.h"

namespace temper::server {
namespace {

const char* const kFullChat = R"({
  "model": "m", "messages": [{"role": "user", "content": "Hi"}], "n": 2, "max_completion_tokens": 9,
  "temperature": 0.5, "top_k": 7, "top_p": 0.25, "min_p": 0.125, "repetition_penalty": 1.5, "seed": -1,
  "presence_penalty": -1, "frequency_penalty": 2, "logit_bias": {"12": -100}, "stop": ["a", "b"],
  "logprobs": true, "top_logprobs": 3, "stream": true, "stream_options": {"include_usage": true},
  "tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "auto", "user": "u",
  "response_format": {"type": "text"}, "audio": null, "reasoning_effort": "low",
  "chat_template_kwargs": {"enable_thinking": true, "unset": null}})";
const char* const kFullCompletion = R"({
  "prompt": ["a", [1, 2]], "n": 2, "best_of": 2, "max_tokens": 5.0, "logprobs": 0, "stop": "x", "top_k": -1,
  "echo": false})";

// "param: message"
std::string refusal(Endpoint endpoint, const std::string& body) {
  try {
    parse_request(endpoint, body);
  } catch (const HttpError& error) {
    EXPECT_EQ(error.status, 400);
    return error.param + ": " + error.what();
  }
  return "accepted";
}

TEST(ApiRequest, ReadsEveryParameterOfAChat) {
  const ApiRequest request = parse_request(Endpoint::kChat, kFullChat);
  const SamplingOptions& s = request.generation.sampling;
  EXPECT_THAT((std::vector{s.temperature, s.top_p, s.min_p, s.repetition_penalty, s.presence_penalty,
                           s.frequency_penalty}),
              ElementsAre(0.5, 0.25, 0.125, 1.5, -1, 2));
  EXPECT_EQ(s.top_k, 7);
  EXPECT_EQ(s.seed, UINT64_MAX);
  EXPECT_THAT(s.logit_bias, ElementsAre(std::pair(12, -100.0F)));
  EXPECT_THAT(request.generation.stop, ElementsAre("a", "b"));
  EXPECT_EQ(request.generation.max_tokens, 9);
  EXPECT_EQ(request.generation.logprobs, 3);
  EXPECT_EQ(request.model, "m");
  EXPECT_EQ(request.n, 2);
  EXPECT_TRUE(request.stream && request.include_usage);
  EXPECT_EQ(request.tools.size(), 1);
  EXPECT_EQ(request.reasoning_effort, "low");
  EXPECT_EQ(request.template_kwargs, Json({{"enable_thinking", true}}));
}

TEST(ApiRequest, ReadsPromptsOfEachFormWithOpenAisDefaults) {
  const ApiRequest request = parse_request(Endpoint::kCompletions, kFullCompletion);
  const Prompt ids = std::vector<int32_t>{1, 2};
  EXPECT_THAT(request.prompts, ElementsAre(Prompt("a"), ids));
  EXPECT_THAT(parse_request(Endpoint::kCompletions, R"({"prompt": [1, 2]})").prompts, ElementsAre(ids));
  EXPECT_THAT(request.generation.stop, ElementsAre("x"));
  EXPECT_EQ(request.generation.logprobs, 0);
  EXPECT_EQ(request.generation.max_tokens, 5);
  EXPECT_EQ(request.generation.sampling.temperature, 1);
  EXPECT_EQ(request.generation.sampling.top_p, 1);
  EXPECT_EQ(request.generation.sampling.top_k, 0);
}

TEST(ApiRequest, NamesTheParameterThatItRefuses) {
  const auto expect_refusals = [](Endpoint endpoint, const char* sound, const char* changes) {
    for (const Json& change : Json::parse(changes)) {
      Json body = Json::parse(sound);
      body.update(change);
      const std::string key = change.begin().key();
      EXPECT_THAT(refusal(endpoint, to_text(body)),
                  AllOf(::testing::StartsWith(key), HasSubstr(": \"" + key)))
          << change;
    }
  };
  expect_refusals(Endpoint::kChat, kFullChat, R"([
    {"messages": null}, {"model": 1}, {"n": 0}, {"n": 129}, {"n": 1.5}, {"temperature": -1}, {"temperature": "0"},
    {"top_p": 1.1}, {"top_k": -2}, {"min_p": 2}, {"repetition_penalty": 0}, {"presence_penalty": 3},
    {"seed": 1.5}, {"seed": 1e30}, {"max_tokens": 10}, {"max_completion_tokens": 0}, {"stream": 1},
    {"stop": ""}, {"stop": [1]}, {"stop": {"a": "b"}}, {"logprobs": 1}, {"top_logprobs": 21},
    {"top_logprobs": 1, "logprobs": false}, {"logit_bias": {"x": 1}}, {"logit_bias": {"": 1}},
    {"logit_bias": {"99999999999": 1}}, {"logit_bias": {"1": 101}}, {"logit_bias": [[1, 1]]},
    {"stream_options": {"other": 1}}, {"stream_options": {}, "stream": false},
    {"response_format": {"type": "json_object"}}, {"modalities": ["audio"]}, {"store": true}, {"functions": []},
    {"reasoning_effort": "some"}, {"tool_choice": "required"}, {"parallel_tool_calls": false}, {"tools": [1]},
    {"tools": [{"type": "custom"}]}, {"tools": [{"function": {"name": "f", "strict": true}}]},
    {"chat_template_kwargs": []}, {"chat_template_kwargs": {"messages": []}}, {"chat_template_kwargs": {"a b": 1}},
    {"chat_template_kwargs": {"enable_thinking": "no"}}, {"prompt": "a"}, {"temprature": 0}])");
  expect_refusals(Endpoint::kCompletions, kFullCompletion, R"([
    {"prompt": null}, {"prompt": []}, {"prompt": [[]]}, {"prompt": 1}, {"prompt": [1, "a"]}, {"prompt": [-1]},
    {"prompt": [4294967297]}, {"prompt": ["a", "b"], "n": 65}, {"echo": true}, {"suffix": "s"}, {"best_of": 3},
    {"logprobs": true}, {"messages": []}])");
}

TEST(ApiRequest, RefusesABodyThatIsNotAnObjectOfSaneDepth) {
  EXPECT_THAT(refusal(Endpoint::kChat, ""), HasSubstr("not valid JSON"));
  EXPECT_THAT(refusal(Endpoint::kChat, "{\"model\": \"\xFF\"}"), HasSubstr("not valid JSON"));
  EXPECT_THAT(refusal(Endpoint::kChat, "[]"), HasSubstr("must be a JSON object, got array"));
  EXPECT_THAT(refusal(Endpoint::kChat, std::string(100000, '[')), HasSubstr("nested more than 128 levels"));
}

TEST(ApiAnswer, HasReasoningAndCallsApartFromTheContent) {
  const TextCodec codec(fixture("tiny_llama/model"));
  const std::vector<GenerationEvent> events = {{.reasoning = "Hm."},
                                               {.calls = {{"add", "{}"}}},
                                               {.ending = Ending::kStopToken, .calls = {{"add", "{ }"}}}};
  ApiRequest request = parse_request(Endpoint::kChat, R"({"model": "m", "messages": []})");
  ApiAnswer answer(request, codec);
  for (const GenerationEvent& event : events) answer.gather(0, event);
  const Json choice = answer.whole()["choices"][0];
  EXPECT_EQ(choice["finish_reason"], "tool_calls");
  EXPECT_EQ(choice["message"]["content"], nullptr);
  EXPECT_EQ(choice["message"]["reasoning_content"], "Hm.");
  EXPECT_EQ(choice["message"]["tool_calls"][1]["function"], Json({{"name", "add"}, {"arguments", "{ }"}}));

  request.stream = true;
  ApiAnswer stream(request, codec);
  EXPECT_EQ(stream.chunks(0, events[0]).back()["choices"][0]["delta"], Json({{"reasoning_content", "Hm."}}));
  for (const int index : {0, 1})
    EXPECT_EQ(stream.chunks(0, events[index + 1])[0]["choices"][0]["delta"]["tool_calls"][0]["index"], index);
}

#if __has_include(<rapidcheck.h>)

// Anything but an HttpError escapes, and fails the property.
void check_refused_or_in_range(Endpoint endpoint, const std::string& body) {
  try {
    const ApiRequest request = parse_request(endpoint, body);
    RC_ASSERT(request.n >= 1 && request.n * std::max<int64_t>(std::ssize(request.prompts), 1) <= kMaxChoices);
    RC_ASSERT(request.generation.max_tokens.value_or(1) >= 1);
    RC_ASSERT(request.generation.logprobs.value_or(0) <= kMaxTopLogprobs);
    RC_ASSERT(request.generation.sampling.temperature >= 0 && request.generation.sampling.top_p <= 1);
    RC_ASSERT(request.prompts.empty() == (endpoint == Endpoint::kChat));
  } catch (const HttpError& error) {
    RC_ASSERT(error.status == 400 && std::string(error.what()).find('\n') == std::string::npos);
  }
}

TEST(ApiRequest, AnyValueAnywhereIsRefusedOrInRange) {
  const Json values =
      Json::parse(R"([null, true, false, 0, -1, 1, 129, 0.5, 1e308, -1e308, 18446744073709551615,
      -9223372036854775808, "", "x\n", "none", [], {}, [null], [[]], [0, [0]], {"1": {}}, {"function": []}])");
  EXPECT_TRUE(rc::check([&] {
    for (int round = 0; round < 10; ++round) {
      const bool chat = *rc::gen::arbitrary<bool>();
      Json body = Json::parse(chat ? kFullChat : kFullCompletion);
      Json* place = &body;
      do {
        place =
            &*std::next(place->begin(), *rc::gen::resize(100, rc::gen::inRange<int>(0, std::ssize(*place))));
      } while (place->is_structured() && *rc::gen::arbitrary<bool>());
      *place = values[*rc::gen::resize(100, rc::gen::inRange<size_t>(0, values.size()))];
      check_refused_or_in_range(chat ? Endpoint::kChat : Endpoint::kCompletions, to_text(body));
    }
  }));
}

TEST(ApiRequest, DamagedTextIsRefusedOrInRange) {
  EXPECT_TRUE(rc::check([](bool chat, uint16_t at, uint8_t length, const std::string& noise) {
    std::string body = chat ? kFullChat : kFullCompletion;
    body.replace(at % body.size(), length % 4, noise.substr(0, 3));
    check_refused_or_in_range(chat ? Endpoint::kChat : Endpoint::kCompletions, body);
  }));
}

#endif

}  // namespace
}  // namespace temper::server
