#include "text/files/gguf_text.h"

#include "base/json.h"
#include "support/support.h"
#include "text/files/tokenizer_files.h"
#include "text/tokenizer/style.h"

namespace temper {
namespace {

using ::testing::Contains;
using ::testing::IsEmpty;
using Strings = std::vector<std::string>;

Json short_chat() {
  return Json::parse(
      R"([{"role": "user", "content": "Is it 1234?"}, {"role": "assistant", "content": "It's not."},
                         {"role": "user", "content": "The ferry?"}])");
}

void expect_stored_ids(const TextCodec& codec, const SortedJson& pairs) {
  ASSERT_FALSE(pairs.empty());
  for (const SortedJson& pair : pairs)
    EXPECT_EQ(codec.encode(pair[0].get<std::string>()), pair[1].get<std::vector<int32_t>>())
        << pair[0].dump();
}

class GgufText : public ::testing::Test {
 protected:
  TextCodec stored(const GgufMetadata& given) {
    GgufWriter(folder.path() / "x.gguf", given, {}).commit();
    return TextCodec(folder.path() / "x.gguf");
  }

  TextCodec exported(const TextCodec& codec) {
    caveats = add_text_to_gguf(codec, codec.tokenizer().size() + 3, metadata);
    return stored(metadata);
  }

  // A fixture's tokenizer, with changes to its two files.
  TextCodec changed(const char* style, const char* tokenizer, const char* config = "{}") {
    for (const auto& [name, patch] :
         {std::pair("tokenizer.json", tokenizer), std::pair("tokenizer_config.json", config)}) {
      auto spec = read_json_object<SortedJson>(fixture("tokenizers") / style / name);
      spec.merge_patch(SortedJson::parse(patch));
      folder.write(name, spec.dump());
    }
    return TextCodec(folder.path());
  }

  std::string refusal_with(const char* key, GgufValue value) {
    GgufMetadata given = read_gguf_metadata(fixture("gguf/llama3_tokens.gguf"));
    given.values[key] = std::move(value);
    return error_of([&] { stored(given); });
  }

  TemporaryFolder folder;
  GgufMetadata metadata;
  Strings caveats;
};

TEST_F(GgufText, ScoresGiveSentencepiecesIds) {
  const TextCodec codec(fixture("gguf/sentencepiece_tokens.gguf"));
  SortedJson pairs;
  // The file does not mark the model's own <tag> as one to look for, as llama.cpp's converter would not.
  const auto stored_ids = read_json_object<SortedJson>(fixture("meta_llama/ids.json"));
  for (const SortedJson& pair : stored_ids["llama2"]) {
    if (pair[0].get<std::string>().find("<tag>") == std::string::npos) pairs.push_back(pair);
  }
  expect_stored_ids(codec, pairs);
  EXPECT_THAT(codec.encode_raw_prompt(""), ElementsAre(1));
  EXPECT_TRUE(codec.is_stop(2));
  EXPECT_THAT(error_of([&] { codec.encode_chat_prompt(short_chat()); }),
              HasSubstr("tokenizer.chat_template"));
}

TEST_F(GgufText, WithOneScoreForAllTheIdsGiveTheOrderOfMerges) {
  metadata = read_gguf_metadata(fixture("gguf/sentencepiece_tokens.gguf"));
  std::ranges::fill(std::get<std::vector<float>>(metadata.values["tokenizer.ggml.scores"]), -1000);
  const TextCodec original(fixture("gguf/sentencepiece_tokens.gguf"));
  const std::string text = read_file(fixture("tiny_llama/rows.jsonl"), kMiB);
  EXPECT_EQ(stored(metadata).encode(text), original.encode(text));
}

TEST_F(GgufText, Llama3IsKnownByItsTokensWhereItsPreTokenizerIsNotNamed) {
  metadata = read_gguf_metadata(fixture("gguf/llama3_tokens.gguf"));
  metadata.values["general.architecture"] = std::string("llama");
  metadata.values.erase("tokenizer.ggml.pre");
  auto& tokens = std::get<Strings>(metadata.values["tokenizer.ggml.tokens"]);
  tokens.resize(128009);
  tokens.emplace_back("<|eot_id|>");
  GgufWriter(folder.path() / "x.gguf", metadata, {}).commit();
  EXPECT_EQ(read_gguf_metadata(folder.path() / "x.gguf").at<std::string>("tokenizer.ggml.pre"), "llama-bpe");
}

TEST_F(GgufText, MergesAndTheTemplateGiveTheIdsOfTheFolder) {
  const TextCodec codec(fixture("gguf/llama3_tokens.gguf"));
  const TextCodec original(fixture("tokenizers/llama3"));
  expect_stored_ids(codec,
                    read_json_object<SortedJson>(fixture("tokenizers/llama3/expected.json"))["encoded"]);
  EXPECT_EQ(codec.encode_chat_prompt(short_chat()), original.encode_chat_prompt(short_chat()));
  EXPECT_EQ(codec.encode_raw_prompt("a"), original.encode_raw_prompt("a"));
  EXPECT_EQ(codec.config().stops, original.config().stops);
}

TEST_F(GgufText, WhatCannotBeFollowedIsRefusedByName) {
  EXPECT_THAT(refusal_with("tokenizer.ggml.pre", std::string("falcon")),
              AllOf(HasSubstr("x.gguf: "), HasSubstr("found \"falcon\"")));
  EXPECT_THAT(refusal_with("tokenizer.ggml.model", std::string("t5")), HasSubstr("found \"t5\""));
  EXPECT_THAT(refusal_with("tokenizer.ggml.token_type", std::vector<int32_t>{1}),
              HasSubstr("one for each token"));
  EXPECT_THAT(refusal_with("tokenizer.ggml.tokens", Strings(9, std::string(kMiB, 'a'))), HasSubstr("8 MiB"));
  EXPECT_THAT(refusal_with("tokenizer.ggml.merges", Strings{"ab"}), HasSubstr("merge of two tokens"));
  EXPECT_THAT(refusal_with("tokenizer.ggml.eos_token_id", uint32_t{9999}), HasSubstr("found 9999"));
  EXPECT_THAT(refusal_with("tokenizer.ggml.remove_extra_whitespaces", true),
              HasSubstr("remove_extra_whitespaces"));
  EXPECT_THAT(refusal_with("tokenizer.ggml.precompiled_charsmap", std::vector<int32_t>{1}),
              HasSubstr("charsmap"));
}

TEST_F(GgufText, HarmonyStopsAtACallOrAReturnAndNotAtTheEndOfItsReasoning) {
  const auto stops = [&](const char* config, const char* token) {
    metadata = {};
    const TextCodec copy = exported(changed("smollm2", "{}", config));
    return copy.is_stop(copy.tokenizer().find(token).value());
  };
  const char* harmony = R"({"additional_special_tokens": ["<|end|>", "<|call|>", "<|return|>"]})";
  EXPECT_TRUE(stops(harmony, "<|call|>") && stops(harmony, "<|return|>"));
  EXPECT_FALSE(stops(harmony, "<|end|>"));
  EXPECT_TRUE(stops(R"({"additional_special_tokens": ["<|end|>"]})", "<|end|>"));
}

TEST_F(GgufText, Gemma4ListsItsMergesAndKeepsItsTokensSpecial) {
  const TextCodec original = changed(
      "llama2",
      R"({"normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁", "normalizers": null}})",
      R"({"additional_special_tokens": ["<|turn>", "<turn|>", "<|channel>"]})");
  const TextCodec copy = exported(original);
  EXPECT_EQ(metadata.text("tokenizer.ggml.model"), "gemma4");
  const int32_t channel = copy.tokenizer().find("<|channel>").value();
  EXPECT_EQ(metadata.at<std::vector<int32_t>>("tokenizer.ggml.token_type")[channel], 4);
  EXPECT_TRUE(copy.tokenizer().is_special(channel));
  EXPECT_TRUE(copy.is_stop(copy.tokenizer().find("<turn|>").value()));
  const std::string text = "the ferry  語\n\n<|turn>the answer";
  EXPECT_EQ(copy.encode_raw_prompt(text), original.encode_raw_prompt(text));

  metadata.values["tokenizer.ggml.model"] = std::string("llama");  // as Ollama writes it
  metadata.values.erase("tokenizer.ggml.scores");
  EXPECT_EQ(stored(metadata).encode_raw_prompt(text), original.encode_raw_prompt(text));
}

TEST_F(GgufText, AnExportGivesTheSamePromptAndStops) {
  for (const char* name : {"tokenizers/smollm2", "tokenizers/llama3", "tokenizers/llama2",
                           "tokenizers/metaspace", "meta_llama/llama2", "meta_llama/llama3"}) {
    SCOPED_TRACE(name);
    metadata = {};
    const TextCodec original(fixture(name));
    const TextCodec copy = exported(original);
    EXPECT_EQ(copy.chat_template_source(), original.chat_template_source());
    EXPECT_EQ(copy.encode_chat_prompt(short_chat()), original.encode_chat_prompt(short_chat()));
    EXPECT_EQ(copy.encode_document("It's 1234, née  x.").ids,
              original.encode_document("It's 1234, née  x.").ids);
    EXPECT_EQ(copy.tokenizer().size(), original.tokenizer().size());
    for (const int32_t id : original.config().stops) EXPECT_TRUE(copy.is_stop(id)) << id;
    if (name == std::string_view("meta_llama/llama2")) {  // whose <tag> has no space put after it
      EXPECT_THAT(caveats, ElementsAre(HasSubstr("a<tag>a")));
    } else if (name != std::string_view("tokenizers/metaspace")) {
      EXPECT_THAT(caveats, IsEmpty());
    }
  }
}

TEST_F(GgufText, ASpaceForTheFirstWordAloneIsLeftOutForChatsAndReported) {
  const TextCodec codec(fixture("tokenizers/metaspace"));
  exported(codec);
  EXPECT_FALSE(metadata.at<bool>("tokenizer.ggml.add_space_prefix"));
  EXPECT_THAT(caveats, ElementsAre(HasSubstr("such as \"Hello\"")));
  metadata = {};
  exported(changed("metaspace", "{}", R"({"chat_template": null})"));
  EXPECT_TRUE(metadata.at<bool>("tokenizer.ggml.add_space_prefix"));
  EXPECT_THAT(caveats, Contains(HasSubstr("such as \"a<")));
}

TEST_F(GgufText, AChatWithoutBosGetsNoneFromLlamaCpp) {
  exported(changed("llama3", "{}",
                   R"({"chat_template": "{% for m in messages %}{{ m.content }}<|eot_id|>{% endfor %}"})"));
  EXPECT_FALSE(metadata.at<bool>("tokenizer.ggml.add_bos_token"));
  EXPECT_THAT(caveats, ElementsAre(HasSubstr("without BOS")));
}

TEST_F(GgufText, APreTokenizerIsKnownByWhatItDoes) {
  // Qwen's rule in other words, with a token added.
  const TextCodec codec =
      changed("llama3", R"json({"normalizer": {"type": "NFC"}, "model": {"ignore_merges": false},
      "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
        {"type": "Split", "behavior": "Isolated", "pattern": {"Regex":
         "'(?i:[sdmt]|ll|ve|re)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]|\\s+(?!\\S)|\\s+"}},
        {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}]}})json",
              R"({"pad_token": "<new>"})");
  const TextCodec copy = exported(codec);
  EXPECT_EQ(metadata.at<std::string>("tokenizer.ggml.pre"), "qwen2");
  EXPECT_EQ(copy.encode("a<new>12e\u0301"), codec.encode("a<new>12e\u0301"));
  EXPECT_THAT(caveats, ElementsAre(HasSubstr("e\\u0301")));
  EXPECT_THAT(error_of([&] { exported(changed("llama3", R"({"normalizer": {"type": "Lowercase"}})")); }),
              HasSubstr("a way of its own"));
}

TEST(TokenizerStyle, EveryWordRuleIsToldFromTheOthers) {
  for (const WordRule& rule : word_rules()) {
    const WordRule* found = style_of(Tokenizer(parts_in_style({.words = &rule}))).words;
    ASSERT_NE(found, nullptr);
    EXPECT_TRUE(found->pattern == rule.pattern && found->single_digits == rule.single_digits) << rule.name;
  }
}

TEST_F(GgufText, TheNameSaysPhi3OnlyIfTokensSwallowSpace) {
  metadata.values["general.name"] = std::string("my-Phi-3-rival");
  const TextCodec plain(fixture("tokenizers/llama3"));
  EXPECT_EQ(exported(plain).encode("<|eot_id|> a"), plain.encode("<|eot_id|> a"));
  metadata.values["general.name"] = std::string("Phi3");
  EXPECT_EQ(stored(metadata).encode("<|eot_id|> a"), plain.encode("<|eot_id|>a"));
}

TEST_F(GgufText, TokenizerFilesStandInForAModelThatHasNone) {
  for (const char* name : {"gguf/sentencepiece_tokens.gguf", "gguf/llama3_tokens.gguf",
                           "gguf/tiny_llama.gguf", "meta_llama/llama2", "meta_llama/llama3"}) {
    SCOPED_TRACE(name);
    const TemporaryFolder to;
    const TextCodec original(fixture(name));
    write_tokenizer_files(original, to.path());
    const TextCodec copy(to.path());
    EXPECT_THAT(texts_tokenised_otherwise(original.tokenizer(), copy.tokenizer()),
                name == std::string_view("meta_llama/llama2") ? Strings{"a<tag>a"} : Strings());
    const std::vector<int32_t> ids = original.encode_document(" It's 1234,\n née 🙂").ids;
    EXPECT_EQ(copy.encode_document(" It's 1234,\n née 🙂").ids, ids);
    EXPECT_EQ(copy.decode(ids), original.decode(ids));
    EXPECT_EQ(copy.chat_template_source(), original.chat_template_source());
    EXPECT_EQ(copy.config().stops, original.config().stops);
  }
}

TEST(TokenBytes, JoinToTheText) {
  for (const char* name : {"tokenizers/llama3", "tokenizers/metaspace"}) {
    const TextCodec codec(fixture(name));
    const std::string eos = codec.config().named_tokens.at("eos_token");
    std::string joined;
    for (const int32_t id : codec.encode(" the 🙂\nferry" + eos)) joined += codec.token_bytes(id);
    EXPECT_EQ(joined, " the 🙂\nferry" + eos);
    EXPECT_EQ(codec.token_bytes(static_cast<int32_t>(codec.tokenizer().size())), "");
  }
}

}  // namespace
}  // namespace temper
