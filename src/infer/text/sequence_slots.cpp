#include "infer/text/sequence_slots.h"

#include <algorithm>

namespace temper {
namespace {

// A snapshot that spares fewer tokens than this is not worth the one that it evicts.
constexpr int64_t kLeastSpared = 16;

}  // namespace

SequenceSlots::SequenceSlots(const SequenceCache& cache, int64_t count, int64_t chunk)
    : cache_(cache), windows_(cache.windows()), chunk_(chunk) {
  for (int64_t row = 0; row < count; ++row)
    slots_.push_back({.row = row, .window_row = windows_.first_row(row)});
}

int64_t SequenceSlots::reusable_of(const SequenceSlot& slot, std::span<const int32_t> tokens,
                                   const KeyKind& kind) const {
  if (slot.kind != kind) return 0;
  const int64_t shared = shared_length(tokens, slot.tokens);
  if (cache_.is_recurrent() && shared < slot.length()) return 0;
  return slot.dropped == 0 || slot.dropped + windows_.window - 1 <= shared ? shared : 0;
}

int64_t SequenceSlots::reusable(std::span<const int32_t> tokens, const KeyKind& kind) const {
  if (!has_state()) return std::ssize(tokens);
  int64_t longest = 0;
  for (const SequenceSlot& slot : slots_) longest = std::max(longest, reusable_of(slot, tokens, kind));
  return longest;
}

SequenceSlot* SequenceSlots::oldest_free() {
  SequenceSlot& slot = *std::ranges::min_element(
      slots_, {}, [](const SequenceSlot& each) { return std::pair(each.held, each.used_at); });
  return slot.held ? nullptr : &slot;
}

// Gives `to`, which may be `from`, what a sequence needs to go on after `length` tokens.
void SequenceSlots::copy(const SequenceSlot& from, int64_t length, SequenceSlot& to, int64_t window_row) {
  const int64_t dropped = windows_ ? std::max(from.dropped, length - windows_.kept()) : 0;
  const int64_t first = from.window_row + dropped - from.dropped;
  if (windows_ && first != window_row && length > dropped)
    cache_.copy_tokens(SequenceCache::Rows::kWindow, first, window_row, length - dropped, chunk_);
  if (&to != &from) {
    cache_.copy_sequence(from.row, to.row);
    to.kind = from.kind;
    to.tokens = from.tokens;
  }
  to.tokens.resize(length);
  to.dropped = dropped;
  to.window_row = window_row;
}

SequenceSlot& SequenceSlots::acquire(std::span<const int32_t> prefix, const KeyKind& kind,
                                     std::span<const int64_t> branches) {
  const int64_t length = std::ssize(prefix);
  SequenceSlot* source = nullptr;
  for (SequenceSlot& each : slots_) {
    if (length > 0 && has_state() && reusable_of(each, prefix, kind) == length) source = &each;
  }
  if (source != nullptr) source->used_at = ++clock_;
  SequenceSlot* const slot = oldest_free();
  TEMPER_ASSERT(slot != nullptr && (source != nullptr || length == 0 || !has_state()));
  if (source != nullptr) {
    copy(*source, length, *slot, windows_.first_row(slot->row));
  } else {
    restart(*slot, kind);
    slot->tokens.assign(prefix.begin(), prefix.end());
  }
  slot->held = true;
  for (const int64_t branch : branches) {
    if (has_state() && branch >= (slot->marks.empty() ? length : slot->marks.back()) + kLeastSpared)
      slot->marks.push_back(branch);
  }
  return *slot;
}

void SequenceSlots::restart(SequenceSlot& slot, const KeyKind& kind) {
  cache_.start_sequence(slot.row);
  slot.kind = kind;
  slot.tokens.clear();
  slot.dropped = 0;
}

void SequenceSlots::release(SequenceSlot& slot) {
  slot.held = false;
  slot.marks.clear();
  slot.used_at = slot.length() < kShortestSharedPrefix ? 0 : ++clock_;
}

void SequenceSlots::forget_released() {
  for (SequenceSlot& slot : slots_) {
    if (!slot.held) slot = {.row = slot.row, .window_row = slot.window_row};
  }
}

// If every slot is held, the marks go without a snapshot.
void SequenceSlots::save_marks_below(SequenceSlot& slot, int64_t length) {
  for (; !slot.marks.empty() && slot.marks.front() < length; slot.marks.erase(slot.marks.begin())) {
    SequenceSlot* const snapshot = oldest_free();
    if (snapshot == nullptr) continue;
    copy(slot, slot.marks.front(), *snapshot, windows_.first_row(snapshot->row));
    snapshot->used_at = ++clock_;
  }
}

// Moves the slot's last keys, and drops the others. A mark needs no snapshot until then.
void SequenceSlots::slide(SequenceSlot& slot, int64_t window_row) {
  if (slot.length() > slot.dropped + windows_.kept()) save_marks_below(slot, slot.length() - kPromptTail);
  copy(slot, slot.length(), slot, window_row);
}

int64_t SequenceSlots::make_room(SequenceSlot& slot, int64_t count) {
  // Recurrent state exists only between passes, so one must end at each mark.
  if (cache_.is_recurrent() && !slot.marks.empty())
    count = std::min(count, slot.marks.front() - slot.length());
  const int64_t keys = slot.length() - slot.dropped;
  if (!windows_ || keys + count <= windows_.own_rows()) return count;

  const int64_t kept = std::min(keys, windows_.kept());
  const int64_t first_free = windows_.first_staging_row() + staged_rows_;
  const int64_t rows = std::min(kept + count, windows_.padding_row() - first_free);
  if (rows <= windows_.own_rows()) {
    slide(slot, windows_.first_row(slot.row));
    return std::min(count, windows_.own_rows() - kept);
  }
  slide(slot, first_free);
  staged_rows_ += rows;
  return rows - kept;
}

void SequenceSlots::finish_pass() {
  for (SequenceSlot& slot : slots_) {
    if (cache_.is_recurrent()) save_marks_below(slot, slot.length() + 1);
    if (slot.window_row != windows_.first_row(slot.row)) slide(slot, windows_.first_row(slot.row));
  }
  staged_rows_ = 0;
}

}  // namespace temper
