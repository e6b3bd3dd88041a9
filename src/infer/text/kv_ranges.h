#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace temper {

// A shorter prefix is computed as fast as its keys are copied.
constexpr int64_t kShortestSharedPrefix = 8;

inline int64_t shared_length(std::span<const int32_t> a, std::span<const int32_t> b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

// What keys depend on, besides the tokens.
struct KeyKind {
  std::optional<size_t> adapter;
  bool long_rope = false;

  bool operator==(const KeyKind&) const = default;
};

// The rows of a KV cache that one sequence has.
struct KvRange {
  KeyKind kind;
  std::vector<int32_t> tokens;  // whose keys the first rows hold; the engine appends to them
  int64_t first = 0;
  int64_t rows = 0;
  int64_t needed = 0;       // the rows that the sequence needs now
  int64_t most = 0;         // the rows that it may ever need
  int64_t released_at = 0;  // a count of releases, for LRU eviction; 0 while the range is held

  int64_t end() const { return first + rows; }
  bool held() const { return released_at == 0; }
};

// Shares out the rows of a KV cache. It knows no device. A range that is released stays for later sequences
// to start from, until its rows are wanted. Acquiring or growing one range may move any other.
class KvRanges {
 public:
  // The two runs of rows may overlap.
  using CopyRows = std::function<void(int64_t from, int64_t to, int64_t count)>;

  // A sequence is taken on only if every one can then have `headroom` rows to grow into.
  KvRanges(int64_t capacity, int64_t headroom, CopyRows copy)
      : capacity_(capacity), headroom_(headroom), copy_(std::move(copy)) {}

  // The longest prefix of `tokens` that a range has, or 0 if that is too short to share.
  int64_t longest_shared(std::span<const int32_t> tokens, const KeyKind& kind) {
    return longest_prefix(tokens, kind).second;
  }
  // Rows for `tokens`, or null if there is no room now. The range starts with the longest prefix, up to
  // `reusable` tokens, that any other has, but never with the last token, whose logits are wanted. `most` is
  // within the capacity.
  KvRange* acquire(std::span<const int32_t> tokens, const KeyKind& kind, int64_t most,
                   int64_t reusable = INT64_MAX);
  // False if another range must be released first.
  bool grow(KvRange& range, int64_t needed);
  void release(KvRange& range);
  void forget_released();

  const std::list<KvRange>& all() const { return ranges_; }  // in the order of their rows

 private:
  std::pair<KvRange*, int64_t> longest_prefix(std::span<const int32_t> tokens, const KeyKind& kind);
  int64_t wanted_rows(const KvRange& range) const;
  int64_t rows_to_hold_all(int64_t headroom) const;
  std::optional<int64_t> best_place(const KvRange& range, int64_t keys_at) const;
  bool place(KvRange& range, int64_t keys_at);
  void repack(int64_t headroom);
  void sort();

  int64_t capacity_;
  int64_t headroom_;
  CopyRows copy_;
  std::list<KvRange> ranges_;
  int64_t clock_ = 0;
};

}  // namespace temper
