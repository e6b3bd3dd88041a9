// A batch's way from the host to the workspace.

#include <algorithm>

#include "base/error.h"

#include "checkpoints/matrix_rows.h"
#include "models/language/decoder.h"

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

// Kernels use ids as addresses, so none may lie outside the embedding table.
void check_ids(const std::vector<int32_t>& ids, int64_t vocabulary) {
  for (const int32_t id : ids) {
    if (id < 0 || id >= vocabulary)
      fail("the tokenizer gives token {}, but the model's vocab_size is {}", id, vocabulary);
  }
}

std::vector<int32_t> segments_of(const TokenBatch& batch, int64_t most_rows) {
  TEMPER_ASSERT(std::ssize(batch.starts) <= most_rows);
  std::vector<int32_t> offsets = batch.starts;
  offsets.resize(most_rows + 1, static_cast<int32_t>(batch.size()));
  return offsets;
}

int64_t end_of_sequence(const TokenBatch& batch, size_t i) {
  return i + 1 < batch.starts.size() ? batch.starts[i + 1] : batch.size();
}

std::vector<int32_t> rows_of_rope_table(const TokenBatch& batch, const RopeConfig& rope) {
  std::vector<int32_t> rows = batch.positions;
  for (size_t i = 0; rope.long_rope && i < batch.starts.size(); ++i) {
    if (batch.lengths[i] <= rope.long_rope->original_context) continue;
    for (int64_t token = batch.starts[i]; token < end_of_sequence(batch, i); ++token)
      rows[token] += static_cast<int32_t>(rope.long_rope->original_context);
  }
  return rows;
}

KeyRanges add_ranges(PackedLists& lists, const TokenBatch& batch, int64_t first, int64_t end,
                     int64_t window) {
  const auto begins = std::span(batch.key_begin).subspan(first, end - first);
  const auto ends = std::span(batch.key_end).subspan(first, end - first);
  std::vector<int32_t> in_window;
  for (size_t i = 0; window > 0 && i < begins.size(); ++i)
    in_window.push_back(std::max(begins[i], ends[i] - static_cast<int32_t>(window)));
  int32_t most_keys = 0;
  for (size_t i = 0; i < begins.size(); ++i) most_keys = std::max(most_keys, ends[i] - begins[i]);
  return {first, lists.add(begins), lists.add(ends), lists.add(in_window), most_keys};
}

}  // namespace

Tensor Decoder::embed_on_host(nn::Tape& tape, const std::vector<int32_t>& ids) const {
  Tensor out = tape.activation(std::ssize(ids), config_.width);
  if (backend_.in_dry_run()) return out;
  // Rows go with their margins, so that each piece is one copy.
  constexpr int64_t kPieceRows = 1024;
  Tensor whole = out;
  whole.cols = out.stride;
  const HostTensor& table = host_embedding_;
  const float scale = embedding_scale();
  const int64_t to_bytes = out.stride * size_of(out.type);
  std::vector<float> row(config_.width);
  std::vector<char> piece(std::min(kPieceRows, out.rows) * to_bytes);
  for (int64_t first = 0; first < out.rows; first += kPieceRows) {
    const int64_t count = std::min(kPieceRows, out.rows - first);
    for (int64_t i = 0; i < count; ++i) {
      decode_rows(table, ids[first + i], 1, row.data());
      for (float& value : row) value *= scale;
      convert(DType::kF32, row.data(), out.type, &piece[i * to_bytes], config_.width);
    }
    backend_.write(whole.slice_rows(first, count), out.type, piece.data());
  }
  return out;
}

DeviceBatch Decoder::upload(const TokenBatch& batch, int64_t capacity, const PassOptions& options) const {
  check_ids(batch.ids, config_.vocabulary);
  check_ids(batch.labels, config_.vocabulary);
  const int64_t longest = *std::max_element(batch.positions.begin(), batch.positions.end()) + 1;
  TEMPER_ASSERT(longest <= positions_ && (options.most_rows == 0 || longest <= options.longest_row));
  const bool cached = !batch.slots.empty();

  // Five lists with a value for each token at most, and three of ranges, in which each token may be a part.
  const int64_t list = round_up(capacity, PackedLists::kAlignment);
  PackedLists lists(backend_,
                    (5 + 3 * (cached ? PackedLists::kAlignment : 1)) * list + options.most_rows + 1);
  DeviceBatch uploaded{.ids = embedding().working ? lists.add(batch.ids) : Tensor(),
                       .positions = lists.add(rows_of_rope_table(batch, config_.rope)),
                       .outputs = lists.add(batch.outputs),
                       .slots = lists.add(batch.slots),
                       .dropout_keys = lists.add(batch.dropout_keys),
                       .in_parts = cached && batch.size() > std::max<int64_t>(std::ssize(batch.starts),
                                                                              backend_.max_projected_rows())};
  const int64_t window =
      config_.window < (options.longest_row > 0 ? options.longest_row : positions_) ? config_.window : 0;
  for (size_t i = 0; i < (uploaded.in_parts ? batch.starts.size() : 1); ++i) {
    uploaded.ranges.push_back(add_ranges(
        lists, batch, batch.starts[i], uploaded.in_parts ? end_of_sequence(batch, i) : batch.size(), window));
  }
  nn::Tape tape = make_tape(capacity, false);
  if (!batch.gradient_scales.empty()) {
    const auto for_targets = [&] { return tape.per_token(DType::kF32, 1, std::ssize(batch.labels)); };
    uploaded.targets = {lists.add(batch.labels), for_targets(), for_targets(), options.loss_rows};
    backend_.write(uploaded.targets.gradient_scales, batch.gradient_scales);
  }
  if (options.most_rows > 0) uploaded.segments = lists.add(segments_of(batch, options.most_rows));
  lists.send();
  if (!uploaded.ids) uploaded.embedded = embed_on_host(tape, batch.ids);
  return uploaded;
}

}  // namespace temper
