#include "infer/text/kv_ranges.h"

#include <utility>

#include "infer/prompts.h"
#include "support/support.h"

namespace temper {
namespace {

// Stands in for a KV cache: a row holds all that its keys would depend on.
class PretendCache {
 public:
  explicit PretendCache(int64_t capacity) : rows_(capacity) {}

  void copy(int64_t from, int64_t to, int64_t count) {
    ASSERT_LE(std::max(from, to) + count, std::ssize(rows_));
    const std::vector<uint64_t> moved(rows_.begin() + from, rows_.begin() + from + count);
    std::copy(moved.begin(), moved.end(), rows_.begin() + to);
  }

  void extend(KvRange& range, const Ids& tokens) {
    ASSERT_GE(range.rows, std::ssize(tokens));
    ASSERT_TRUE(std::equal(range.tokens.begin(), range.tokens.end(), tokens.begin()));
    const int64_t had = std::ssize(std::exchange(range.tokens, tokens));
    const std::vector<uint64_t> keys = keys_of(range);
    std::copy(keys.begin() + had, keys.end(), rows_.begin() + range.first + had);
  }

  void check(const KvRanges& ranges) const {
    int64_t end = 0;
    for (const KvRange& range : ranges.all()) {
      ASSERT_GE(range.first, std::exchange(end, range.end()));
      ASSERT_LE(end, std::ssize(rows_));
      const std::vector<uint64_t> keys = keys_of(range);
      ASSERT_TRUE(std::equal(keys.begin(), keys.end(), rows_.begin() + range.first));
    }
  }

 private:
  static std::vector<uint64_t> keys_of(const KvRange& range) {
    std::vector<uint64_t> keys;
    uint64_t key = 2 * range.kind.adapter.value_or(7) + (range.kind.long_rope ? 1 : 0);
    for (const int32_t id : range.tokens) keys.push_back(key = key * 1000003 + id);
    return keys;
  }

  std::vector<uint64_t> rows_;
};

TEST(KvRanges, KeepEverySequencesKeysThroughRandomUse) {
  constexpr int64_t kLongest = 60;
  int64_t reused = 0;
  int64_t refused = 0;
  for (uint64_t seed = 0; seed < 30 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const int64_t capacity = kLongest + random.below(240);
    PretendCache cache(capacity);
    KvRanges ranges(capacity, 1 + random.below(20), [&](auto... run) { cache.copy(run...); });
    std::vector<KvRange*> held;
    std::vector<Ids> earlier;
    const auto release = [&](int64_t index) {
      earlier.push_back(held[index]->tokens);
      ranges.release(*held[index]);
      held.erase(held.begin() + index);
    };
    for (int step = 0; step < 400 && !HasFailure(); ++step) {
      const int64_t index = held.empty() ? -1 : random.below(std::ssize(held));
      if (index < 0 || random.below(5) == 0) {
        const Ids prompt = earlier.emplace_back(next_prompt(random, earlier, kLongest));
        KvRange* range = ranges.acquire(prompt, {random.below(4) / 3, random.below(9) == 0}, kLongest);
        ASSERT_TRUE(range != nullptr || !held.empty());
        if (range == nullptr) continue;
        ASSERT_LT(range->tokens.size(), prompt.size());
        reused += range->tokens.empty() ? 0 : 1;
        cache.extend(*held.emplace_back(range), prompt);
      } else if (Ids tokens = held[index]->tokens; std::ssize(tokens) == kLongest || random.below(12) == 0) {
        release(index);
      } else if (tokens.push_back(step); ranges.grow(*held[index], std::ssize(tokens))) {
        cache.extend(*held[index], tokens);
      } else {
        ASSERT_GT(held.size(), 1);
        ++refused;
        release(index);
      }
      cache.check(ranges);
    }
  }
  EXPECT_GT(reused, 100);
  EXPECT_GT(refused, 10);
}

TEST(KvRanges, DropTheOldestKeysFirst) {
  KvRanges ranges(30, 1, [](auto...) {});
  const auto use = [&](uint64_t seed) {
    const Ids tokens = some_tokens(10, seed);
    KvRange& range = *ranges.acquire(tokens, {}, 10);
    const int64_t found = std::ssize(std::exchange(range.tokens, tokens));
    ranges.release(range);
    return found;
  };
  for (const uint64_t seed : {1, 2, 3, 4}) EXPECT_EQ(use(seed), 0);
  EXPECT_EQ(use(3), 9);
  EXPECT_EQ(use(4), 9);
  EXPECT_EQ(use(1), 0);
}

}  // namespace
}  // namespace temper
