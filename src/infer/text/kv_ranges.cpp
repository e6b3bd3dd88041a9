#include "infer/text/kv_ranges.h"

#include <algorithm>

#include "base/error.h"
#include "base/integers.h"

namespace temper {
namespace {

int64_t rows_with(const KvRange& range, int64_t headroom) {
  return std::min(range.most, range.needed + headroom);
}

}  // namespace

KvRange* KvRanges::acquire(std::span<const int32_t> tokens, const KeyKind& kind, int64_t most,
                           int64_t reusable) {
  TEMPER_ASSERT(!tokens.empty() && std::ssize(tokens) <= most && most <= capacity_);
  const KvRange empty{.kind = kind, .first = capacity_, .needed = std::ssize(tokens), .most = most};
  if (rows_to_hold_all(headroom_) + rows_with(empty, headroom_) > capacity_) return nullptr;

  const auto [source, shared] =
      longest_prefix(tokens.first(std::min<int64_t>(std::ssize(tokens) - 1, reusable)), kind);
  const int64_t keys_at = source != nullptr ? source->first : 0;
  const bool source_is_held = source != nullptr && source->held();
  if (source != nullptr && !source_is_held) {
    source->released_at = ++clock_;
    if (shared == std::ssize(source->tokens))  // the new range replaces its source
      ranges_.remove_if([same = source](const KvRange& each) { return &each == same; });
  }
  KvRange& range = ranges_.emplace_back(empty);
  range.tokens.assign(tokens.begin(), tokens.begin() + shared);
  if (place(range, keys_at)) return &range;

  // Repacking drops the released ranges, so the new one takes its source's keys over.
  if (shared > 0 && !source_is_held) {
    range.first = keys_at;
    range.rows = shared;
  }
  repack(headroom_);
  if (source_is_held) copy_(source->first, range.first, shared);
  return &range;
}

bool KvRanges::grow(KvRange& range, int64_t needed) {
  TEMPER_ASSERT(range.held() && needed <= range.most);
  range.needed = needed;
  if (needed <= range.rows || place(range, range.first)) return true;
  // With less headroom, the ranges would be repacked for nearly every token.
  const int64_t least = ceil_div(headroom_, 16);
  if (rows_to_hold_all(least) > capacity_) return false;
  repack(least);
  return true;
}

void KvRanges::release(KvRange& range) {
  range.rows = std::ssize(range.tokens);
  range.released_at = ++clock_;
  if (range.rows < kShortestSharedPrefix)
    ranges_.remove_if([same = &range](const KvRange& each) { return &each == same; });
}

void KvRanges::forget_released() {
  ranges_.remove_if([](const KvRange& range) { return !range.held(); });
}

std::pair<KvRange*, int64_t> KvRanges::longest_prefix(std::span<const int32_t> tokens, const KeyKind& kind) {
  std::pair<KvRange*, int64_t> best{nullptr, 0};
  for (KvRange& range : ranges_) {
    if (range.kind != kind) continue;
    const int64_t shared = shared_length(tokens, range.tokens);
    if (shared >= kShortestSharedPrefix && shared > best.second) best = {&range, shared};
  }
  return best;
}

// Growing by a share of the length bounds how often a row is moved.
int64_t KvRanges::wanted_rows(const KvRange& range) const {
  return rows_with(range, std::max(headroom_, range.needed / 4));
}

int64_t KvRanges::rows_to_hold_all(int64_t headroom) const {
  int64_t rows = 0;
  for (const KvRange& range : ranges_) rows += range.held() ? rows_with(range, headroom) : 0;
  return rows;
}

// The first row for a range: where it overlaps no held range and evicts only the oldest released ones. A tie
// goes to where its keys are now.
std::optional<int64_t> KvRanges::best_place(const KvRange& range, int64_t keys_at) const {
  std::vector<const KvRange*> others;
  std::vector<int64_t> starts{keys_at, 0};
  for (const KvRange& other : ranges_) {
    if (&other == &range) continue;
    others.push_back(&other);
    starts.push_back(other.end());
  }
  std::optional<int64_t> best;
  int64_t least_loss = INT64_MAX;
  for (const int64_t start : starts) {
    const int64_t end = start + wanted_rows(range);
    int64_t loss = end <= capacity_ ? 0 : INT64_MAX;
    auto other = std::partition_point(others.begin(), others.end(),
                                      [&](const KvRange* each) { return each->end() <= start; });
    for (; loss < least_loss && other != others.end() && (*other)->first < end; ++other)
      loss = std::max(loss, (*other)->held() ? INT64_MAX : (*other)->released_at);
    if (loss < least_loss) {
      least_loss = loss;
      best = start;
    }
  }
  return best;
}

// Gives the range the rows that it wants, without moving another.
bool KvRanges::place(KvRange& range, int64_t keys_at) {
  const std::optional<int64_t> first = best_place(range, keys_at);
  if (!first) return false;
  range.first = *first;
  range.rows = wanted_rows(range);
  ranges_.remove_if([&](const KvRange& other) {
    return !other.held() && other.first < range.end() && range.first < other.end();
  });
  sort();
  if (keys_at != range.first && !range.tokens.empty()) copy_(keys_at, range.first, std::ssize(range.tokens));
  return true;
}

// Lays the held ranges end to end, each with `headroom` and an equal share of what is left. One that has no
// rows yet has no keys to move.
void KvRanges::repack(int64_t headroom) {
  forget_released();
  sort();
  const int64_t share = (capacity_ - rows_to_hold_all(headroom)) / std::ssize(ranges_);
  std::vector<std::pair<int64_t, const KvRange*>> upward;
  int64_t next = 0;
  for (KvRange& range : ranges_) {
    const int64_t from = std::exchange(range.first, next);
    const bool has_keys = range.rows > 0 && !range.tokens.empty();
    range.rows = std::min(wanted_rows(range), rows_with(range, headroom) + share);
    next = range.end();
    if (has_keys && from > range.first) copy_(from, range.first, std::ssize(range.tokens));
    if (has_keys && from < range.first) upward.emplace_back(from, &range);
  }
  // The highest range moves first, so that none lands on keys that have yet to move.
  std::reverse(upward.begin(), upward.end());
  for (const auto& [from, range] : upward) copy_(from, range->first, std::ssize(range->tokens));
}

void KvRanges::sort() {
  ranges_.sort([](const KvRange& a, const KvRange& b) { return a.first < b.first; });
}

}  // namespace temper
