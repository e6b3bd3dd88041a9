#include "text/chat/plain_text.h"

#include <algorithm>

#include "base/utf8.h"
#include "text/chat/rendering.h"

namespace temper {
namespace {

// The special tokens that a document spells, and what stands between them.
class SpelledTokens {
 public:
  SpelledTokens(std::string_view text, const TextConfig& config, const Tokenizer& tokenizer)
      : text_(text), config_(config), tokens_(tokenizer.find_special(text)) {}

  // Whether the text starts with a special token other than BOS or EOS, and has two more.
  bool is_markup() const {
    for (size_t i = 0; i + 2 < tokens_.size() && is_blank_before(i); ++i) {
      if (!is_bos(i) && !is_stop(i)) return true;
    }
    return false;
  }

  // Where BOS and EOS mark the ends of documents.
  std::vector<ByteRange> boundaries() const {
    std::vector<ByteRange> found;
    int open_tags = 0;  // HTML's <s> is spelled like many models' BOS, and </s> like their EOS
    bool at_start = true;
    for (size_t i = 0; i < tokens_.size(); ++i) {
      at_start = at_start && is_blank_before(i);
      if (is_bos(i)) {
        if (at_start && !opens_a_tag(i)) {
          found.push_back(tokens_[i].range);
        } else {
          open_tags += is_closed_by_a_tag(i) ? 1 : 0;
        }
      } else if (is_stop(i) && open_tags > 0) {
        --open_tags;
      } else if (is_stop(i) && (is_last(i) || precedes_bos(i) || !is_mentioned(i) || at_start)) {
        found.push_back(tokens_[i].range);
        at_start = true;
        continue;
      }
      at_start = false;
    }
    return found;
  }

 private:
  bool is_stop(size_t i) const { return config_.stops.contains(tokens_[i].id); }
  bool is_bos(size_t i) const { return tokens_[i].id == config_.bos && !is_stop(i); }

  std::string_view spelling(size_t i) const {
    return text_.substr(tokens_[i].range.begin, tokens_[i].range.size());
  }
  // The text before token `i`, back to the one before it. `i` may be one past the last.
  std::string_view gap_before(size_t i) const {
    const size_t begin = i == 0 ? 0 : tokens_[i - 1].range.end;
    return text_.substr(begin, (i < tokens_.size() ? tokens_[i].range.begin : text_.size()) - begin);
  }
  bool is_blank_before(size_t i) const { return utf8::trim(gap_before(i)).empty(); }
  bool is_last(size_t i) const { return i + 1 == tokens_.size() && is_blank_before(i + 1); }
  bool precedes_bos(size_t i) const {
    return i + 1 < tokens_.size() && is_bos(i + 1) && is_blank_before(i + 1);
  }

  bool is_closed_by_a_tag(size_t i) const {
    return i + 1 < tokens_.size() && spelling(i + 1) == std::string(spelling(i)).insert(1, "/");
  }
  // As in "<s>old</s> new", where no document ends.
  bool opens_a_tag(size_t i) const {
    return is_closed_by_a_tag(i) && !is_last(i + 1) && !precedes_bos(i + 1);
  }

  bool is_mentioned(size_t i) const {
    const std::string_view before = gap_before(i), after = gap_before(i + 1);
    if (before.ends_with('\n') || after.empty() || after.starts_with('\n') || after.starts_with("\r\n"))
      return false;
    return after.find_first_of(" ,;)]}") == 0 ||
           (!before.empty() &&
            (before.back() == ' ' || (sets_off_a_mention(before.back()) && after[0] == before.back())));
  }

  std::string_view text_;
  const TextConfig& config_;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<ByteRange> plain_parts_of(std::string_view text, const TextConfig& config,
                                      const Tokenizer& tokenizer) {
  const SpelledTokens tokens(text, config, tokenizer);
  std::vector<ByteRange> plain;
  if (tokens.is_markup()) return plain;
  size_t begin = 0;
  for (const ByteRange boundary : tokens.boundaries()) {
    if (begin < boundary.begin) plain.emplace_back(begin, boundary.begin);
    begin = boundary.end;
  }
  if (begin < text.size()) plain.emplace_back(begin, text.size());
  return plain;
}

bool spells_special_token(std::string_view text, std::span<const ByteRange> plain,
                          const Tokenizer& tokenizer) {
  return std::ranges::any_of(plain, [&](ByteRange range) {
    return !tokenizer.find_special(text.substr(range.begin, range.size())).empty();
  });
}

}  // namespace temper
