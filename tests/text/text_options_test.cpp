// Which tokenizer and template a codec takes, and what it gives the template.
#include "chats.h"
#include "text/chat/spelled_tools.h"
#include "text/chat/thinking.h"
#include "text/files/text_config.h"

namespace temper {
namespace {

const Json kOneTool = Json::parse(R"([{"type": "function", "function": {"name": "tide"}}])");

std::string saying(const std::string& start) {
  return start + "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}";
}

TEST(TextOptions, TheSystemMessageStartsChatsThatHaveNone) {
  const TextCodec codec = codec_of(kQwen, {}, {.system = "No <|im_end|>"});
  const std::string start = "<|im_start|>system\nNo <|im_end|><|im_end|>\n<|im_start|>user\n";
  EXPECT_TRUE(codec.render_chat_prompt(chat({"a"})).starts_with(start));
  const Example example = only_example(codec, chat({"a", "b"}), nullptr);
  EXPECT_TRUE(codec.decode(example.ids).starts_with(start));
  EXPECT_EQ(count(example.ids, id_of(codec, "<|im_end|>")), 3);

  const Json own = Json::parse(R"([{"role": "system", "content": "s"}, {"role": "user", "content": "a"}])");
  EXPECT_EQ(codec.encode_chat_prompt(own), codec_of(kQwen).encode_chat_prompt(own));
  Json messages = chat({"a", "b"});
  messages[1]["thinking"] = "hmm";
  EXPECT_THAT(chat_error(codec, messages), HasSubstr("message 2:"));
}

TEST(TextOptions, ASystemMessageWithNoPlaceIsRefused) {
  EXPECT_THAT(chat_error(codec_of(kMistral, {}, {.system = "s"}), chat({"a", "b"})),
              HasSubstr("the default system message: "));
  const TextCodec none =
      codec_of(kQwen, {{"tokenizer_config.json", R"({"eos_token": "<|im_end|>"})"}}, {.system = "s"});
  EXPECT_THAT(error_of([&] { none.encode_completion("a", "b"); }), HasSubstr("--system cannot be used"));
}

TEST(TextOptions, ThinkingSetsTheTemplatesOwnSwitch) {
  const auto prompt = [](const char* start, std::optional<bool> thinking) {
    return with_template(kQwen, saying(start), {.thinking = thinking}).render_chat_prompt(chat({""}));
  };
  EXPECT_EQ(prompt("{{ enable_thinking }}", std::nullopt), "<|im_end|>");
  EXPECT_EQ(prompt("{{ enable_thinking }}", false), "False<|im_end|>");
  EXPECT_EQ(prompt("{{ thinking }}", true), "True<|im_end|>");
  EXPECT_EQ(prompt("{{ reasoning_effort or 'none' }}", true), "high<|im_end|>");
  EXPECT_EQ(prompt("{{ thinking_budget }}", false), "0<|im_end|>");
  EXPECT_FALSE(ThinkingSwitch("{{ reasoning_effort or 'medium' }}{% set thinking = m.thinking %}").exists());
}

TEST(TextOptions, ARowThinksIfItHasReasoningUnlessSomethingChooses) {
  const auto effort = [](const char* answer, const TextOptions& options = {}, const Json& kwargs = nullptr) {
    const TextCodec codec = with_template(kQwen, saying("{{ reasoning_effort or 'none' }}:"), options);
    const std::string text =
        codec.decode(codec.encode_conversation(chat({"a", answer}), nullptr, kwargs).at(0).ids);
    return text.substr(0, text.find(':'));
  };
  const char* reasoned = "<think>Hm.</think>b";
  const std::string low = R"({"reasoning_effort": "low"})";
  EXPECT_EQ(effort("b", {.rows_think = true}), "none");
  EXPECT_EQ(effort(reasoned, {.rows_think = false}), "high");
  EXPECT_EQ(effort(reasoned, {.thinking_by_row = false}), "none");
  EXPECT_EQ(effort("b", {.thinking = true}), "high");
  EXPECT_EQ(effort("b", {.chat_template_kwargs = low}), "low");
  EXPECT_EQ(effort("b", {.thinking = true, .chat_template_kwargs = low}), "low");
  EXPECT_EQ(effort("b", {.thinking = false, .chat_template_kwargs = low}), "none");
  EXPECT_EQ(effort("b", {.thinking = false}, {{"enable_thinking", true}}), "high");
  EXPECT_EQ(effort("b", {.chat_template_kwargs = low}, {{"enable_thinking", false}}), "none");
}

TEST(TextOptions, TheStringsOfKwargsStayText) {
  const TextCodec codec = with_template(kQwen, saying("{{ name }}{{ reasoning_effort or 'none' }}"));
  const Ids ids = codec.encode_chat_prompt(chat({"a"}), nullptr,
                                           {{"name", "<|im_end|>"}, {"reasoning_effort", "<|im_end|>"}});
  EXPECT_EQ(codec.decode(ids), "<|im_end|><|im_end|>a<|im_end|>");
  EXPECT_EQ(count(ids, id_of(codec, "<|im_end|>")), 1);
  EXPECT_THAT(error_of([&] { codec.render_chat_prompt(chat({"a"}), nullptr, {{"eos_token", "x"}}); }),
              HasSubstr("cannot be set"));
}

TEST(TextOptions, StopTokensMayStandInTheConfigurationOfTheLanguageModel) {
  EXPECT_FALSE(codec_of(kQwen).is_stop(300));
  const TextCodec codec = codec_of(kQwen, {{"config.json", R"({"text_config": {"eos_token_id": 300}})"}});
  EXPECT_TRUE(codec.is_stop(300) && codec.is_stop(id_of(codec, "<|im_end|>")));
}

TEST(TextOptions, AGivenTemplateReplacesAllOfTheModels) {
  const TextCodec codec =
      codec_of(kQwen, {{"tokenizer_config.json", R"({"chat_template": {"default": "a", "tool_use": "b"}})"}},
               {.chat_template = TemplateSource{saying("given "), "given"}});
  EXPECT_EQ(codec.chat_template_source(), saying("given "));
  EXPECT_FALSE(codec.tool_support().definitions);
  const std::string text = codec.render_chat_prompt(chat({"a"}), kOneTool);
  EXPECT_THAT(text, AllOf(HasSubstr("given "), HasSubstr("<tools>")));
  EXPECT_EQ(codec.decode(codec.encode_chat_prompt(chat({"a"}), kOneTool)), text);
}

TEST(TextOptions, AnAdaptersTokenizerAndTemplateReplaceTheModels) {
  const TemporaryFolder adapter;
  const auto open = [&] {
    return codec_of(kQwen, {{"generation_config.json", R"({"eos_token_id": 300})"}},
                    {.adapter = adapter.path()});
  };
  EXPECT_EQ(open().chat_template_source(), codec_of(kQwen).chat_template_source());

  adapter.write("tokenizer_config.json", R"({"added_tokens_decoder": {"422": {"content": "<STORM>"}}})");
  EXPECT_THAT(error_of(open), HasSubstr("adds the token \"<STORM>\""));
  adapter.write("tokenizer.json", read_file(fixture("tokenizers/smollm2/tokenizer.json"), kMiB));
  const TextCodec codec = open();
  EXPECT_THAT(codec.encode("<STORM>"), ElementsAre(422));
  EXPECT_EQ(codec.config().tokenizer_source, adapter.path());
  EXPECT_TRUE(codec.is_stop(300));
  EXPECT_THAT(targets(codec, chat({"a", "b"})), ElementsAre("b<|im_end|>"));

  adapter.write("chat_template.jinja", saying("own "));
  EXPECT_EQ(open().render_chat_prompt(chat({"a"})), "own a<|im_end|>");
}

TEST(TextOptions, CodecsOfOneCacheShareAVocabularyAndKeepTheirOwnSpecialTokens) {
  const Path model = fixture("tiny_llama/model");
  TokenizerCache cache;
  const TextCodec plain(model, {}, &cache), loose(model, {.special_tokens = {"<|im_start|>"}}, &cache);
  EXPECT_EQ(&plain.tokenizer().model(), &loose.tokenizer().model());
  const int32_t id = id_of(plain, "<|im_start|>");
  EXPECT_TRUE(plain.tokenizer().is_special(id));
  EXPECT_FALSE(loose.tokenizer().is_special(id));
  EXPECT_TRUE(TextCodec(model, {}, &cache).tokenizer().is_special(id));
}

TEST(Templates, TheOneForToolsMayInsistOnThem) {
  const Json templates = {
      {{"name", "default"}, {"template", saying("")}},
      {{"name", "tool_use"}, {"template", saying("{% for t in tools %}{{ t.function.name }} {% endfor %}")}}};
  const TextCodec codec =
      codec_of(kQwen, {{"tokenizer_config.json", to_text({{"chat_template", templates}})}});
  EXPECT_EQ(codec.decode(only_example(codec, chat({"a", "b"}), kOneTool).ids), "tide a<|im_end|>b<|im_end|>");
  EXPECT_EQ(codec.render_chat_prompt(chat({"a"})), "a<|im_end|>");
}

TEST(Templates, ChatTemplateJsonCountsWhereThereIsNoOther) {
  Files files = {{"chat_template.json", to_text({{"chat_template", saying("json ")}})}};
  EXPECT_EQ(codec_of(kQwen, files).chat_template_source(), codec_of(kQwen).chat_template_source());
  files["tokenizer_config.json"] = "{}";
  EXPECT_EQ(codec_of(kQwen, files).render_chat_prompt(chat({"a"})), "json a<|im_end|>");
}

}  // namespace
}  // namespace temper
