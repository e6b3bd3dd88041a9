#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/tokenizer/tracked_text.h"

namespace temper {

struct Token {
  int32_t id = 0;
  ByteRange range;
};

struct BpeOptions {
  std::optional<std::string> unknown_token;
  bool fuse_unknown = false;   // a run of unknown characters gives one token
  bool byte_fallback = false;  // an unknown character is spelled in "<0xNN>" tokens
  bool ignore_merges = false;  // a word that is a token is never taken apart
  std::string word_suffix;     // is part of a word's last character
};

// Byte-pair encoding of single words.
class Bpe {
 public:
  using Vocabulary = std::unordered_map<std::string, int32_t>;

  struct ListedMerge {
    int32_t rank, left, right, id;
  };

  Bpe() = default;
  Bpe(Vocabulary vocabulary, BpeOptions options);
  // Earlier merges are applied first.
  void add_merge(const std::string& left, const std::string& right);
  // Lets any two tokens that spell `token` merge into it. Lower ranks are applied first. Each character of
  // `token` must be a token.
  void add_merges_into(const std::string& token, int32_t rank);

  const Vocabulary& vocabulary() const { return vocabulary_; }
  const BpeOptions& options() const { return options_; }
  std::optional<int32_t> find(const std::string& token) const;
  bool has_characters_of(std::string_view token) const;  // each as a token
  std::vector<ListedMerge> merges() const;               // in no order

  // Appends the word's tokens, with ranges within the word, in O(n log n). It never builds a token whose id
  // is set in `banned`, which may be null. Returns false if it left out a character that nothing can spell.
  bool encode(std::string_view word, const std::vector<bool>* banned, std::vector<Token>& tokens) const;

 private:
  struct Merge {
    int32_t rank, id;
  };

  bool spell(std::string_view word, std::vector<Token>& tokens) const;
  void merge(std::vector<Token>& tokens, size_t first, const std::vector<bool>* banned) const;

  Vocabulary vocabulary_;
  BpeOptions options_;
  std::unordered_map<char32_t, int32_t> characters_;  // the tokens of one character
  std::array<std::optional<int32_t>, 256> bytes_;     // set only with byte_fallback
  std::unordered_map<uint64_t, Merge> merges_;        // by pair of ids
  int32_t next_rank_ = 0;
};

}  // namespace temper
