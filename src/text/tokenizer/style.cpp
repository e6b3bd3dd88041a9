#include "text/tokenizer/style.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "base/utf8.h"

namespace temper {
namespace {

constexpr std::string_view kLlama3Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwenWords =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen35Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kTekkenWords =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|)"
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|)"
    R"(\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kGpt4oWords =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|)"
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|)"
    R"(\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

// Of rules that do the same, the first is the one written.
constexpr std::array kWordRules{
    WordRule{.name = "llama-bpe", .pattern = kLlama3Words, .ignore_merges = true, .adds_bos = true},
    WordRule{.name = "llama3", .pattern = kLlama3Words, .ignore_merges = true, .adds_bos = true},
    WordRule{.name = "llama-v3", .pattern = kLlama3Words, .ignore_merges = true, .adds_bos = true},
    WordRule{.name = "lfm2", .pattern = kLlama3Words, .ignore_merges = true, .adds_bos = true},
    WordRule{.name = "dbrx", .pattern = kLlama3Words},       // Phi-4
    WordRule{.name = "smaug-bpe", .pattern = kLlama3Words},  // SmolLM3
    WordRule{.name = "qwen2", .pattern = kQwenWords},
    WordRule{.name = "deepseek-r1-qwen", .pattern = kQwenWords},
    WordRule{.name = "qwen35", .pattern = kQwen35Words},
    WordRule{.name = "tekken", .pattern = kTekkenWords, .ignore_merges = true, .adds_bos = true},  // Mistral
    WordRule{.name = "gpt-4o", .pattern = kGpt4oWords},  // Phi-4 mini and gpt-oss
    WordRule{.name = "smollm", .single_digits = true},
    WordRule{.name = "refact", .single_digits = true},  // Granite
    WordRule{.name = "starcoder", .single_digits = true},
    WordRule{.name = "gpt-2"},
    WordRule{.name = "phi-2"}};

// Probe texts that tell apart the rules above and their near relatives. NFC leaves them unchanged.
constexpr std::array kTellingTexts{
    "Hello world, it's 1234567 o'clock: WE'LL see, she'D say. ''s 'tis",
    "camelCaseWord HTTPServer x86_64 a1b22c333d4444 3.14159 1,000,000   42 ²½ ٣٤٥٦",
    "a  b   c\td\t\te \n f\n\n\ng\r\n\r\nh \u00A0i\u3000j   ",
    "end.\n\n/path/to;\n/x (a) [b] {c} \"q\" --> ...!!! $5 #tag @me a+=b <|x|> `~^",
    "Naïve CAFÉ Ünï Привет мир 你好，世界。こんにちは 한국어 ไทยน้ำ हिन्दी ǅx ʰa 🙂🚀 ﬁ Ａ",
    "UPPER"};
constexpr const char* kDecomposed = "e\u0301";

Normalizer dummy_prefix_normalizer(PrependScheme scheme) {
  return [scheme, prepend = prepend_normalizer(kSpaceMark)](const TrackedText& text) {
    return scheme == PrependScheme::kAlways || text.source().begin == 0 ? prepend(text) : text;
  };
}

std::string joined_words(const Tokenizer& tokenizer, std::string_view text) {
  std::string joined;
  for (const std::string& word : tokenizer.words(text)) joined += word;
  return joined;
}

// Text that starts after an added token shows whether it too gets a space.
PrependScheme space_scheme_of(const Tokenizer& tokenizer) {
  if (!joined_words(tokenizer, "a").starts_with(kSpaceMark)) return PrependScheme::kNever;
  for (const auto& [id, token] : tokenizer.added_tokens()) {
    if (token.normalized || token.single_word) continue;
    std::vector<int32_t> spaced = ids_of(tokenizer.encode("a"));
    spaced.insert(spaced.begin(), id);
    return ids_of(tokenizer.encode(token.content + "a")) == spaced ? PrependScheme::kAlways
                                                                   : PrependScheme::kFirst;
  }
  return PrependScheme::kAlways;
}

// Sentencepiece's style may be written with a split at each space, which rarely changes a token.
bool has_style(const Tokenizer& tokenizer, const TokenizerStyle& style) {
  const Tokenizer model(parts_in_style(style));
  return std::ranges::all_of(kTellingTexts, [&](const char* text) {
    return style.words != nullptr ? tokenizer.words(text) == model.words(text)
                                  : joined_words(tokenizer, text) == joined_words(model, text);
  });
}

}  // namespace

std::span<const WordRule> word_rules() { return kWordRules; }

const WordRule* find_word_rule(std::string_view name) {
  for (const WordRule& rule : kWordRules) {
    if (rule.name == name) return &rule;
  }
  return nullptr;
}

TokenizerParts parts_in_style(const TokenizerStyle& style) {
  TokenizerParts parts;
  if (style.composes) parts.normalizers = {unicode_normalizer({.compose = true})};
  if (const WordRule* rule = style.words) {
    if (rule->single_digits)
      parts.pre_tokenizers.push_back(split_pre_tokenizer(Pattern::regex("\\p{N}"), {}));
    if (!rule->pattern.empty())
      parts.pre_tokenizers.push_back(split_pre_tokenizer(Pattern::regex(rule->pattern), {}));
    parts.pre_tokenizers.push_back(byte_level_pre_tokenizer({.use_regex = rule->pattern.empty()}));
    parts.decoder = {{.kind = DecodeStep::Kind::kByteLevel}};
    return parts;
  }
  parts.normalizers.push_back(replace_normalizer(Pattern::literal(" "), kSpaceMark));
  parts.decoder = {
      {.kind = DecodeStep::Kind::kReplace, .pattern = Pattern::literal(kSpaceMark), .content = " "},
      {.kind = DecodeStep::Kind::kByteFallback},
      {.kind = DecodeStep::Kind::kFuse}};
  if (style.space != PrependScheme::kNever) {
    parts.normalizers.push_back(dummy_prefix_normalizer(style.space));
    parts.decoder.push_back({.kind = DecodeStep::Kind::kStrip, .content = " ", .start = 1});
  }
  return parts;
}

TokenizerStyle style_of(const Tokenizer& tokenizer) {
  if (tokenizer.is_unigram() || !tokenizer.model().options().word_suffix.empty())
    fail("expected a BPE tokenizer without an end_of_word_suffix");
  const bool composes = tokenizer.words(kDecomposed) == tokenizer.words("\u00E9");
  const TokenizerStyle unsplit{.space = space_scheme_of(tokenizer), .composes = composes};
  if (has_style(tokenizer, unsplit)) return unsplit;
  for (const bool ignore_merges :
       {tokenizer.model().options().ignore_merges, !tokenizer.model().options().ignore_merges}) {
    for (const WordRule& rule : kWordRules) {
      const TokenizerStyle style{.words = &rule, .composes = composes};
      if (rule.ignore_merges == ignore_merges && has_style(tokenizer, style)) return style;
    }
  }
  fail(
      "the tokenizer normalises or splits text in a way of its own: expected that of sentencepiece, Llama 3, "
      "Qwen, Mistral's Tekken, GPT-4o, SmolLM or GPT-2");
}

// Among equal ranks the leftmost pair merges first, so its token goes on growing: longer left parts come
// first.
std::vector<Bpe::ListedMerge> ordered_merges(const Tokenizer& tokenizer) {
  std::vector<Bpe::ListedMerge> merges = tokenizer.model().merges();
  const auto key = [&](const Bpe::ListedMerge& merge) {
    return std::tuple(merge.rank, -std::ssize(*tokenizer.spelling(merge.left)),
                      -std::ssize(*tokenizer.spelling(merge.right)), merge.left, merge.right);
  };
  std::ranges::sort(merges, [&](const auto& a, const auto& b) {
    return a.rank != b.rank ? a.rank < b.rank : key(a) < key(b);
  });
  return merges;
}

std::vector<std::string> texts_tokenised_otherwise(const Tokenizer& original, const Tokenizer& copy) {
  std::vector<std::string> around_added;
  for (const auto& [id, token] : original.added_tokens()) {
    for (const char* gap : {"", " ", "\n"})
      around_added.push_back(fmt::format("a{0}{1}{0}a", gap, token.content));
  }
  // A character that the vocabulary cannot spell would only bring a warning.
  const auto is_spelled = [&](const std::string& text) {
    const Bpe& model = original.model();
    return model.options().byte_fallback || model.has_characters_of(joined_words(original, text));
  };
  std::vector<std::string> of_tokens;
  for (int32_t id = 0; id < original.size(); ++id) {
    if (original.is_added(id) || !original.spelling(id)) continue;
    std::string text = bytes_of_token(original.decoder(), *original.spelling(id));
    if (!utf8::is_valid(text)) continue;
    of_tokens.push_back(text.starts_with(' ') ? "a" + text : std::move(text));
  }
  std::vector<std::string> awkward(kTellingTexts.begin(), kTellingTexts.end());
  std::erase_if(awkward, [&](const std::string& text) { return !is_spelled(text); });

  std::vector<std::string> found;
  const auto try_texts = [&](const std::vector<std::string>& texts) {
    const auto text = std::ranges::find_if(texts, [&](const std::string& each) {
      return ids_of(original.encode(each)) != ids_of(copy.encode(each));
    });
    if (text != texts.end()) found.push_back(*text);
  };
  try_texts({"Hello"});
  if (!found.empty()) return found;  // and so would every other kind
  try_texts({" Hello"});
  if (is_spelled(kDecomposed)) try_texts({kDecomposed});
  try_texts(around_added);
  try_texts(awkward);
  if (found.empty()) try_texts(of_tokens);
  return found;
}

}  // namespace temper
