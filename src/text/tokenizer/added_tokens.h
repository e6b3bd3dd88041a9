#pragma once

#include <bitset>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/tokenizer/tracked_text.h"

namespace temper {

// A token that is found in the text as a whole, before BPE.
struct AddedToken {
  int32_t id = 0;
  std::string content;
  bool special = false;
  bool normalized = false;   // found after the normalizer has run, not before
  bool verbatim = false;     // with `normalized`: the content is in normalized form already
  bool single_word = false;  // not found inside a word
  bool lstrip = false;       // swallows the white space before it
  bool rstrip = false;       // swallows the white space after it
};

class AddedTokenFinder {
 public:
  struct Piece {
    std::optional<int32_t> id;  // none for the text between added tokens
    ByteRange range;            // without the white space that a token swallowed
  };
  using Filter = std::function<bool(int32_t id, ByteRange range)>;

  // `spelling` is the token's content as it appears in the text to be searched.
  void add(std::string_view spelling, const AddedToken& token);

  // Takes the leftmost, longest tokens among those that `allowed` accepts. No piece is empty.
  std::vector<Piece> split(std::string_view text, const Filter& allowed) const;

 private:
  std::optional<std::pair<const AddedToken*, size_t>> longest_at(std::string_view text, size_t begin,
                                                                 const Filter& allowed) const;

  // A trie over bytes, whose root is node 0.
  std::unordered_map<uint64_t, uint32_t> children_;  // by node * 256 + byte
  std::unordered_map<uint32_t, AddedToken> tokens_;  // by the node where they end
  std::bitset<256> first_bytes_;
};

}  // namespace temper
