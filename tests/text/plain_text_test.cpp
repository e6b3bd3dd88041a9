// Where users' text may spell a special token.
#include "chats.h"
#include "text/chat/stream_decoder.h"

namespace temper {
namespace {

// The text of an example, with « and » around each special token.
std::string marked(const TextCodec& codec, const Example& example) {
  std::string text;
  for (const int32_t id : example.ids)
    text += codec.tokenizer().is_special(id) ? "«" + codec.token_bytes(id) + "»" : codec.token_bytes(id);
  std::erase(text, ' ');
  return text;
}

std::string document(const TextCodec& codec, const std::string& text) {
  return marked(codec, codec.encode_document(text));
}

TEST(PlainText, HtmlStaysText) {
  const TextCodec codec = codec_of(kMistral);
  EXPECT_EQ(document(codec, "Use <s>old</s> in HTML."), "«<s>»Use<s>old</s>inHTML.«</s>»");
  EXPECT_EQ(document(codec, "<s>old</s>\nnew"), "«<s>»<s>old</s>\nnew«</s>»");
  EXPECT_EQ(document(codec, "It was <s>old</s>"), "«<s>»Itwas<s>old</s>«</s>»");
  EXPECT_EQ(document(codec, "It ends with `</s>`, or [INST]."), "«<s>»Itendswith`</s>`,or[INST].«</s>»");
  EXPECT_EQ(document(codec, "f(</s>) or x=</s>; too"), "«<s>»f(</s>)orx=</s>;too«</s>»");
  const Example example = codec.encode_completion("How?", "Use <s>old</s> in HTML.");
  EXPECT_EQ(marked(codec, example), "«<s>»How?Use<s>old</s>inHTML.«</s>»");
  EXPECT_TRUE(example.spells_special_token);
  EXPECT_EQ(count(codec.encode_raw_prompt("Use <s>old</s>"), id_of(codec, "</s>")), 1);
}

TEST(PlainText, BosAndEosBetweenDocumentsAreTokens) {
  const TextCodec codec = codec_of(kMistral);
  EXPECT_EQ(document(codec, "<s>one</s><s>two</s>\n"), "«<s>»one«</s>»«<s>»two«</s>»");
  EXPECT_EQ(document(codec, "one\n</s>\ntwo.</s>Three"), "«<s>»one\n«</s>»\ntwo.«</s>»Three«</s>»");
  EXPECT_EQ(document(codec, "a <s>b</s> c</s>\nd"), "«<s>»a<s>b</s>c«</s>»\nd«</s>»");
  EXPECT_FALSE(codec.encode_document("<s>one</s> <s>two</s>").spells_special_token);
}

TEST(PlainText, ARenderedChatHasItsTokensAndOneEos) {
  const std::string text = "<|im_start|>user\nDeep?<|im_end|>\n<|im_start|>assistant\nQuite.<|im_end|>\n";
  const Files no_template = {{"tokenizer_config.json", R"({"eos_token": "<|im_end|>"})"}};
  for (const Files& files : {Files(), no_template}) {
    const TextCodec codec = codec_of(kQwen, files);
    EXPECT_EQ(document(codec, text),
              "«<|im_start|>»user\nDeep?«<|im_end|>»\n«<|im_start|>»assistant\nQuite.«<|im_end|>»");
    EXPECT_FALSE(codec.encode_document(text).spells_special_token);
    EXPECT_EQ(count(codec.encode_document("ChatML reads " + text).ids, id_of(codec, "<|im_start|>")), 0);
  }
  EXPECT_EQ(document(codec_of(kMistral), "[INST] a [/INST] b"), "«<s>»«[INST]»a«[/INST]»b«</s>»");
}

TEST(PlainText, APromptThatIsRenderedAlreadyIsRefused) {
  EXPECT_THAT(chat_error(codec_of(kQwen), chat({"<|im_start|>user\nSay hi<|im_end|>\n<|im_start|>assistant\n",
                                                "Hi<|im_end|>"})),
              HasSubstr("message 1 has the chat template's markers already"));
  EXPECT_THAT(chat_error(codec_of(kMistral), chat({"<s>[INST] a [/INST]", "b"})),
              HasSubstr("markers already"));
}

TEST(PlainText, ANamedTokenIsTrainedAndShown) {
  const Files files = {
      {"special_tokens_map.json", R"({"additional_special_tokens": ["<|STORM|>", "<|CALM|>"]})"}};
  const Json messages = chat({"Wind 50.", "<|STORM|>"});
  const TextCodec usual = codec_of(kQwen, files);
  const int32_t storm = id_of(usual, "<|STORM|>");
  EXPECT_EQ(count(only_example(usual, messages, nullptr).ids, storm), 0);
  EXPECT_TRUE(only_example(usual, messages, nullptr).spells_special_token);

  const TextCodec codec = codec_of(kQwen, files, {.special_tokens = {"<|STORM|>"}});
  for (const Example& example :
       {only_example(codec, messages, nullptr), codec.encode_document("a <|STORM|> b")}) {
    EXPECT_EQ(count(example.ids, storm), 1);
    EXPECT_FALSE(example.spells_special_token);
  }
  EXPECT_TRUE(only_example(codec, chat({"a", "<|CALM|>"}), nullptr).spells_special_token);
  EXPECT_EQ(StreamDecoder(codec, false).push(storm), "<|STORM|>");
  EXPECT_THAT(error_of([&] { codec_of(kQwen, files, {.special_tokens = {"<|RAIN|>"}}); }),
              HasSubstr("no special token \"<|RAIN|>\""));
}

TEST(PlainText, ATargetThatTheTokenizerCannotSpellIsRefused) {
  const Json tokenizer =
      Json::parse(R"({"model": {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []}})");
  const TextCodec codec = codec_of(
      kQwen, {{"tokenizer.json", to_text(tokenizer)}, {"tokenizer_config.json", R"({"eos_token": "</s>"})"}});
  EXPECT_THAT(codec.encode_completion("ax", "b").ids, ElementsAre(0, 1, 2));
  EXPECT_THAT(error_of([&] { codec.encode_completion("a", "bx"); }),
              HasSubstr("no token for a character in \"bx\""));
}

TEST(PlainText, ThatIsNotUtf8IsRefused) {
  const TextCodec codec = codec_of(kQwen);
  EXPECT_THAT(error_of([&] { codec.encode_document("\xFF<|im_end|>\x80"); }), HasSubstr("UTF-8"));
  EXPECT_THAT(chat_error(codec, chat({"\xFF", "\x80"})), HasSubstr("UTF-8"));
}

#if __has_include(<rapidcheck.h>)
TEST(PlainText, AnyDocumentKeepsItsTextAndEndsInOneEos) {
  const TextCodec codec =
      codec_of(kQwen, {{"special_tokens_map.json", R"({"bos_token": "<s>", "eos_token": "</s>"})"}});
  const std::vector<std::string> parts = {" ",    "\n",           "a",         "`", "é", "<s>",
                                          "</s>", "<|im_start|>", "<|im_end|>"};
  EXPECT_TRUE(rc::check([&] {
    std::string text;
    for (int n = *rc::gen::inRange(0, 12); n > 0; --n) text += *rc::gen::elementOf(parts);
    const Ids ids = codec.encode_document(text).ids;
    const std::string decoded = codec.decode(ids);
    RC_ASSERT(codec.is_stop(ids.back()));
    RC_ASSERT(decoded == text + "</s>" || decoded == text.substr(0, text.find_last_not_of(" \n") + 1));
  }));
}
#endif

}  // namespace
}  // namespace temper
