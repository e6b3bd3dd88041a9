#include "text/tokenizer/readers.h"

#include <array>

#include "base/json.h"
#include "base/json_fields.h"
#include "base/quote.h"
#include "base/strings.h"
#include "text/tokenizer/sentencepiece.h"
#include "text/tokenizer/style.h"

namespace temper {
namespace {

constexpr int64_t kMaxTekkenBytes = 128 * kMiB;
constexpr int64_t kMaxTekkenSpecialTokens = 1 << 14;

// Files up to version 7 need not list theirs.
constexpr int kLastUnlistedVersion = 7;
constexpr std::array kUnlistedTokens{"<unk>",
                                     "<s>",
                                     "</s>",
                                     "[INST]",
                                     "[/INST]",
                                     "[AVAILABLE_TOOLS]",
                                     "[/AVAILABLE_TOOLS]",
                                     "[TOOL_RESULTS]",
                                     "[/TOOL_RESULTS]",
                                     "[TOOL_CALLS]",
                                     "[IMG]",
                                     "<pad>",
                                     "[IMG_BREAK]",
                                     "[IMG_END]",
                                     "[PREFIX]",
                                     "[MIDDLE]",
                                     "[SUFFIX]",
                                     "[SYSTEM_PROMPT]",
                                     "[/SYSTEM_PROMPT]",
                                     "[TOOL_CONTENT]"};

int tekken_version(const SortedJsonFields& config) {
  const std::string name = config.text("version");
  const std::optional<int64_t> number = name.starts_with('v') ? parse_count(name.substr(1)) : std::nullopt;
  if (!number || *number > 1000) config.reject("version", "a version such as \"v7\"");
  return static_cast<int>(*number);
}

// The string at `key` of a list's entry, whose rank is its place.
const std::string& ranked_text(const SortedJson& list, size_t rank, const char* name, const char* key) {
  const SortedJson& entry = list[rank];
  if (!entry.contains("rank") || entry["rank"] != rank || !entry.contains(key) || !entry[key].is_string())
    fail("{}[{}]: expected an object with the \"rank\" {} and a \"{}\"", name, rank, rank, key);
  return entry[key].get_ref<const std::string&>();
}

std::vector<std::string> tekken_special_tokens(const SortedJsonFields& root, int version, size_t count) {
  std::vector<std::string> tokens;
  if (root.find("special_tokens") == nullptr && version <= kLastUnlistedVersion) {
    tokens.assign(kUnlistedTokens.begin(), kUnlistedTokens.end());
  } else {
    root.at("special_tokens");
    const SortedJson& listed = root.list("special_tokens");
    for (size_t rank = 0; rank < listed.size(); ++rank)
      tokens.push_back(ranked_text(listed, rank, "special_tokens", "token_str"));
  }
  if (tokens.size() > count) fail("it has {} special tokens, but room for {}", tokens.size(), count);
  while (tokens.size() < count) tokens.push_back(fmt::format("<SPECIAL_{}>", tokens.size()));
  return tokens;
}

}  // namespace

Tokenizer parse_tekken(const SortedJson& root) {
  if (!root.is_object()) fail("expected an object, found {}", root.type_name());
  const SortedJsonFields fields(root, "");
  const SortedJsonFields config = fields.section("config");
  const int version = tekken_version(config);
  const std::vector<std::string> special = tekken_special_tokens(
      fields, version, config.count("default_num_special_tokens", {}, kMaxTekkenSpecialTokens));
  const auto size = static_cast<size_t>(config.count("default_vocab_size", {}, kMaxModelTokens));
  const SortedJson& ranks = fields.list("vocab");  // may have more than the model uses
  if (size < special.size() || size > special.size() + ranks.size())
    fail("default_vocab_size is {}, but there are {} special tokens and {} others", size, special.size(),
         ranks.size());

  Bpe::Vocabulary vocabulary(size);
  for (const std::string& token : special)
    add_to_vocabulary(vocabulary, token, static_cast<int32_t>(vocabulary.size()));
  std::vector<std::string> tokens;
  for (size_t rank = 0; rank < size - special.size(); ++rank) {
    const std::string bytes = from_base64(ranked_text(ranks, rank, "vocab", "token_bytes"));
    if (bytes.empty() || bytes.size() > kMaxModelTokenBytes)
      fail("vocab[{}]: expected a token of 1 to {} bytes in base64", rank, kMaxModelTokenBytes);
    add_to_vocabulary(vocabulary, tokens.emplace_back(in_byte_alphabet(bytes)),
                      static_cast<int32_t>(vocabulary.size()));
  }
  check_has_every_byte(vocabulary);

  const std::string pattern = config.text("pattern");
  if (pattern.empty()) config.reject("pattern", "a regular expression");
  const WordRule rule{.pattern = pattern};
  TokenizerParts parts = parts_in_style({.words = &rule});
  parts.model = Bpe(std::move(vocabulary), {.ignore_merges = true});
  for (size_t rank = 0; rank < tokens.size(); ++rank)
    parts.model.add_merges_into(tokens[rank], static_cast<int32_t>(rank));
  if (const auto bos = parts.model.find("<s>")) parts.prefix = {*bos};
  Tokenizer tokenizer(std::move(parts));
  for (const std::string& token : special) tokenizer.add_token({.content = token, .special = true});
  return tokenizer;
}

int read_tekken_version(const Path& file) {
  const auto root = read_json_object<SortedJson>(file, kMaxTekkenBytes);
  return tekken_version(SortedJsonFields(root, file.string()).section("config"));
}

Tokenizer read_tekken(const Path& file) {
  const auto root = read_json_object<SortedJson>(file, kMaxTekkenBytes);
  return naming(file.string(), [&] { return parse_tekken(root); });
}

}  // namespace temper
