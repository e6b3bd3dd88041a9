#include "text/tokenizer/added_tokens.h"

#include <utility>

#include "base/utf8.h"
#include "text/tokenizer/pattern.h"

namespace temper {
namespace {

uint64_t edge(uint32_t node, char byte) { return uint64_t{node} * 256 + static_cast<uint8_t>(byte); }

bool touches_word(std::string_view text, size_t begin, size_t end) {
  static const Pattern word_character =
      Pattern::regex(R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\x{200C}\x{200D}])");
  const size_t before = begin == 0 ? 0 : utf8::previous(text, begin);
  size_t after = end;
  if (after < text.size()) utf8::next(text, after);
  return !word_character.find_all(text.substr(before, begin - before)).empty() ||
         !word_character.find_all(text.substr(end, after - end)).empty();
}

}  // namespace

void AddedTokenFinder::add(std::string_view spelling, const AddedToken& token) {
  if (spelling.empty()) return;
  first_bytes_.set(static_cast<uint8_t>(spelling[0]));
  uint32_t node = 0;
  for (const char byte : spelling)
    node = children_.try_emplace(edge(node, byte), children_.size() + 1).first->second;
  tokens_[node] = token;
}

std::optional<std::pair<const AddedToken*, size_t>> AddedTokenFinder::longest_at(
    std::string_view text, size_t begin, const Filter& allowed) const {
  std::optional<std::pair<const AddedToken*, size_t>> longest;
  uint32_t node = 0;
  for (size_t at = begin; at < text.size(); ++at) {
    const auto child = children_.find(edge(node, text[at]));
    if (child == children_.end()) break;
    node = child->second;
    const auto token = tokens_.find(node);
    if (token != tokens_.end() && allowed(token->second.id, {begin, at + 1}))
      longest = {&token->second, at + 1};
  }
  return longest;
}

std::vector<AddedTokenFinder::Piece> AddedTokenFinder::split(std::string_view text,
                                                             const Filter& allowed) const {
  std::vector<Piece> pieces;
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    const auto match =
        first_bytes_[static_cast<uint8_t>(text[at])] ? longest_at(text, at, allowed) : std::nullopt;
    if (!match) {
      ++at;
      continue;
    }
    const auto [token, end] = *match;
    const size_t begin = std::exchange(at, end);
    if (token->single_word && touches_word(text, begin, end)) continue;
    if (begin > done) {
      const size_t space = token->lstrip ? utf8::trailing_space(text.substr(done, begin - done)) : 0;
      if (begin - space > done) pieces.push_back({std::nullopt, {done, begin - space}});
    }
    pieces.push_back({token->id, {begin, end}});
    // As in `tokenizers`, the search goes on inside swallowed space, where a token made of spaces can be.
    if (!token->rstrip) {
      done = end;
    } else if (end >= done) {
      done = end + utf8::leading_space(text.substr(end));
    }
  }
  if (done < text.size()) pieces.push_back({std::nullopt, {done, text.size()}});
  return pieces;
}

}  // namespace temper
