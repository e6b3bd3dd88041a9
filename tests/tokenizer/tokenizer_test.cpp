#include "text/tokenizer/tokenizer.h"

#include "base/json.h"
#include "base/utf8.h"
#include "support/support.h"
#include "text/tokenizer/readers.h"

namespace temper {
namespace {

using Ids = std::vector<int32_t>;
using ::testing::Contains;
using ::testing::Not;

const char* const kStyles[] = {"smollm2", "llama3", "llama2", "metaspace"};

Path style_file(const std::string& style, const char* name = "tokenizer.json") {
  return fixture("tokenizers") / style / name;
}

Tokenizer load(const SortedJson& spec) {
  const TemporaryFolder folder;
  return read_tokenizer_json(folder.write("tokenizer.json", spec.dump()));
}

SortedJson patched(const SortedJson& patch) {
  static const auto base = read_json_object<SortedJson>(style_file("metaspace"));
  SortedJson spec = base;
  spec.merge_patch(patch);
  return spec;
}

Tokenizer load_patched(const std::string& patch) { return load(patched(SortedJson::parse(patch))); }

void expect_reference(const Tokenizer& tokenizer, const SortedJson& expected) {
  ASSERT_FALSE(expected["encoded"].empty());
  for (const SortedJson& pair : expected["encoded"])
    EXPECT_EQ(ids_of(tokenizer.encode(pair[0].get<std::string>())), pair[1].get<Ids>()) << pair[0].dump();
  for (const SortedJson& pair : expected["decoded"])
    EXPECT_EQ(tokenizer.decode(pair[0].get<Ids>()), pair[1].get<std::string>()) << pair[0].dump();
}

std::vector<std::string> pieces(const Tokenizer& tokenizer, const std::string& text,
                                const EncodeOptions& options = {}) {
  std::vector<std::string> result;
  for (const Token& token : tokenizer.encode(text, options))
    result.push_back(text.substr(token.range.begin, token.range.size()));
  return result;
}

#if __has_include(<rapidcheck.h>)
std::string random_text() {
  std::string text;
  for (const uint32_t bits : *rc::gen::arbitrary<std::vector<uint32_t>>()) {
    const uint32_t code = bits % 3 == 0 ? bits % 0x110000 : " the\n1'"[bits % 7];
    if ((code < 0xD800 || code > 0xDFFF) && code != U'▁') text += utf8::encode(code);
  }
  return text;
}
#endif

TEST(Tokenizer, EachStyleMatchesTheReference) {
  for (const char* style : kStyles) {
    SCOPED_TRACE(style);
    const Tokenizer tokenizer = read_tokenizer_json(style_file(style));
    const auto expected = read_json_object<SortedJson>(style_file(style, "expected.json"));
    expect_reference(tokenizer, expected);
    EXPECT_EQ(tokenizer.prefix(), expected["prefix"].get<Ids>());
  }
}

TEST(Tokenizer, EachOptionMatchesTheReference) {
  const SortedJson variants = SortedJson::parse(read_file(fixture("tokenizers/variants.json"), kMiB));
  ASSERT_GT(variants.size(), 30U);
  for (const SortedJson& variant : variants) {
    SCOPED_TRACE(variant["name"].get<std::string>());
    expect_reference(load(patched(variant["patch"])), variant);
  }
}

TEST(Tokenizer, ReadsWhatThePostProcessorAddsOnBothSides) {
  const Tokenizer tokenizer = load_patched(R"({"post_processor": {
      "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "</s>"}}],
      "special_tokens": {"</s>": {"ids": [2]}}}})");
  EXPECT_THAT(tokenizer.prefix(), ElementsAre(1));
  EXPECT_THAT(tokenizer.suffix(), ElementsAre(2));
}

TEST(Tokenizer, OldMetaspaceWithoutPrefixSpaceNeverPrepends) {
  const Tokenizer tokenizer =
      load_patched(R"({"pre_tokenizer": {"add_prefix_space": false, "prepend_scheme": null}})");
  EXPECT_THAT(ids_of(tokenizer.encode("a")), ElementsAre(*tokenizer.find("a")));
}

TEST(Tokenizer, StripsTheEndOfFusedText) {
  const Tokenizer tokenizer = load_patched(R"({"decoder": {"decoders": [{"type": "Fuse"},
      {"type": "Strip", "content": "a", "start": 2, "stop": 2}]}})");
  const int32_t a = *tokenizer.find("a");
  const int32_t b = *tokenizer.find("b");
  EXPECT_EQ(tokenizer.decode(Ids{a, a, a, b, a, a, b, a, a, a}), "abaaba");
}

TEST(Tokenizer, RangesAreInTheInput) {
  const Tokenizer bytes = read_tokenizer_json(style_file("smollm2"));
  EXPECT_THAT(pieces(bytes, " the<|im_end|>12ø"), ElementsAre(" the", "<|im_end|>", "1", "2", "ø", "ø"));
  const Tokenizer composing = load_patched(R"({"normalizer": {"type": "NFKC"}})");
  EXPECT_THAT(pieces(composing, "ｔhe</s>e\u0301"), ElementsAre("ｔhe", "</s>", "e\u0301"));
}

TEST(Tokenizer, PlainRangesHoldNoSpecialTokens) {
  const Tokenizer tokenizer = read_tokenizer_json(style_file("smollm2"));
  const int32_t end = *tokenizer.find("<|im_end|>");
  const std::string text = "<|im_end|><call><|im_end|><|im_end|>";
  const std::vector<ByteRange> plain = {{10, 17}};  // the added token and one byte of the special one
  const Ids ids = ids_of(tokenizer.encode(text, {.plain = plain}));
  EXPECT_EQ(std::count(ids.begin(), ids.end(), end), 2);
  EXPECT_EQ(ids[1], tokenizer.find("<call>"));
  EXPECT_EQ(ids.back(), end);
  EXPECT_EQ(tokenizer.decode(ids), text);
}

TEST(Tokenizer, MergesCannotBuildASpecialTokenInPlainText) {
  for (const char* style : {"smollm2", "llama3"}) {  // by merges, and by ignore_merges
    Tokenizer tokenizer = read_tokenizer_json(style_file(style));
    const int32_t id = tokenizer.add_token({.content = "er", .special = true});
    const std::vector<ByteRange> plain = {{0, 2}};
    EXPECT_THAT(ids_of(tokenizer.encode("er")), ElementsAre(id));
    EXPECT_THAT(ids_of(tokenizer.encode("er", {.plain = plain})), Not(Contains(id)));
  }
}

TEST(Tokenizer, ABreakSplitsATokenWithoutAddingASpace) {
  const Tokenizer tokenizer = read_tokenizer_json(style_file("llama2"));
  const std::vector<uint32_t> breaks = {4};
  EXPECT_THAT(pieces(tokenizer, "the the"), ElementsAre("the", " the"));
  EXPECT_EQ(pieces(tokenizer, "the the", {.breaks = breaks})[1], " ");
  EXPECT_EQ(tokenizer.decode(ids_of(tokenizer.encode("the the", {.breaks = breaks}))), "the the");
}

// GPT-2's pattern leaves the last of several spaces to the word that follows, if one does.
TEST(Tokenizer, WhatPrecedesABreakHasTheIdsThatItHasAlone) {
  const Tokenizer tokenizer = read_tokenizer_json(style_file("smollm2"));
  for (const std::string prompt : {"the\n\n", "the  ", "the    "}) {
    const std::vector<uint32_t> breaks = {static_cast<uint32_t>(prompt.size())};
    const Ids alone = ids_of(tokenizer.encode(prompt));
    Ids ids = ids_of(tokenizer.encode(prompt + "the", {.breaks = breaks}));
    EXPECT_EQ(tokenizer.decode(ids), prompt + "the");
    ids.resize(alone.size());
    EXPECT_EQ(ids, alone);
  }
}

TEST(Tokenizer, TakesAMegabyteWithoutSpaces) {
  std::string text;
  while (std::ssize(text) < kMiB) text += "theanswer";
  for (const char* style : {"llama3", "llama2"}) {
    const Tokenizer tokenizer = read_tokenizer_json(style_file(style));
    const Ids ids = ids_of(tokenizer.encode(text));
    EXPECT_LT(ids.size(), text.size() * 3 / 4);
    EXPECT_TRUE(tokenizer.decode(ids) == text);
  }
}

TEST(Tokenizer, RefusesByName) {
  const auto split = [](const std::string& regex) {
    return R"({"pre_tokenizer": {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": ")" + regex +
           "\"}}}";
  };
  const std::pair<std::string, std::string> cases[] = {
      {R"({"model": {"type": "WordPiece"}})", "model \"WordPiece\""},
      {R"({"model": {"dropout": 0.1}})", "dropout"},
      {R"({"model": {"end_of_word_suffix": "</w>"}})", "end_of_word_suffix"},
      {R"({"model": {"merges": ["a zzz"]}})", "\"zzz\", which is not in the vocabulary"},
      {R"({"model": {"vocab": {"new": 5}}})", "share the id 5"},
      {R"({"model": {"vocab": {"new": 4000000000}}})", "found 4000000000"},
      {R"({"normalizer": {"type": "Nmt"}})", "normalizer \"Nmt\""},
      {R"({"pre_tokenizer": {"type": "Whitespace"}})", "pre-tokenizer \"Whitespace\""},
      {R"({"pre_tokenizer": {"prepend_scheme": "twice"}})", "prepend_scheme \"twice\""},
      {R"({"post_processor": {"type": "BertProcessing"}})", "post-processor \"BertProcessing\""},
      {R"({"decoder": {"type": "WordPiece"}})", "decoder \"WordPiece\""},
      {R"({"decoder": {"decoders": [{"type": "Fuse"}, {"type": "ByteFallback"}]}})", "after Fuse"},
      {split("("), "cannot compile"},
      {split(R"(\\w+)"), "\\w"},
      {split("a{1,3}+"), "{n,m}+"}};
  for (const auto& refused : cases) {
    EXPECT_THAT(error_of([&] { load_patched(refused.first); }),
                AllOf(HasSubstr("tokenizer.json: "), HasSubstr(refused.second)));
  }
}

TEST(Tokenizer, RefusesTextThatIsNotUtf8) {
  const Tokenizer tokenizer = read_tokenizer_json(style_file("smollm2"));
  EXPECT_THAT(error_of([&] { tokenizer.encode("caf\xE9"); }), HasSubstr("0xE9 at offset 3"));
}

TEST(Tokenizer, RefusesRulesThatRunAway) {
  const SortedJson doubling = {{"type", "Replace"}, {"pattern", {{"String", "a"}}}, {"content", "aa"}};
  const Tokenizer tokenizer =
      load(patched({{"normalizer", {{"type", "Sequence"}, {"normalizers", SortedJson(60, doubling)}}}}));
  EXPECT_THAT(error_of([&] { tokenizer.encode("a"); }), HasSubstr("grow past"));
}

#if __has_include(<rapidcheck.h>)
TEST(Tokenizer, AnyTextComesBackAndItsRangesCoverIt) {
  for (const char* style : {"smollm2", "llama3", "llama2"}) {
    const Tokenizer tokenizer = read_tokenizer_json(style_file(style));
    EXPECT_TRUE(rc::check(style, [&] {
      const std::string text = random_text();
      const std::vector<Token> tokens = tokenizer.encode(text);
      RC_ASSERT(tokenizer.decode(ids_of(tokens)) == text);
      size_t covered = 0;
      for (const Token& token : tokens) {
        RC_ASSERT(token.range.begin <= covered && covered <= token.range.end);
        covered = token.range.end;
      }
      RC_ASSERT(covered == text.size());
    }));
  }
}

TEST(Tokenizer, ADamagedFileWorksOrGivesAnError) {
  const SortedJson base = patched(SortedJson::object());
  SortedJson settings = base;
  settings["model"]["vocab"] = {{"a", 0}};
  settings["model"]["merges"] = {{"a", "b"}};
  const SortedJson leaves = settings.flatten();
  const SortedJson values =
      SortedJson::parse(R"([null, true, -1, 7, 1e99, "", "Sequence", "é", [], [[]], {}])");
  EXPECT_TRUE(rc::check([&] {
    const int leaf = *rc::gen::resize(100, rc::gen::inRange<int>(0, leaves.size()));
    SortedJson::json_pointer place(std::next(leaves.begin(), leaf).key());
    if (*rc::gen::arbitrary<bool>()) place = place.parent_pointer();
    SortedJson spec = base;
    spec[place] = values[*rc::gen::resize(100, rc::gen::inRange<int>(0, values.size()))];
    try {
      const Tokenizer tokenizer = load(spec);
      const std::string text = tokenizer.decode(ids_of(tokenizer.encode(" a <s>🦊")));
      RC_ASSERT(utf8::valid_length(text) == text.size());
    } catch (const Error& error) {
      RC_ASSERT(std::string(error.what()).find('\n') == std::string::npos);
    }
  }));
}
#endif

}  // namespace
}  // namespace temper
