#include "text/tokenizer/readers.h"

#include "base/json.h"
#include "base/utf8.h"
#include "support/support.h"

namespace temper {
namespace {

const char* const kGenerations[] = {"llama2", "llama3"};

std::string model_bytes(const std::string& generation) {
  return read_file(fixture("meta_llama") / generation / "tokenizer.model", kMiB);
}

std::string model_refusal(const std::string& bytes) {
  return error_of([&] { parse_tokenizer_model(bytes); });
}

TEST(TokenizerModel, GivesTheIdsOfSentencepieceAndTiktoken) {
  const auto expected = read_json_object<SortedJson>(fixture("meta_llama/ids.json"));
  for (const char* generation : kGenerations) {
    const Tokenizer tokenizer = parse_tokenizer_model(model_bytes(generation));
    ASSERT_FALSE(expected.at(generation).empty());
    for (const SortedJson& pair : expected.at(generation)) {
      const auto text = pair[0].get<std::string>();
      const auto ids = pair[1].get<std::vector<int32_t>>();
      EXPECT_EQ(ids_of(tokenizer.encode(text)), ids) << generation << ": " << text;
      EXPECT_EQ(tokenizer.decode(ids), text) << generation;
    }
  }
}

TEST(TokenizerModel, Llama3sSpecialTokensFollowTheRanks) {
  const Tokenizer tokenizer = parse_tokenizer_model(model_bytes("llama3"));
  EXPECT_EQ(tokenizer.size(), 384 + 256);
  EXPECT_THAT(tokenizer.prefix(), ElementsAre(384));
  EXPECT_THAT(ids_of(tokenizer.encode("<|eot_id|><|python_tag|><|reserved_special_token_247|>")),
              ElementsAre(384 + 9, 384 + 10, 384 + 255));
  EXPECT_TRUE(tokenizer.is_special(384 + 9));
}

TEST(TokenizerModel, OptionsSayWhereSentencepieceAddsASpace) {
  const auto spelled = [](PrependScheme space) {
    const Tokenizer tokenizer = parse_tokenizer_model(model_bytes("llama2"), {.space = space});
    std::string text;
    for (const Token& token : tokenizer.encode("a<s>b")) text += tokenizer.spelling(token.id).value();
    return text;
  };
  EXPECT_EQ(spelled(PrependScheme::kAlways), "▁a<s>▁b");
  EXPECT_EQ(spelled(PrependScheme::kFirst), "▁a<s>b");
  EXPECT_EQ(spelled(PrependScheme::kNever), "a<s>b");
}

TEST(TokenizerModel, RefusesByName) {
  EXPECT_THAT(error_of([] { read_tokenizer_model(fixture("meta_llama/unigram.model")); }),
              AllOf(HasSubstr("unigram.model: "), HasSubstr("model_type unigram")));
  // A later normalizer_spec is merged into the first.
  EXPECT_THAT(model_refusal(model_bytes("llama2") + "\x1a\x02\x20\x01"),
              HasSubstr("remove_extra_whitespaces"));
  EXPECT_THAT(model_refusal(model_bytes("llama2") + "\x1a\x03\x12\x01x"), HasSubstr("normalization rule"));
  EXPECT_THAT(model_refusal("\x0a\xff\xff\xff\xff\x07"), HasSubstr("wanted 2147483647 more bytes"));
  EXPECT_THAT(model_refusal("YQ== 0\nYg== 2\n"), AllOf(HasSubstr("line 2"), HasSubstr("the rank 1")));
  EXPECT_THAT(model_refusal("YQ== 0\nYQ== 1\n"), HasSubstr("listed twice"));
  EXPECT_THAT(model_refusal("YQ== 0\r\n"), HasSubstr("a token for each byte"));
  EXPECT_THAT(model_refusal("version https://git-lfs.github.com"), HasSubstr("git lfs pull"));
  EXPECT_THAT(model_refusal(""), HasSubstr("empty"));
}

#if __has_include(<rapidcheck.h>)
TEST(TokenizerModel, StreamsAnyTextBackInWholeCharacters) {
  for (const char* generation : kGenerations) {
    const Tokenizer tokenizer = parse_tokenizer_model(model_bytes(generation));
    EXPECT_TRUE(rc::check([&] {
      const auto piece = rc::gen::element<std::string>(" ", "\n", "the", "a", "é", "中", "😀", "<tag>", "12");
      std::string text;
      for (const std::string& each : *rc::gen::container<std::vector<std::string>>(piece)) text += each;
      Detokenizer stream(tokenizer.decoder(), false);
      std::string streamed;
      for (const Token& token : tokenizer.encode(text)) {
        streamed += stream.push(tokenizer.spelling(token.id).value());
        RC_ASSERT(utf8::valid_length(streamed) == streamed.size());
      }
      RC_ASSERT(streamed + stream.finish() == text);
    }));
  }
}

TEST(TokenizerModel, ADamagedFileIsRefusedInOneLineOrStillEncodes) {
  for (const char* generation : kGenerations) {
    const std::string sound = model_bytes(generation);
    EXPECT_TRUE(rc::check([&] {
      std::string bytes = sound;
      bytes[*rc::gen::resize(100, rc::gen::inRange<size_t>(0, bytes.size()))] =
          *rc::gen::resize(100, rc::gen::arbitrary<char>());
      try {
        const Tokenizer tokenizer = parse_tokenizer_model(bytes);
        for (const Token& token : tokenizer.encode("the kettle 中")) RC_ASSERT(token.id < tokenizer.size());
      } catch (const Error& error) {
        RC_ASSERT(std::string(error.what()).find('\n') == std::string::npos);
      }
    }));
  }
}
#endif

}  // namespace
}  // namespace temper
