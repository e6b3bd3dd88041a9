#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/pattern.h"

namespace temper {

// One step from tokens' spellings to text. After kFuse or kByteLevel, later steps see a single long token.
struct DecodeStep {
  enum class Kind { kReplace, kByteFallback, kFuse, kStrip, kByteLevel, kMetaspace, kJoinWithSpaces };

  Kind kind = Kind::kFuse;
  std::optional<Pattern> pattern;  // kReplace, kMetaspace: what to look for
  std::string content;             // kReplace, kMetaspace: what it becomes; kStrip: the character to remove
  size_t start = 0;  // kStrip: the most to remove at the start; kMetaspace: 1 if it added a prefix
  size_t stop = 0;   // kStrip: the most to remove at the end

  bool fuses() const { return kind == Kind::kFuse || kind == Kind::kByteLevel; }
};

// The byte that a token such as "<0x0A>" stands for.
std::optional<char> fallback_byte(std::string_view token);

// What one token stands for in the middle of a text, which need not be whole characters.
std::string bytes_of_token(std::span<const DecodeStep> steps, std::string_view spelling);

// Runs the steps over tokens as they come, holding back only what later tokens could change. Whole texts are
// decoded by it too, so streaming cannot give another result.
class Detokenizer {
 public:
  // `continues_text`: the first token is not the start of the text, so nothing is stripped from it.
  Detokenizer(std::span<const DecodeStep> steps, bool continues_text);

  // push() and finish() return valid UTF-8.
  std::string push(std::string_view spelling);
  std::string finish();

 private:
  struct Stage {
    const DecodeStep* step;
    bool fused;        // its input is the pieces of one token
    bool at_start;     // of the text
    size_t to_strip;   // characters that kStrip may still remove at the start
    std::string held;  // bytes that wait for later tokens
  };

  void feed(size_t index, std::string_view token);
  void flush(size_t index);
  static std::string strip(Stage& stage, std::string_view token);

  std::vector<Stage> stages_;
  std::string ready_;
};

}  // namespace temper
