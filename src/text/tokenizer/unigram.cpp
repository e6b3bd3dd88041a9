#include "text/tokenizer/unigram.h"

#include <algorithm>

#include "base/quote.h"
#include "base/utf8.h"
#include "text/tokenizer/sentencepiece.h"

namespace temper {
namespace {

constexpr double kUnknownPenalty = 10;  // below the lowest score, as in SentencePiece

uint64_t child_key(uint32_t node, char byte) { return uint64_t{node} * 256 + static_cast<uint8_t>(byte); }

// The last step of the best split of a word's first bytes.
struct SplitStep {
  int32_t id = -1;
  uint32_t begin = 0;
  double score = 0;
};

}  // namespace

Unigram::Unigram(std::span<const Piece> pieces, std::optional<int32_t> unknown) : unknown_(unknown) {
  if (pieces.empty() || pieces.size() > kMaxModelTokens)
    fail("expected 1 to {} pieces, found {}", kMaxModelTokens, pieces.size());
  if (unknown && *unknown >= std::ssize(pieces))
    fail("unk_id is {}, but there are {} pieces", *unknown, pieces.size());
  double lowest = pieces[0].score;
  for (int32_t id = 0; id < std::ssize(pieces); ++id) {
    const auto& [text, score] = pieces[id];
    if (text.empty() || text.size() > kMaxModelTokenBytes)
      fail("expected a piece of 1 to {} bytes, found {}", kMaxModelTokenBytes, quote(text));
    uint32_t node = 0;
    for (const char byte : text) {
      node = children_.try_emplace(child_key(node, byte), nodes_.size()).first->second;
      if (node == nodes_.size()) nodes_.emplace_back();
    }
    nodes_[node] = {id, score};
    lowest = std::min(lowest, score);
  }
  unknown_score_ = lowest - kUnknownPenalty;
}

void Unigram::encode(std::string_view word, const std::vector<bool>* banned,
                     std::vector<Token>& tokens) const {
  std::vector<SplitStep> best(word.size() + 1);
  for (size_t next = 0; next < word.size();) {
    const auto begin = static_cast<uint32_t>(next);
    utf8::next(word, next);
    // Among equal scores the longest last piece stays, as in `tokenizers`.
    const auto offer = [&](size_t end, int32_t id, double score) {
      const double sum = best[begin].score + score;
      if (best[end].id < 0 || sum > best[end].score) best[end] = {id, begin, sum};
    };
    bool character_is_piece = false;
    uint32_t node = 0;
    for (size_t at = begin; at < word.size(); ++at) {
      const auto child = children_.find(child_key(node, word[at]));
      if (child == children_.end()) break;
      node = child->second;
      const auto [id, score] = nodes_[node];
      if (id < 0 || (banned != nullptr && (*banned)[id])) continue;
      offer(at + 1, id, score);
      character_is_piece = character_is_piece || at + 1 == next;
    }
    if (character_is_piece) continue;
    if (!unknown_)
      fail("the tokenizer has no piece for {}, and no unk_id", quote(word.substr(begin, next - begin)));
    offer(next, *unknown_, unknown_score_);
  }

  const size_t first = tokens.size();
  for (size_t end = word.size(); end > 0; end = best[end].begin) {
    if (best[end].id == unknown_ && tokens.size() > first && tokens.back().id == unknown_) {
      tokens.back().range.begin = best[end].begin;
    } else {
      tokens.push_back({best[end].id, {best[end].begin, end}});
    }
  }
  std::reverse(tokens.begin() + static_cast<ptrdiff_t>(first), tokens.end());
}

}  // namespace temper
