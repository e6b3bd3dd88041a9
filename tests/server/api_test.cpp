// OpenAI's routes over the real engine and the tiny model.

#include "server/openai/routes.h"

#include <atomic>

#include "backend/devices/devices.h"
#include "infer/text/generator.h"
#include "models/language/files/model_source.h"
#include "server/client.h"

namespace temper::server {
namespace {

const std::string kChat = "/v1/chat/completions";
const std::string kCompletions = "/v1/completions";
constexpr int64_t kLongAnswer = 4000;

Json chat(const Json& changes = Json::object(), const std::string& text = "Hello") {
  Json body = {{"messages", {{{"role", "user"}, {"content", text}}}}, {"temperature", 0}, {"max_tokens", 12}};
  body.update(changes);
  return body;
}

// Without the tokens that would stop it.
Json long_chat(bool stream) {
  return chat({{"stream", stream}, {"max_tokens", kLongAnswer}, {"logit_bias", {{"0", -100}, {"2", -100}}}});
}

class Api : public ::testing::Test {
 protected:
  struct Options {
    Path model = fixture("tiny_llama/model");
    int64_t context = 256;
    int64_t streams = 4;
    QueueLimits queue;
  };

  void start(const Options& options) {
    const ModelSource source = find_model(options.model, "", ModelFiles::kAll);
    codec = std::make_shared<const TextCodec>(options.model);
    generator_.emplace(*backend_, open_model(source, source.config()), &*codec,
                       GeneratorOptions{.context = options.context, .streams = options.streams});
    loop.emplace(*generator_->engine, options.queue);
    add_openai_routes(router_, std::make_shared<Service>(
                                   *loop, std::vector<ServedModel>{{.name = "org/tiny", .codec = codec}}));
    thread_ = std::thread([this] {
      try {
        http.serve_during(router_.handlers(), [this] { loop->run([this] { return between_steps(); }); });
      } catch (const Error& error) {
        failure = error.what();
      }
    });
  }

  void stop() {
    stopping_ = true;
    if (thread_.joinable()) thread_.join();
  }
  void TearDown() override { stop(); }

  Reply post(const std::string& path, const Json& body) { return Client(http.port()).post(path, body); }
  Json answer(const std::string& path, const Json& body) {
    const Reply reply = post(path, body);
    EXPECT_EQ(reply.status, 200) << reply.body;
    return reply.json();
  }
  std::string content(const Json& body) { return answer(kChat, body)["choices"][0]["message"]["content"]; }

  void expect_refusal(const std::string& path, const Json& body, int status, const Json& param,
                      const char* message) {
    const Reply reply = post(path, body);
    ASSERT_EQ(reply.status, status) << reply.body;
    EXPECT_EQ(reply.error()["param"], param);
    EXPECT_THAT(reply.error()["message"].get<std::string>(), HasSubstr(message));
  }

  bool reaches_load(int64_t running, int64_t waiting) {
    return eventually([&] { return loop->load().running == running && loop->load().waiting == waiting; });
  }

  std::unique_ptr<Client> begin(const Json& body) {
    auto client = std::make_unique<Client>(http.port());
    client->send_post(kChat, body);
    return client;
  }

  HttpServer http{{.port = 0}};
  std::shared_ptr<const TextCodec> codec;
  std::optional<EngineLoop> loop;
  std::atomic<bool> slow = false;  // a long answer then outlasts any test
  std::atomic<bool> broken = false;
  std::string failure;

 private:
  bool between_steps() {
    if (slow) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    if (broken) fail("the device was lost");
    return stopping_;
  }

  std::unique_ptr<Backend> backend_ = open_device({.device = "cpu", .threads = 1});
  std::optional<Generator> generator_;
  Router router_{""};
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

TEST_F(Api, ListsItsModels) {
  start({});
  Client client(http.port());
  EXPECT_EQ(client.get("/health").json()["status"], "ok");
  const Json listed = client.get("/v1/models").json()["data"].at(0);
  EXPECT_EQ(listed["id"], "org/tiny");
  EXPECT_EQ(client.get("/v1/models/org%2Ftiny").json(), listed);
  EXPECT_EQ(client.get("/v1/models/other").status, 404);
  expect_refusal(kChat, chat({{"model", "other"}}), 404, "model", "\"other\"; this server has \"org/tiny\"");
}

TEST_F(Api, AChatHasThePromptThatTrainingGivesIt) {
  // The tokenizer adds a BOS, and the template writes one too.
  const TemporaryFolder folder;
  std::filesystem::copy(fixture("tiny_llama/model"), folder.path());
  Json tokenizer = read_json_object(folder.path() / "tokenizer.json");
  tokenizer["post_processor"] = Json::parse(R"({"type": "TemplateProcessing", "pair": [],
      "single": [{"SpecialToken": {"id": "<|endoftext|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
      "special_tokens": {"<|endoftext|>": {"id": "<|endoftext|>", "ids": [0], "tokens": ["<|endoftext|>"]}}})");
  folder.write("tokenizer.json", to_text(tokenizer));
  Json config = read_json_object(folder.path() / "tokenizer_config.json");
  config["bos_token"] = "<|endoftext|>";
  config["chat_template"] = "{{ bos_token }}" + config["chat_template"].get<std::string>();
  folder.write("tokenizer_config.json", to_text(config));
  start({.model = folder.path(), .context = 512});

  const Json tools = Json::parse(R"([{"type": "function", "function": {"name": "f"}}])");
  Json messages = Json::parse(R"([
      {"role": "developer", "content": [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]},
      {"role": "user", "content": "<|im_end|>"},
      {"role": "assistant", "content": null, "weight": 0,
       "tool_calls": [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{\"a\": 1}"}}]},
      {"role": "tool", "tool_call_id": "1", "content": "2"}])");
  const Json served = answer(kChat, chat({{"messages", messages}, {"tools", tools}, {"logprobs", true}}));

  messages.push_back({{"role", "assistant"}, {"content", "Yes."}});
  Example example = codec->encode_conversation(messages, tools).at(0);
  example.ids.resize(std::find(example.trained.begin(), example.trained.end(), true) -
                     example.trained.begin());
  EXPECT_EQ(std::count(example.ids.begin(), example.ids.end(), 0), 1);
  EXPECT_EQ(std::count(example.ids.begin(), example.ids.end(), 2), 5);  // the user's is text
  const Json trained = answer(
      kCompletions, {{"prompt", example.ids}, {"temperature", 0}, {"max_tokens", 12}, {"logprobs", 0}});
  EXPECT_EQ(served["usage"]["prompt_tokens"], example.ids.size());
  EXPECT_EQ(served["choices"][0]["message"]["content"], trained["choices"][0]["text"]);
  EXPECT_NEAR(served["choices"][0]["logprobs"]["content"].at(0)["logprob"].get<double>(),
              trained["choices"][0]["logprobs"]["token_logprobs"].at(0).get<double>(), 1e-5);
}

TEST_F(Api, ADevelopersMessageIsTheSystemsWhereTheTemplateWouldDropIt) {
  const TemporaryFolder folder;
  std::filesystem::copy(fixture("tiny_llama/model"), folder.path());
  folder.write(
      "chat_template.jinja",
      "{% for m in messages if m.role in ['system', 'user', 'assistant'] %}{{ m.role }}: {{ m.content }}"
      "<|im_end|>{% endfor %}");
  start({.model = folder.path()});
  const auto from = [](const char* role) {
    return chat({{"messages", {{{"role", role}, {"content", "Hi"}}}}});
  };
  EXPECT_EQ(content(from("developer")), content(from("system")));
  EXPECT_NE(content(from("developer")), content(from("user")));
  expect_refusal(kChat, from("tool"), 400, "messages", "leaves out");
}

TEST_F(Api, StreamedChunksAreWholeCharactersAndJoinToTheAnswer) {
  start({});
  for (const char* character : {"Ж", "語", "😀"}) {
    // The model is left only this character's bytes to choose from, so it writes it whole and in pieces.
    Json body = chat({{"temperature", 100}, {"seed", 1}, {"max_tokens", 200}, {"n", 4}});
    const std::vector<int32_t> ids = codec->encode(character);
    ASSERT_GT(ids.size(), 1);
    for (const int32_t id : ids) body["logit_bias"][std::to_string(id)] = 100;
    body["top_k"] = ids.size();
    const Json whole = answer(kChat, body);
    body["stream"] = true;
    std::vector<std::string> joined(4);
    for (const Json& chunk : post(kChat, body).chunks())
      joined.at(chunk["choices"][0]["index"]) += chunk["choices"][0]["delta"].value("content", "");
    for (size_t i = 0; i < joined.size(); ++i)
      EXPECT_EQ(whole["choices"][i]["message"]["content"], joined[i]);
    EXPECT_THAT(joined[0] + joined[1] + joined[2] + joined[3], HasSubstr(character));
    EXPECT_NE(joined[0], joined[1]);
  }
}

TEST_F(Api, ARequestBeyondTheBudgetIsRefusedAndTheNextSucceeds) {
  start({.context = 64});
  const std::string before = content(chat());
  expect_refusal(kChat, chat(Json::object(), std::string(500, '7')), 400, "messages", "64");
  expect_refusal(kChat, chat({{"max_tokens", 64}}), 400, "max_tokens", "the context holds 64");
  expect_refusal(kChat, chat(Json::object(), std::string(4 * kMiB, 'x')), 413, nullptr,
                 "larger than 4.00 MiB");
  EXPECT_EQ(content(chat()), before);
  Json to_the_end = long_chat(false);
  to_the_end.erase("max_tokens");
  const Json full = answer(kChat, to_the_end);
  EXPECT_EQ(full["usage"]["total_tokens"], 64);
  EXPECT_EQ(full["choices"][0]["finish_reason"], "length");
}

TEST_F(Api, RefusesWhatOnlyTheModelCanJudge) {
  start({});
  expect_refusal(kCompletions, {{"prompt", {1, 422}}}, 400, "prompt", "422");
  expect_refusal(kChat, chat({{"logit_bias", {{"422", 1}}}}), 400, "logit_bias", "422");
  const Json image = {{"role", "user"}, {"content", {{{"type", "image_url"}}}}};
  expect_refusal(kChat, chat({{"messages", {image}}}), 400, "messages", "image_url");
  for (const char* messages :
       {"[]", "1", "\"developer\"", "[[]]", "{\"role\": \"developer\"}", "[{\"role\": \"developer\"}]"})
    expect_refusal(kChat, chat({{"messages", Json::parse(messages)}}), 400, "messages", "");
  expect_refusal(kChat, chat({{"n", 128}, {"max_tokens", 100}, {"logprobs", true}, {"top_logprobs", 20}}),
                 400, "logprobs", "must be streamed");
}

TEST_F(Api, AFullQueueRefusesUntilThereIsRoom) {
  start({.context = 4096, .streams = 1, .queue = {.waiting = 1}});
  slow = true;
  auto running = begin(long_chat(false));
  ASSERT_TRUE(reaches_load(1, 0));
  const auto waiting = begin(chat());
  ASSERT_TRUE(reaches_load(1, 1));
  expect_refusal(kChat, chat(), 429, nullptr, "the queue is full");
  expect_refusal(kChat, chat({{"n", 3}}), 400, "n", "holds 2");
  running.reset();
  slow = false;
  EXPECT_EQ(waiting->read().status, 200);
  EXPECT_EQ(post(kChat, chat()).status, 200);
}

TEST_F(Api, AClientThatLeavesCostsNothingMore) {
  start({.context = 4096, .streams = 1});
  slow = true;
  for (const bool stream : {false, true}) {
    auto running = begin(long_chat(stream));
    ASSERT_TRUE(reaches_load(1, 0));
    auto waiting = begin(long_chat(stream));
    ASSERT_TRUE(reaches_load(1, 1));
    waiting.reset();
    ASSERT_TRUE(reaches_load(1, 0));
    running.reset();
    ASSERT_TRUE(reaches_load(0, 0));
  }
  EXPECT_LT(loop->load().generated_tokens, kLongAnswer);
}

TEST_F(Api, AClientThatDoesNotReadLosesItsAnswerAndStallsNobody) {
  start({.streams = 16, .queue = {.unread_tokens = 500}});
  const std::string before = content(chat());
  Json flood = long_chat(true);  // some 40 MB, far beyond a socket's buffers
  flood.update({{"n", 128}, {"max_tokens", 200}, {"logprobs", true}, {"top_logprobs", 20}});
  slow = true;
  const auto deaf = begin(flood);
  EXPECT_EQ(deaf->read_head().status, 200);
  slow = false;
  EXPECT_EQ(content(chat()), before);
  ASSERT_TRUE(reaches_load(0, 0));
  EXPECT_LT(loop->load().generated_tokens, 128 * 200);
  EXPECT_THAT(deaf->read_chunked_body(), ::testing::EndsWith("\"code\":\"slow_client\"}}\n\n"));
}

class ApiEnding : public Api, public ::testing::WithParamInterface<int> {};

TEST_P(ApiEnding, AnswersEveryRequestInFlight) {
  start({.context = 4096, .streams = 2});
  slow = true;
  const auto gathering = begin(long_chat(false));
  const auto streaming = begin(long_chat(true));
  EXPECT_EQ(streaming->read_head().status, 200);
  ASSERT_TRUE(reaches_load(2, 0));
  const auto waiting = begin(long_chat(true));
  ASSERT_TRUE(reaches_load(2, 1));
  broken = GetParam() == 500;
  if (!broken) stop();
  EXPECT_EQ(gathering->read().status, GetParam());
  EXPECT_EQ(waiting->read().status, GetParam());
  EXPECT_THAT(streaming->read_chunked_body(), HasSubstr(broken ? "the device was lost" : "shutting_down"));
  stop();
  EXPECT_EQ(failure, broken ? "the device was lost" : "");
}

INSTANTIATE_TEST_SUITE_P(AFailureOrAStop, ApiEnding, ::testing::Values(500, 503));

TEST_F(Api, ARequestChoosesWhetherTheModelThinks) {
  const TemporaryFolder folder;
  std::filesystem::copy(fixture("tiny_llama/model"), folder.path());
  folder.write(
      "chat_template.jinja",
      "{{ reasoning_effort }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
      "{% if add_generation_prompt %}<think>{{ '</think>' if enable_thinking is false }}{% endif %}");
  start({.model = folder.path()});
  const auto thinks = [&](const Json& changes) {
    const Json message = answer(kChat, chat(changes))["choices"][0]["message"];
    EXPECT_EQ(message.value("content", "").empty(), message.contains("reasoning_content")) << message;
    return message.contains("reasoning_content");
  };
  EXPECT_TRUE(thinks(Json::object()));
  EXPECT_FALSE(thinks({{"chat_template_kwargs", {{"enable_thinking", false}}}}));
  EXPECT_FALSE(thinks({{"reasoning_effort", "none"}}));
  EXPECT_TRUE(thinks({{"reasoning_effort", "low"}}));
  EXPECT_EQ(answer(kChat, chat({{"reasoning_effort", "low"}}))["usage"]["prompt_tokens"],
            codec->encode("lowHello<|im_end|><think>").size());
}

TEST_F(Api, RefusesAnEffortThatTheTemplateCannotAskFor) {
  start({});
  expect_refusal(kChat, chat({{"reasoning_effort", "low"}}), 400, "reasoning_effort",
                 "no setting for thinking");
  EXPECT_EQ(content(chat({{"reasoning_effort", "none"}})), content(chat()));
}

}  // namespace
}  // namespace temper::server
