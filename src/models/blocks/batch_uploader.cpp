#include "models/blocks/batch_uploader.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "base/integers.h"
#include "models/blocks/sequence_cache.h"

namespace temper {
namespace {

// Lists of integers, which reach the device in one copy. Each starts where a GPU can address it.
class PackedLists {
 public:
  static constexpr int64_t kAlignment = 4;

  PackedLists(Backend& backend, int64_t room)
      : backend_(backend), place_(backend.scratch(DType::kI32, 1, room)) {}

  Tensor add(std::span<const int32_t> list) {
    if (list.empty()) return {};
    const int64_t first = round_up(std::ssize(values_), kAlignment);
    values_.resize(first);
    values_.insert(values_.end(), list.begin(), list.end());
    return place_.slice_cols(first, std::ssize(list));
  }

  void send() { backend_.write(place_.slice_cols(0, std::ssize(values_)), values_); }

 private:
  Backend& backend_;
  Tensor place_;
  std::vector<int32_t> values_;
};

std::vector<int32_t> segments_of(const TokenBatch& batch, int64_t most_rows) {
  TEMPER_ASSERT(std::ssize(batch.starts) <= most_rows);
  std::vector<int32_t> offsets = batch.starts;
  offsets.resize(most_rows + 1, static_cast<int32_t>(batch.size()));
  return offsets;
}

int64_t end_of_sequence(const TokenBatch& batch, size_t i) {
  return i + 1 < batch.starts.size() ? batch.starts[i + 1] : batch.size();
}

std::vector<int32_t> rows_of_rope_table(const TokenBatch& batch, std::optional<int64_t> long_rope_from) {
  std::vector<int32_t> rows = batch.positions;
  for (size_t i = 0; long_rope_from && i < batch.starts.size(); ++i) {
    if (batch.lengths[i] <= *long_rope_from) continue;
    for (int64_t token = batch.starts[i]; token < end_of_sequence(batch, i); ++token)
      rows[token] += static_cast<int32_t>(*long_rope_from);
  }
  return rows;
}

KeyRanges add_ranges(PackedLists& lists, const TokenBatch& batch, int64_t first, int64_t end,
                     const std::vector<int64_t>& windows) {
  const auto begins = std::span(batch.key_begin).subspan(first, end - first);
  const auto ends = std::span(batch.key_end).subspan(first, end - first);
  KeyRanges ranges{first, lists.add(begins), lists.add(ends)};
  if (!batch.sequence_rows.empty()) ranges.sequence_row = batch.sequence_rows[first];
  std::vector<int32_t> window_ends(ends.begin(), ends.end());
  for (int64_t i = first; i < end && !batch.window_rows.empty(); ++i)
    window_ends[i - first] = batch.window_rows[i] + 1;
  ranges.window_end = batch.window_rows.empty() ? ranges.end : lists.add(window_ends);
  for (const int64_t window : windows) {
    std::vector<int32_t> within(begins.size());
    for (size_t i = 0; i < begins.size(); ++i)
      within[i] = window_ends[i] - std::min(ends[i] - begins[i], static_cast<int32_t>(window));
    ranges.window_begins[window] = lists.add(within);
  }
  for (size_t i = 0; i < begins.size(); ++i)
    ranges.most_keys = std::max<int64_t>(ranges.most_keys, ends[i] - begins[i]);
  return ranges;
}

// For an index into `entries` rows, by a counting sort.
nn::RowIndex add_index(PackedLists& lists, const std::vector<int32_t>& index, int64_t entries) {
  std::vector<int32_t> starts(entries + 1), members(index.size());
  for (const int32_t entry : index) ++starts[entry];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (size_t i = index.size(); i-- > 0;) members[--starts[index[i]]] = static_cast<int32_t>(i);
  return {lists.add(index), lists.add(starts), lists.add(members)};
}

std::vector<int32_t> gathered(const std::vector<int32_t>& values, const std::vector<int32_t>& index) {
  std::vector<int32_t> chosen(values.empty() ? 0 : index.size());
  for (size_t i = 0; i < chosen.size(); ++i) chosen[i] = values[index[i]];
  return chosen;
}

nn::Paths add_paths(PackedLists& lists, const TokenBatch& batch, int64_t capacity, bool for_state) {
  if (!batch.is_tree()) return {.positions = for_state ? lists.add(batch.positions) : Tensor()};
  TEMPER_ASSERT(std::ssize(batch.paths) <= capacity);
  nn::Paths paths{add_index(lists, batch.paths, batch.size())};
  paths.of_tokens.capacity = capacity;
  if (!for_state) return paths;
  std::vector<int32_t> firsts = batch.key_end;
  for (int32_t& place : firsts) --place;
  paths.firsts = add_index(lists, firsts, std::ssize(batch.paths));
  paths.positions = lists.add(batch.path_positions());
  return paths;
}

// `pass` for the batch's outputs alone, which still see all their keys.
TokenPass pass_of_outputs(PackedLists& lists, const TokenBatch& batch, TokenPass pass,
                          const std::vector<int32_t>& rope_rows, const std::vector<int64_t>& windows) {
  TEMPER_ASSERT(std::ranges::is_sorted(batch.outputs));
  const TokenBatch outputs{.key_begin = gathered(batch.key_begin, batch.outputs),
                           .key_end = gathered(batch.key_end, batch.outputs)};
  pass.ranges = {add_ranges(lists, outputs, 0, std::ssize(batch.outputs), windows)};
  pass.positions = lists.add(gathered(rope_rows, batch.outputs));
  pass.dropout_keys = lists.add(gathered(batch.dropout_keys, batch.outputs));
  pass.segments = {};
  return pass;
}

}  // namespace

BatchUploader::BatchUploader(Backend& backend, const std::vector<Layer>& layers)
    : backend_(backend), has_sequence_state_(SequenceCache::is_recurrent(layers)) {
  for (const auto& block : blocks_of(layers)) {
    const auto [rotation, window, query_rotation] = dynamic_cast<const TokenBlock&>(*block).needs();
    if (rotation) rope_tables_.add(*rotation);
    if (query_rotation) rope_tables_.add(*query_rotation);
    if (rotation && rotation->rope.long_rope) long_rope_from_ = rotation->rope.long_rope->original_context;
    if (window > 0) windows_.insert(window);
    tail_.push_back(block.get());
    if (const StateSpec state = block->state(); !state.per_token.empty() || !state.per_sequence.empty())
      tail_.clear();
  }
}

DeviceBatch BatchUploader::upload(const TokenBatch& batch, int64_t capacity, const RowBounds& bounds) const {
  const int64_t longest = std::ranges::max(batch.positions) + 1;
  TEMPER_ASSERT(longest <= rope_tables_.positions() &&
                (bounds.most_rows == 0 || longest <= bounds.longest_row));
  const bool cached = !batch.token_rows.empty();
  // A window that is as long as any row hides nothing.
  const std::vector windows(
      windows_.begin(),
      windows_.lower_bound(bounds.longest_row > 0 ? bounds.longest_row : rope_tables_.positions()));

  // Lists with a value for each token at most, and those of ranges, in which each token may be a part.
  // Without a cache, the outputs have an index and a pass of their own, and a tree has up to two indices.
  const int64_t for_window_rows = batch.window_rows.empty() ? 0 : 1;
  const int64_t of_tokens = (has_sequence_state_ ? 7 : 6) + for_window_rows + (cached ? 0 : 8);
  const int64_t of_ranges = 2 + std::ssize(windows) + for_window_rows;
  const auto list = [](int64_t count) { return round_up(count + 1, PackedLists::kAlignment); };
  PackedLists lists(backend_,
                    (of_tokens + of_ranges * (cached ? PackedLists::kAlignment : 2)) * list(capacity) +
                        4 * list(bounds.path_tokens) + list(bounds.most_rows));
  DeviceBatch uploaded{.ids = lists.add(batch.ids), .labels = lists.add(batch.labels)};
  TokenPass& pass = uploaded.pass;
  pass.rope_tables = &rope_tables_;
  const std::vector<int32_t> rope_rows = rows_of_rope_table(batch, long_rope_from_);
  pass.positions = lists.add(rope_rows);
  pass.paths = add_paths(lists, batch, bounds.path_tokens, has_sequence_state_);
  pass.dropout_keys = lists.add(batch.dropout_keys);
  pass.token_rows = lists.add(batch.token_rows);
  pass.window_rows = batch.window_rows.empty() ? pass.token_rows : lists.add(batch.window_rows);
  if (has_sequence_state_) pass.sequence_rows = lists.add(batch.sequence_rows);
  pass.in_parts =
      cached && batch.size() > std::max<int64_t>(std::ssize(batch.starts), backend_.max_projected_rows());
  for (size_t i = 0; i < (pass.in_parts ? batch.starts.size() : 1); ++i) {
    pass.ranges.push_back(add_ranges(lists, batch, batch.starts[i],
                                     pass.in_parts ? end_of_sequence(batch, i) : batch.size(), windows));
  }
  if (bounds.most_rows > 0 && !batch.is_tree())
    pass.segments = lists.add(segments_of(batch, bounds.most_rows));
  pass.longest_row = bounds.longest_row;
  if (cached) {
    uploaded.outputs = lists.add(batch.outputs);
  } else if (!batch.outputs.empty()) {
    pass.tail = {&tail_, add_index(lists, batch.outputs, batch.size())};
    if (!tail_.empty())
      pass.tail.pass = std::make_shared<TokenPass>(pass_of_outputs(lists, batch, pass, rope_rows, windows));
  }
  lists.send();
  return uploaded;
}

}  // namespace temper
