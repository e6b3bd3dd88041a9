#include "text/tokenizer/sentencepiece.h"

#include <cmath>
#include <map>

#include "base/quote.h"
#include "base/utf8.h"
#include "text/tokenizer/pre_tokenizer.h"

namespace temper {

void check_piece(const SentencePiece& piece) {
  if (piece.text.empty() || piece.text.size() > kMaxModelTokenBytes || !utf8::is_valid(piece.text))
    fail("expected each piece to be 1 to {} bytes of UTF-8", kMaxModelTokenBytes);
  if (std::isnan(piece.score)) fail("the piece {} has a score that is no number", quote(piece.text));
}

void add_to_vocabulary(Bpe::Vocabulary& vocabulary, const std::string& token, int32_t id) {
  if (vocabulary.size() == kMaxModelTokens) fail("expected at most {} tokens", kMaxModelTokens);
  if (!vocabulary.emplace(token, id).second) fail("the token {} is listed twice", quote(token));
}

void check_has_every_byte(const Bpe::Vocabulary& vocabulary) {
  for (int byte = 0; byte < 256; ++byte) {
    if (!vocabulary.contains(in_byte_alphabet(std::string(1, static_cast<char>(byte)))))
      fail("expected a token for each byte, found none for 0x{:02X}", byte);
  }
}

Bpe sentencepiece_bpe(std::span<const SentencePiece> pieces, bool byte_fallback) {
  Bpe::Vocabulary vocabulary;
  BpeOptions options{.fuse_unknown = true, .byte_fallback = byte_fallback};
  for (const SentencePiece& piece : pieces) {
    add_to_vocabulary(vocabulary, piece.text, static_cast<int32_t>(vocabulary.size()));
    if (piece.type == SentencePiece::kUnknown && !options.unknown_token) options.unknown_token = piece.text;
  }
  return {std::move(vocabulary), std::move(options)};
}

void add_merges_by_score(std::span<const SentencePiece> pieces,
                         const std::function<bool(const SentencePiece&)>& wanted, Bpe& model) {
  std::map<float, std::vector<const std::string*>, std::greater<>> by_score;
  for (const SentencePiece& piece : pieces) {
    if (wanted(piece)) by_score[piece.score].push_back(&piece.text);
  }
  int32_t rank = 0;
  for (const auto& [score, tokens] : by_score) {
    for (const std::string* token : tokens) model.add_merges_into(*token, rank);
    ++rank;
  }
}

}  // namespace temper
