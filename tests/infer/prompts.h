#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/random.h"

namespace temper {

using Ids = std::vector<int32_t>;

constexpr int64_t kTinyVocabulary = 422;

inline Ids random_tokens(Random& random, int64_t count, int64_t vocabulary = kTinyVocabulary) {
  Ids ids(count);
  for (int32_t& id : ids) id = static_cast<int32_t>(random.below(vocabulary));
  return ids;
}

inline Ids some_tokens(int64_t count, uint64_t seed = 0) {
  Random random(seed);
  return random_tokens(random, count);
}

// Often, the start of an earlier one with a new end.
inline Ids next_prompt(Random& random, const std::vector<Ids>& earlier, int64_t longest) {
  Ids prompt;
  if (!earlier.empty() && random.below(3) > 0) {
    prompt = earlier[std::ssize(earlier) - 1 - random.below(std::min<int64_t>(std::ssize(earlier), 4))];
    if (random.below(2) == 0) prompt.resize(random.below(std::ssize(prompt)));
  }
  for (const int32_t id : random_tokens(random, 1 + random.below(longest / 3))) prompt.push_back(id);
  prompt.resize(std::min(std::ssize(prompt), longest));
  return prompt;
}

}  // namespace temper
