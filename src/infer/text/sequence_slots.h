#pragma once

#include <span>
#include <vector>

#include "infer/text/kv_ranges.h"
#include "models/blocks/sequence_cache.h"

namespace temper {

// What one sequence has of a SequenceCache that cannot be rewound: its recurrent state, and the last keys of
// windowed layers. A slot that is not held is a snapshot, from which a later sequence can start.
struct SequenceSlot {
  int64_t row = 0;  // of the recurrent state, and its number in the WindowLayout
  KeyKind kind;
  std::vector<int32_t> tokens;  // that have gone through it
  int64_t dropped = 0;          // the first of them, of which windowed layers have no keys
  int64_t window_row = 0;       // where the others' keys start
  std::vector<int64_t> marks;   // lengths that are yet to get a snapshot, rising
  int64_t used_at = 0;          // for LRU eviction
  bool held = false;

  int64_t length() const { return std::ssize(tokens); }
};

// Shares out the slots. Those that no running sequence holds keep snapshots, and the oldest is taken first.
class SequenceSlots {
 public:
  SequenceSlots(const SequenceCache& cache, int64_t count, int64_t chunk);

  // The longest prefix of `tokens` from which a sequence can start, given its rows among all tokens.
  int64_t reusable(std::span<const int32_t> tokens, const KeyKind& kind) const;
  // A slot that continues a reusable prefix. One must be free. `branches` are the lengths, rising, at which
  // later requests may leave this sequence.
  SequenceSlot& acquire(std::span<const int32_t> prefix, const KeyKind& kind,
                        std::span<const int64_t> branches);
  // Its tokens must all be computed again.
  void restart(SequenceSlot& slot, const KeyKind& kind);
  void release(SequenceSlot& slot);
  void forget_released();

  // Readies a slot for the next pass, and says how many of `count` tokens it can take there: one at least.
  int64_t make_room(SequenceSlot& slot, int64_t count);
  // Call once the pass has been run, and its tokens appended to their slots.
  void finish_pass();

 private:
  bool has_state() const { return cache_.is_recurrent() || windows_; }
  int64_t reusable_of(const SequenceSlot& slot, std::span<const int32_t> tokens, const KeyKind& kind) const;
  SequenceSlot* oldest_free();
  void copy(const SequenceSlot& from, int64_t length, SequenceSlot& to, int64_t window_row);
  void save_marks_below(SequenceSlot& slot, int64_t length);
  void slide(SequenceSlot& slot, int64_t window_row);

  const SequenceCache& cache_;
  const WindowLayout& windows_;
  int64_t chunk_;
  std::vector<SequenceSlot> slots_;
  int64_t staged_rows_ = 0;  // in the next pass
  int64_t clock_ = 0;
};

}  // namespace temper
