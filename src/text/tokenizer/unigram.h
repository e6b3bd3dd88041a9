#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/tokenizer/bpe.h"

namespace temper {

// Splits a word into the pieces whose scores have the highest sum.
class Unigram {
 public:
  struct Piece {
    std::string text;
    double score = 0;
  };

  // A piece's id is its place. `unknown` stands for each run of characters that no piece spells.
  Unigram(std::span<const Piece> pieces, std::optional<int32_t> unknown);

  // As Bpe::encode, in time linear in the word's length. Without `unknown`, a character that no piece spells
  // is an Error.
  void encode(std::string_view word, const std::vector<bool>* banned, std::vector<Token>& tokens) const;

 private:
  struct Node {
    int32_t id = -1;  // of the piece that ends here
    double score = 0;
  };

  // A trie over bytes, whose root is node 0.
  std::vector<Node> nodes_{1};
  std::unordered_map<uint64_t, uint32_t> children_;  // by node * 256 + byte
  std::optional<int32_t> unknown_;
  double unknown_score_ = 0;
};

}  // namespace temper
