// The tokenizers of image models' text encoders: CLIP's and T5's.
#include <random>

#include "base/json.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "support/support.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/readers.h"

namespace temper {
namespace {

SortedJson encoder_file(const std::string& name) {
  return SortedJson::parse(read_file(fixture("tokenizers/" + name), kMiB));
}

void expect_transformers_ids(const Tokenizer& tokenizer, const std::string& kind) {
  const SortedJson cases = encoder_file(kind + "/expected.json");
  ASSERT_GT(cases.size(), 20U);
  for (const SortedJson& pair : cases) {
    std::vector<int32_t> ids = tokenizer.prefix();
    for (const Token& token : tokenizer.encode(pair[0].get<std::string>())) ids.push_back(token.id);
    ids.insert(ids.end(), tokenizer.suffix().begin(), tokenizer.suffix().end());
    EXPECT_EQ(ids, pair[1].get<std::vector<int32_t>>()) << pair[0].dump();
  }
}

Tokenizer t5_with(const std::string& patch) {
  SortedJson spec = encoder_file("t5/tokenizer.json");
  spec.merge_patch(SortedJson::parse(patch));
  const TemporaryFolder folder;
  return read_tokenizer_json(folder.write("tokenizer.json", spec.dump()));
}

Tokenizer clip_with(const std::string& merges) {
  const TemporaryFolder folder;
  folder.write("vocab.json", encoder_file("clip/vocab.json").dump());
  folder.write("merges.txt", merges);
  Tokenizer tokenizer = read_clip_tokenizer(folder.path());
  tokenizer.add_token({.content = "<|endoftext|>", .special = true});
  return tokenizer;
}

TEST(EncoderTokenizers, EachFormMatchesTransformers) {
  expect_transformers_ids(t5_with("{}"), "t5");
  expect_transformers_ids(t5_with(R"({"model": {"type": null}})"), "t5");
  expect_transformers_ids(read_tokenizer_json(fixture("tokenizers/clip/tokenizer.json")), "clip");
  const std::string merges = read_file(fixture("tokenizers/clip/merges.txt"), kMiB);
  expect_transformers_ids(clip_with(merges), "clip");
  std::string from_windows(utf8::kByteOrderMark);
  for (const char byte : merges + "\n") from_windows += byte == '\n' ? "\r\n" : std::string(1, byte);
  expect_transformers_ids(clip_with(from_windows), "clip");
}

TEST(EncoderTokenizers, PlainTextHoldsNoSpecialPiece) {
  const Tokenizer tokenizer = t5_with(R"({"added_tokens": [{"id": 1, "content": "ab", "special": true}],
      "model": {"vocab": [["▁", -1], ["ab", 0], ["?", 0], ["a", -5], ["b", -5]]}})");
  const std::vector<ByteRange> plain = {{0, 8}};
  EXPECT_THAT(ids_of(tokenizer.encode("ab猫犬")), ElementsAre(1, 0, 2));
  const std::vector<Token> tokens = tokenizer.encode("ab猫犬", {.plain = plain});
  ASSERT_THAT(ids_of(tokens), ElementsAre(0, 3, 4, 2));
  EXPECT_EQ(tokens.back().range, ByteRange(2, 8));
}

TEST(EncoderTokenizers, BadFilesAreNamed) {
  const std::pair<std::string, std::string> cases[] = {
      {R"({"model": {"unk_id": 5000}})", "unk_id is 5000"},
      {R"({"model": {"unk_id": null}})", "no piece for \"猫\""},
      {R"({"model": {"byte_fallback": true}})", "byte_fallback"},
      {R"({"model": {"vocab": []}})", "found 0"},
      {R"({"model": {"vocab": [["a"]]}})", "a piece and its score"},
      {R"({"model": {"vocab": [["a", 0], ["b", 0], ["", 0]]}})", "1 to 256 bytes"},
      {R"({"normalizer": {"precompiled_charsmap": "not base64"}})", "damaged"},
      {R"({"normalizer": {"precompiled_charsmap": "BAAAAAAAAAA="}})", "leads to unit"},
      {R"({"post_processor": {"type": "RobertaProcessing", "cls": ["a"]}})", "a token and its id"}};
  for (const auto& bad : cases)
    EXPECT_THAT(error_of([&] { t5_with(bad.first).encode("猫"); }), HasSubstr(bad.second));
  EXPECT_THAT(error_of([] { clip_with("#version: 0.2\na b c\n"); }),
              HasSubstr("merges.txt:2: expected a merge"));
  EXPECT_THAT(error_of([] { clip_with("q q\n"); }),
              HasSubstr("merges.txt:1: merge 1 needs the token \"qq\""));
  EXPECT_THAT(error_of([] { clip_with("\xff q\n"); }), HasSubstr("merges.txt:1: expected UTF-8"));
}

TEST(EncoderTokenizers, ADamagedTableGivesUtf8OrAnError) {
  const std::string whole =
      from_base64(encoder_file("t5/tokenizer.json")["normalizer"]["precompiled_charsmap"].get<std::string>());
  const std::string sample = "a\t\n\r\x01\u00a0\u3000\ufb01…\uff21e\u0301\u00a8猫";
  TrackedText text({0, sample.size()});
  text.append(sample, {0, sample.size()});
  ASSERT_EQ(precompiled_normalizer(whole)(text).bytes(), "a     fi...Aé \u0308猫");
  std::mt19937 random(7);
  int refused = 0;
  constexpr int kTrials = 3000;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::string table = whole.substr(0, trial % 8 == 0 ? 1 + random() % whole.size() : whole.size());
    for (int i = 0; i < 12; ++i) table[random() % table.size()] = static_cast<char>(random());
    try {
      const TrackedText result = precompiled_normalizer(table)(text);
      ASSERT_EQ(utf8::valid_length(result.bytes()), result.size());
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, kTrials / 10);
  EXPECT_LT(refused, kTrials * 9 / 10);
}

TEST(EncoderTokenizers, UnigramTakesALongWord) {
  std::string text;
  while (std::ssize(text) < 200 * kKiB) text += "photo";
  const Tokenizer tokenizer = t5_with("{}");
  EXPECT_TRUE(tokenizer.decode(ids_of(tokenizer.encode(text))) == text);
}

}  // namespace
}  // namespace temper
