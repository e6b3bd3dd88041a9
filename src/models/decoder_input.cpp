// A batch's way from the host to the workspace.

#include <algorithm>

#include "base/error.h"
#include "models/decoder.h"

namespace temper {
namespace {

template <class Value>
Tensor per_token(nn::Tape& tape, const std::vector<Value>& values) {
  Tensor tensor =
      tape.per_token(std::is_integral_v<Value> ? DType::kI32 : DType::kF32, 1, std::ssize(values));
  tape.backend().write(tensor, values);
  return tensor;
}

// Kernels use ids as addresses, so none may lie outside the embedding table.
void check_ids(const std::vector<int32_t>& ids, int64_t vocabulary) {
  for (const int32_t id : ids) {
    if (id < 0 || id >= vocabulary)
      fail("the tokenizer gives token {}, but the model's vocab_size is {}", id, vocabulary);
  }
}

Tensor segments_of(Backend& backend, const TokenBatch& batch, int64_t most_rows) {
  TEMPER_ASSERT(std::ssize(batch.starts) <= most_rows);
  std::vector<int32_t> offsets = batch.starts;
  offsets.resize(most_rows + 1, static_cast<int32_t>(batch.size()));
  Tensor segments = backend.scratch(DType::kI32, 1, most_rows + 1);
  backend.write(segments, offsets);
  return segments;
}

}  // namespace

Tensor Decoder::embed_on_host(nn::Tape& tape, const std::vector<int32_t>& ids) const {
  Tensor out = tape.activation(std::ssize(ids), config_.width);
  if (backend_.rehearsing()) return out;
  // Rows go with their margins, so that each piece is one copy.
  constexpr int64_t kPieceRows = 1024;
  Tensor whole = out;
  whole.cols = out.stride;
  const int64_t from_bytes = config_.width * size_of(host_embedding_.type);
  const int64_t to_bytes = out.stride * size_of(out.type);
  std::vector<char> piece(std::min(kPieceRows, out.rows) * to_bytes);
  for (int64_t first = 0; first < out.rows; first += kPieceRows) {
    const int64_t count = std::min(kPieceRows, out.rows - first);
    for (int64_t i = 0; i < count; ++i) {
      convert(host_embedding_.type,
              static_cast<const char*>(host_embedding_.data) + ids[first + i] * from_bytes, out.type,
              &piece[i * to_bytes], config_.width);
    }
    backend_.write(whole.slice_rows(first, count), out.type, piece.data());
  }
  return out;
}

DeviceBatch Decoder::upload(const TokenBatch& batch, int64_t capacity, const PassOptions& options) const {
  nn::Tape tape = make_tape(capacity, false);
  check_ids(batch.ids, config_.vocabulary);
  check_ids(batch.labels, config_.vocabulary);
  const int64_t last_position = *std::max_element(batch.positions.begin(), batch.positions.end());
  TEMPER_ASSERT(last_position < rope_table_.rows);
  DeviceBatch uploaded{.positions = per_token(tape, batch.positions),
                       .key_begin = per_token(tape, batch.key_begin),
                       .key_end = per_token(tape, batch.key_end),
                       .outputs = per_token(tape, batch.outputs),
                       .cached = batch.positions.front()};
  if (options.most_rows > 0) {
    TEMPER_ASSERT(last_position < options.longest_row);
    uploaded.segments = segments_of(backend_, batch, options.most_rows);
  }
  if (!batch.gradient_scales.empty()) {
    uploaded.targets = {per_token(tape, batch.labels), per_token(tape, batch.gradient_scales),
                        tape.per_token(DType::kF32, 1, std::ssize(batch.labels)), options.loss_rows};
  }
  if (embedding_) {
    uploaded.ids = per_token(tape, batch.ids);
  } else {
    uploaded.embedded = embed_on_host(tape, batch.ids);
  }
  return uploaded;
}

}  // namespace temper
