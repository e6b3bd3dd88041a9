#pragma once

#include <functional>
#include <string>
#include <vector>

#include "text/tokenizer/pattern.h"
#include "text/tokenizer/tracked_text.h"

// The steps that split text into words, which BPE then takes one at a time.
namespace temper {

struct Words {
  TrackedText text;
  std::vector<ByteRange> ranges;  // of `text`; none is empty
};

using PreTokenizer = std::function<void(Words&)>;

// What becomes of a match.
enum class SplitBehavior { kRemoved, kIsolated, kMergedWithPrevious, kMergedWithNext, kContiguous };

struct SplitOptions {
  SplitBehavior behavior = SplitBehavior::kIsolated;
  bool invert = false;
};

struct ByteLevelOptions {
  bool add_prefix_space = false;
  bool use_regex = true;
};

enum class PrependScheme { kAlways, kFirst, kNever };

struct MetaspaceOptions {
  std::string replacement;
  PrependScheme scheme = PrependScheme::kAlways;
  bool split = true;
};

PreTokenizer split_pre_tokenizer(Pattern pattern, SplitOptions options);
PreTokenizer byte_level_pre_tokenizer(ByteLevelOptions options);
PreTokenizer metaspace_pre_tokenizer(const MetaspaceOptions& options);

// Byte-level vocabularies spell each byte as a printable character.
std::string in_byte_alphabet(std::string_view bytes);
// An added token need not be written in the byte alphabet, and then stands for itself.
std::string from_byte_alphabet(std::string_view token);

}  // namespace temper
