#include "text/tokenizer/clip_tokenizer.h"

#include <algorithm>

#include "base/json.h"
#include "base/quote.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "text/tokenizer/tokenizer_json.h"

namespace temper {
namespace {

constexpr int64_t kMaxClipFileBytes = 16 * kMiB;
constexpr const char* kClipStart = "<|startoftext|>";
constexpr const char* kClipEnd = "<|endoftext|>";
constexpr std::string_view kClipWords =
    R"(<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+)";

void read_merges(const Path& file, Bpe& model) {
  const std::string whole = read_file(file, kMaxClipFileBytes);
  int64_t number = 0;
  for (std::string_view line : split(utf8::without_byte_order_mark(whole), '\n')) {
    if (line.ends_with('\r')) line.remove_suffix(1);
    naming(fmt::format("{}:{}", file.string(), ++number), [&] {
      if (!utf8::is_valid(line)) fail("expected UTF-8 text");
      if (!line.empty()) add_merge_line(std::string(line), model);
    });
  }
}

}  // namespace

Tokenizer read_clip_tokenizer(const Path& folder) {
  const Path file = folder / "vocab.json";
  const auto vocabulary = read_json_object<SortedJson>(file, kMaxClipFileBytes);
  TokenizerParts parts{
      .normalizers = {unicode_normalizer({.compose = true}),
                      replace_normalizer(Pattern::regex(R"(\s+)"), " "), lowercase_normalizer()},
      .pre_tokenizers = {split_pre_tokenizer(Pattern::regex(kClipWords),
                                             {.behavior = SplitBehavior::kRemoved, .invert = true}),
                         byte_level_pre_tokenizer({})},
      .model = Bpe(naming(file.string(), [&] { return parse_vocabulary(vocabulary); }),
                   {.unknown_token = kClipEnd, .word_suffix = "</w>"}),
      .decoder = {{.kind = DecodeStep::Kind::kByteLevel}}};
  const auto id_of = [&](const char* token) {
    const std::optional<int32_t> id = parts.model.find(token);
    if (!id) fail("{}: lacks CLIP's token {}", file.string(), quote(token));
    return *id;
  };
  parts.prefix = {id_of(kClipStart)};
  parts.suffix = {id_of(kClipEnd)};
  read_merges(folder / "merges.txt", parts.model);
  return naming(file.string(), [&] { return Tokenizer(std::move(parts)); });
}

}  // namespace temper
