#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/tokenizer.h"

// A tokenizer.model or a GGUF file does not spell out its tokenizer's steps, but stands for one of a few
// styles. Here are their steps, and the way back from any tokenizer to its style.
namespace temper {

constexpr const char* kSpaceMark = "\xE2\x96\x81";  // U+2581

// How a byte-level tokenizer splits text into words.
struct WordRule {
  std::string_view name;       // in tokenizer.ggml.pre
  std::string_view pattern;    // empty for GPT-2's
  bool single_digits = false;  // are split off first
  // llama.cpp also infers these settings from the name.
  bool ignore_merges = false;
  bool adds_bos = false;
};

std::span<const WordRule> word_rules();
const WordRule* find_word_rule(std::string_view name);  // null if there is none

struct TokenizerStyle {
  const WordRule* words = nullptr;  // null for sentencepiece's style: no words, and U+2581 for a space
  PrependScheme space = PrependScheme::kNever;  // where that style puts a space in front
  bool composes = false;                        // text is brought to NFC first
};

// A style's normalizers, pre-tokenizers and decoder.
TokenizerParts parts_in_style(const TokenizerStyle& style);

// Finds the style by probing the tokenizer with texts, not by reading its file. Throws if none behaves alike.
TokenizerStyle style_of(const Tokenizer& tokenizer);

// The merges in the order for a file that lists them, where no two can share a rank.
std::vector<Bpe::ListedMerge> ordered_merges(const Tokenizer& tokenizer);

// Texts for which `original` and `copy` give other ids, at most one of each kind that is tried: awkward
// texts, text around each added token, and the text of each token.
std::vector<std::string> texts_tokenised_otherwise(const Tokenizer& original, const Tokenizer& copy);

}  // namespace temper
