#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace temper {

enum class Split { kTrain, kValid, kTest };

// The split that a file's stem, a folder or a key names with one of its words; the last, if there are
// several.
struct SplitName {
  Split split;
  std::string word;
  // The name's other words, without fillers such as "data" and "of". "train-00000-of-00002" has none.
  std::vector<std::string> other_words;
};

std::optional<SplitName> find_split_name(std::string_view name);
std::vector<std::string> words_of_name(std::string_view name);  // as other_words has them

inline Split split_named_by(std::string_view name) {
  const std::optional<SplitName> found = find_split_name(name);
  return found ? found->split : Split::kTrain;
}

}  // namespace temper
