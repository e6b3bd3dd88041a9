#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/integers.h"
#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/detokenizer.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/pre_tokenizer.h"
#include "text/tokenizer/unigram.h"

namespace temper {

constexpr int64_t kMaxTextBytes = 64 * kMiB;
constexpr int32_t kMaxTokenId = (1 << 22) - 1;

// What a tokenizer's file describes, in the order applied.
struct TokenizerParts {
  std::vector<Normalizer> normalizers;
  std::vector<PreTokenizer> pre_tokenizers;
  Bpe model;
  std::optional<Unigram> unigram;       // if given, `model` only holds the vocabulary
  std::vector<int32_t> prefix, suffix;  // what the post-processor puts around a text
  std::vector<DecodeStep> decoder;
};

struct EncodeOptions {
  // Sorted parts of the input that are plain text: no special token is found that overlaps one.
  std::span<const ByteRange> plain;
  // Sorted offsets in the input that no token may span.
  std::span<const uint32_t> breaks;
  // Sorted parts of the input where a character that no token can spell is an Error.
  std::span<const ByteRange> lossless;
};

// Gives the same ids and text as the `tokenizers` library. Its const functions are safe across threads.
// Copies share the vocabulary and the merges, and differ only in their added and special tokens.
class Tokenizer {
 public:
  explicit Tokenizer(TokenizerParts parts);

  // Ignores `token.id` and returns the id given: that of the same content if there is one, else the next
  // free.
  int32_t add_token(AddedToken token);
  void mark_special(int32_t id);
  // Lets plain text spell a special token. With `as_text` it stops being special, so that answers show it.
  void allow_in_plain_text(int32_t id, bool as_text);

  // Adds neither prefix() nor suffix(). Each token's range is the characters of `text` that it came from,
  // less any white space that an added token swallowed.
  std::vector<Token> encode(std::string_view text, const EncodeOptions& options = {}) const;
  // The special tokens that `text` spells, of those that plain text may not.
  std::vector<Token> find_special(std::string_view text) const;
  // Shows special tokens. An id without a token gives nothing.
  std::string decode(std::span<const int32_t> ids) const;

  // What the normalizers and pre-tokenizers make of a text without added tokens.
  std::vector<std::string> words(std::string_view text) const;

  const Bpe& model() const { return parts_->model; }
  bool is_unigram() const { return parts_->unigram.has_value(); }
  const std::map<int32_t, AddedToken>& added_tokens() const { return added_; }  // as they were added
  const std::vector<int32_t>& prefix() const { return parts_->prefix; }
  const std::vector<int32_t>& suffix() const { return parts_->suffix; }
  std::span<const DecodeStep> decoder() const { return parts_->decoder; }

  int64_t size() const { return std::ssize(spellings_); }  // the highest id + 1
  std::optional<int32_t> find(const std::string& token) const;
  std::optional<int32_t> find_added(const std::string& content) const;
  std::optional<std::string_view> spelling(int32_t id) const;
  bool is_added(int32_t id) const { return added_.contains(id); }
  bool is_special(int32_t id) const { return id >= 0 && id < size() && special_[id]; }

 private:
  void set_spelling(int32_t id, std::string spelling);
  TrackedText normalize(std::string_view text, ByteRange part) const;
  Words split_words(TrackedText text) const;
  void encode_words(std::string_view input, TrackedText text, const EncodeOptions& options,
                    std::vector<Token>& tokens) const;
  void encode_word(std::string_view input, const TrackedText& text, ByteRange word,
                   const EncodeOptions& options, std::vector<Token>& tokens) const;

  std::shared_ptr<const TokenizerParts> parts_;
  std::vector<std::optional<std::string>> spellings_;  // by id
  std::vector<bool> special_, banned_in_plain_;        // by id
  std::map<int32_t, AddedToken> added_;
  std::unordered_map<std::string, int32_t> added_ids_;
  int32_t next_id_;
  AddedTokenFinder raw_finder_, normalized_finder_, special_finder_;
  std::shared_ptr<std::atomic<bool>> warned_of_loss_ = std::make_shared<std::atomic<bool>>(false);
};

bool overlaps(std::span<const ByteRange> sorted, ByteRange range);
std::vector<int32_t> ids_of(std::span<const Token> tokens);

}  // namespace temper
