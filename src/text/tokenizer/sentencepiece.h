#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "text/tokenizer/bpe.h"

// A vocabulary that is a list of pieces with scores and types, as in a tokenizer.model or a GGUF file.
namespace temper {

constexpr size_t kMaxModelTokenBytes = 256;  // finding a token's merges takes quadratic time
constexpr size_t kMaxModelTokens = 1 << 20;

struct SentencePiece {
  enum Type : uint64_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };  // in both formats

  std::string text;
  float score = 0;
  uint64_t type = kNormal;
};

// Throws unless the piece's text and score are usable.
void check_piece(const SentencePiece& piece);

void add_to_vocabulary(Bpe::Vocabulary& vocabulary, const std::string& token, int32_t id);

// For a byte-level vocabulary.
void check_has_every_byte(const Bpe::Vocabulary& vocabulary);

// A BPE model with each piece's index as its id, and no merges yet.
Bpe sentencepiece_bpe(std::span<const SentencePiece> pieces, bool byte_fallback);

// Lets any two neighbours merge that spell a `wanted` piece, the highest score first.
void add_merges_by_score(std::span<const SentencePiece> pieces,
                         const std::function<bool(const SentencePiece&)>& wanted, Bpe& model);

}  // namespace temper
