#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace temper {

// SplitMix64. The standard library's distributions differ between implementations, and a seed must mean
// the same run everywhere.
class Random {
 public:
  // Different `stream`s of one seed are independent.
  explicit Random(uint64_t seed, uint64_t stream = 0) : state_(mix(mix(seed) + stream)) {}

  uint64_t next() { return mix(state_ += 0x9e3779b97f4a7c15ULL); }
  int64_t below(int64_t limit) { return static_cast<int64_t>(next() % static_cast<uint64_t>(limit)); }
  float uniform() { return static_cast<float>(next() >> 40) * 0x1p-24F; }     // [0, 1)
  float symmetric(float bound) { return (2.0F * uniform() - 1.0F) * bound; }  // [-bound, bound)

  template <class T>
  void shuffle(std::vector<T>& items) {
    for (auto i = static_cast<int64_t>(items.size()); i > 1; --i) std::swap(items[i - 1], items[below(i)]);
  }

 private:
  static uint64_t mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
    return x ^ (x >> 31);
  }

  uint64_t state_;
};

}  // namespace temper
