// Templates whose finished conversations do not show each answer after its prompt and before a stop token.
#include "chats.h"

namespace temper {
namespace {

using ::testing::EndsWith;

// ChatML, in which `answer` writes an assistant's message `m` and `opening` ends the generation prompt.
std::string chatml(const std::string& answer, const std::string& opening = "") {
  return "{% for m in messages %}<|im_start|>{{ m.role }}:{% if m.role == 'assistant' %}" + answer +
         "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
         "{% if add_generation_prompt %}<|im_start|>assistant:" +
         opening + "{% endif %}";
}

TextCodec with_markers(const std::string& source, const TextOptions& options = {}) {
  return codec_of(kQwen,
                  {{"tokenizer_config.json", R"({"eos_token": "<|endoftext|>",
                    "additional_special_tokens": ["<|next|>", "<|user|>", "<|call|>", "<|calls|>"]})"},
                   {"chat_template.jinja", source}},
                  options);
}

const Json kTwoAnswers = chat({"a", "b", "c", "d"});
constexpr const char* kClosed = "{{ m.content }}<|im_end|>";

Json reasoned(const char* key) {
  Json messages = chat({"Why?", "Because."});
  messages[1][key] = "Hmm.";
  return messages;
}

Json calling(int calls) {
  Json messages = chat({"a", ""});
  for (int i = 0; i < calls; ++i)
    messages[1]["tool_calls"].push_back({{"name", "f"}, {"arguments", {{"n", i}}}});
  return messages;
}

TEST(Answers, FollowAThinkBlockThatThePromptCloses) {
  for (const char* block : {"<think>\n</think>", "<|channel>thought\n<channel|>", "</think>"}) {
    const TextCodec codec = with_markers(chatml(kClosed, block));
    EXPECT_THAT(answers_after_their_prompts(codec, kTwoAnswers), ElementsAre("b<|im_end|>", "d<|im_end|>"));
    EXPECT_THAT(chat_error(codec, chat({"a", "<think>why</think>b"})), HasSubstr("leaves no place for it"));
  }
  const TextCodec half = with_markers(chatml("</think>" + std::string(kClosed), "<think></think>"));
  EXPECT_THAT(answers_after_their_prompts(half, kTwoAnswers), ElementsAre("b<|im_end|>", "d<|im_end|>"));
}

TEST(Answers, CloseAnOpenBlockAsTheTemplateDoes) {
  const TextCodec codec = with_markers(
      chatml("{{ '<mull>\n' + m.thinking + '\n<said>' if m.thinking else '<said>' }}" + std::string(kClosed),
             "<mull>{{ '\n' }}"));
  EXPECT_THAT(answers_after_their_prompts(codec, kTwoAnswers),
              ElementsAre("\n<said>b<|im_end|>", "\n<said>d<|im_end|>"));
  EXPECT_THAT(targets(codec, reasoned("thinking")), ElementsAre("Hmm.\n<said>Because.<|im_end|>"));

  const TextCodec empty = with_markers(chatml("<think></think>" + std::string(kClosed), "<think>"));
  EXPECT_THAT(targets(empty, reasoned("thinking")), ElementsAre("Hmm.</think>Because.<|im_end|>"));
}

TEST(Answers, ThatAreEarlierEndInTheTokenThatClosesTheLast) {
  const TextCodec codec =
      with_markers(chatml("{{ m.content }}{{ '<|im_end|>' if loop.last else '<|next|>' }}"));
  EXPECT_THAT(answers_after_their_prompts(codec, kTwoAnswers), ElementsAre("b<|im_end|>", "d<|im_end|>"));
  EXPECT_FALSE(codec.is_stop(id_of(codec, "<|next|>")));

  const TextCodec stops =
      with_markers(chatml("{{ m.content }}{{ '<|im_end|>' if loop.last else eos_token }}"));
  EXPECT_THAT(targets(stops, kTwoAnswers), ElementsAre("b<|endoftext|>", "d<|im_end|>"));
}

TEST(Answers, ThatNothingClosesEndInEosOrInTheHeaderThatTheModelStopsAt) {
  const std::string source =
      "{% for m in messages %}{{ '<|user|>' if m.role == 'user' else '<|next|>' }}{{ m.content }}{% endfor %}"
      "{{ '<|next|>' if add_generation_prompt }}";
  EXPECT_THAT(answers_after_their_prompts(with_markers(source), kTwoAnswers),
              ElementsAre("b<|endoftext|>", "d<|endoftext|>"));
  const TextCodec codec = codec_of(
      kQwen, {{"tokenizer_config.json",
               R"({"eos_token": "<|endoftext|>", "additional_special_tokens": ["<|user|>", "<|next|>"]})"},
              {"generation_config.json", R"({"eos_token_id": [0, 422]})"},
              {"chat_template.jinja", source}});
  EXPECT_THAT(targets(codec, kTwoAnswers), ElementsAre("b<|user|>", "d<|user|>"));
}

TEST(Answers, RunPastAMarkerToTheModelsOwnStopToken) {
  const TextCodec codec = with_markers(chatml("{{ m.content }}<|next|><|endoftext|>"));
  EXPECT_THAT(targets(codec, chat({"a", "b"})), ElementsAre("b<|next|><|endoftext|>"));
  EXPECT_FALSE(codec.is_stop(id_of(codec, "<|next|>")));
}

TEST(Answers, WithAStopTokenInsideAreRefused) {
  EXPECT_THAT(chat_error(with_markers(chatml("<|im_end|>" + std::string(kClosed))), chat({"a", "b"})),
              HasSubstr("inside the answer"));
}

TEST(Answers, ThatCallEndInTheTokenAfterAllCalls) {
  const TextCodec codec =
      with_markers(chatml("{% for c in m.tool_calls %}{{ c | tojson }}<|call|>{% endfor %}{{ m.content }}{{ "
                          "'<|calls|>' if m.tool_calls else '<|im_end|>' }}"));
  EXPECT_THAT(targets(codec, calling(2)), ElementsAre(EndsWith("1}}<|call|><|calls|>")));
  EXPECT_TRUE(codec.is_stop(id_of(codec, "<|calls|>")));
  EXPECT_FALSE(codec.is_stop(id_of(codec, "<|call|>")));
}

TEST(Answers, WithACallThatTheTemplateSkipsAreRefused) {
  const TextCodec codec =
      with_markers(chatml("{{ m.tool_calls[0] | tojson if m.tool_calls }}" + std::string(kClosed)));
  EXPECT_THAT(targets(codec, calling(1)), ElementsAre(EndsWith("0}}<|im_end|>")));
  EXPECT_THAT(chat_error(codec, calling(2)), HasSubstr("\"tool_calls\" after the first"));
}

TEST(Answers, GiveArgumentsAsTextToATemplateThatJoinsThem) {
  const TextCodec codec = with_markers(chatml(
      "{% for c in m.tool_calls %}{% set f = c.function or c %}{{ f.name + f.arguments }}{% endfor %}" +
      std::string(kClosed)));
  EXPECT_THAT(targets(codec, calling(1)), ElementsAre(R"(f{"n":0}<|im_end|>)"));
}

TEST(Answers, ReachATemplateThatTakesOnlyParts) {
  const TextCodec codec = with_markers(
      "{% for m in messages %}{{ m.role }}:{% for part in m.content %}{{ part.text }}{% endfor "
      "%}<|im_end|>{% endfor %}"
      "{{ 'assistant:' if add_generation_prompt }}");
  EXPECT_THAT(targets(codec, kTwoAnswers), ElementsAre("b<|im_end|>", "d<|im_end|>"));
}

TEST(Answers, KeepReasoningUnderAnyOfItsNames) {
  for (const char* read : {"reasoning_content", "thinking", "reasoning"}) {
    const std::string key = std::string("m.") + read;
    const TextCodec codec =
        with_markers(chatml("{% if " + key + " %}<think>{{ " + key + " }}</think>{% endif %}" + kClosed));
    for (const char* given : {"reasoning_content", "thinking", "reasoning"})
      EXPECT_THAT(targets(codec, reasoned(given)), ElementsAre("<think>Hmm.</think>Because.<|im_end|>"));
  }
}

TEST(Answers, GiveAThinkBlockToATemplateAsItsKey) {
  const TextCodec codec =
      with_markers(chatml("{{ '<a>' + m.thinking + '<b>' if m.thinking }}" + std::string(kClosed)));
  for (const char* answer : {"<think>\nHmm.\n</think>\n\nSo.", "[THINK]Hmm.[/THINK]So."})
    EXPECT_THAT(targets(codec, chat({"a", answer})), ElementsAre("<a>Hmm.<b>So.<|im_end|>"));
}

TEST(Answers, JoinTextAndReasoningWhereATemplateTakesOnlyOneBesideACall) {
  const TextCodec codec =
      with_markers(chatml("{{ raise_exception('both') if m.tool_calls and m.thinking and m.content }}{{ "
                          "m.thinking }}{{ m.content }}"
                          "{{ m.tool_calls[0] | tojson if m.tool_calls }}<|im_end|>"));
  Json messages = calling(1);
  messages[1].update({{"content", "Wait."}, {"reasoning", "Hmm."}});
  EXPECT_THAT(targets(codec, messages), ElementsAre(HasSubstr("Hmm.\n\nWait.{")));
}

TEST(Answers, HaveTheirTextBeforeTheirCallsWhereTheTemplateWouldPutItAfterTheResult) {
  const TextCodec codec = with_markers(
      "{% for m in messages if m.role != 'tool' %}{{ m.tool_calls | tojson + '<|call|>' if m.tool_calls }}"
      "{{ messages | selectattr('role', 'eq', 'tool') | map(attribute='content') | join if m.tool_calls }}"
      "{{ m.content }}{{ '<|im_end|>' if m.role == 'user' or (loop.last and not m.tool_calls) }}{% endfor "
      "%}");
  Json messages = calling(1);
  messages[1]["content"] = "Wait.";
  messages.push_back({{"role", "tool"}, {"content", "Fine."}});
  EXPECT_THAT(codec.render_chat_prompt(messages), AllOf(HasSubstr("Wait.[{"), EndsWith("<|call|>Fine.")));
}

TEST(Answers, HoldReasoningAsABlockWhereTheTemplateReadsNoKey) {
  const std::string source = chatml(kClosed, "{{ '<think></think>' if enable_thinking is false }}");
  EXPECT_THAT(targets(with_markers(source), reasoned("reasoning")),
              ElementsAre("<think>\nHmm.\n</think>\n\nBecause.<|im_end|>"));
  EXPECT_THAT(chat_error(with_markers(source, {.thinking = false}), reasoned("reasoning")),
              HasSubstr("give --thinking on"));
}

TEST(Answers, ThatTheTemplateWouldShortenAreRefused) {
  const TextCodec codec =
      with_markers(chatml("{% set p = m.content.split('</think>') %}{% if p[1:] %}<think>{{ "
                          "p[0].split('<think>')[-1] }}</think>{% endif %}"
                          "{{ p[-1].replace('#', '') }}<|im_end|>"));
  EXPECT_THAT(targets(codec, chat({"a", "<think>Easy.</think>b"})),
              ElementsAre("<think>Easy.</think>b<|im_end|>"));
  for (const auto& [answer, reason] :
       {std::pair{"<think>Easy.</think>First write </think> and then it.", "has </think> in it"},
        {"Well: <think>Easy.</think>b", "think block"},
        {"one # two", "or changes it"}}) {
    EXPECT_THAT(chat_error(codec, chat({"a", answer})), AllOf(HasSubstr("message 2"), HasSubstr(reason)));
    EXPECT_THAT(chat_error(codec, chat({"a", answer, "c", "d"})),
                AllOf(HasSubstr("message 2"), HasSubstr(reason)));
  }
}

TEST(Answers, ThatSpeakOfTheClosingTagAreNotReasoning) {
  const TextCodec codec = with_markers(chatml(kClosed, "<think>"));
  EXPECT_THAT(targets(codec, chat({"a", "Write </think> last."})),
              ElementsAre("\n</think>\n\nWrite </think> last.<|im_end|>"));
}

TEST(Answers, AfterADroppedMessageAreRefusedThoughItsTextStandsElsewhere) {
  Json messages = chat({"yes", "b"});
  messages.insert(messages.begin(), Json{{"role", "system"}, {"content", "yes"}});
  const TextCodec codec = with_markers(
      "{% set messages = messages | rejectattr('role', 'eq', 'system') | list %}" + chatml(kClosed));
  EXPECT_THAT(chat_error(codec, messages), HasSubstr("message 1: the model's chat template leaves out"));
}

TEST(Answers, FollowTheirPromptsWhereOnlyOneOfALongChatDiffers) {
  std::vector<std::string> texts(60, "a");
  texts[20] = "hush";
  for (const char* opening : {"{{ '<think></think>' if messages | length == 41 }}",
                              "{{ '<think></think>' if messages[-1].content == 'hush' }}"}) {
    const TextCodec codec = with_markers(chatml(kClosed, opening));
    const std::vector<Example> examples = codec.encode_conversation(chat(texts), nullptr);
    ASSERT_EQ(examples.size(), 2U);
    EXPECT_THAT(codec.decode(examples[0].ids), EndsWith("assistant:<think></think>a<|im_end|>"));
    EXPECT_EQ(targets(codec, examples[1]), std::vector<std::string>(29, "a<|im_end|>"));
  }
}

TEST(Answers, ToABlankQuestionAreMarked) {
  const TextCodec codec = codec_of(kQwen);
  EXPECT_TRUE(only_example(codec, chat({"a", "b", " ", "d"}), nullptr).empty_prompt);
  EXPECT_FALSE(only_example(codec, chat({"a", "b", ""}), nullptr).empty_prompt);
  EXPECT_TRUE(codec.encode_completion("", "b").empty_prompt);
  EXPECT_FALSE(codec.encode_completion("a", "b").empty_prompt);
  EXPECT_FALSE(codec.encode_document("b").empty_prompt);
}

}  // namespace
}  // namespace temper
