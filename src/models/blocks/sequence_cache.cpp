#include "models/blocks/sequence_cache.h"

#include <algorithm>
#include <cstdlib>

namespace temper {

SequenceCache::SequenceCache(Backend& backend, const std::vector<Layer>& layers, int64_t tokens,
                             int64_t sequences)
    : backend_(backend) {
  for (const auto& block : blocks_of(layers)) {
    const StateSpec spec = block->state();
    BlockState& state = states_[block.get()];
    for (const int64_t width : spec.per_token)
      state.per_token.push_back(
          per_token_.emplace_back(backend.allocate(backend.activation_type(), tokens, width)));
    for (const int64_t width : spec.per_sequence)
      state.per_sequence.push_back(
          per_sequence_.emplace_back(backend.allocate(DType::kF32, sequences, width)));
  }
}

int64_t SequenceCache::bytes_per_token(const Backend& backend, const std::vector<Layer>& layers) {
  int64_t values = 0;
  for (const auto& block : blocks_of(layers)) {
    for (const int64_t width : block->state().per_token) values += width;
  }
  return values * size_of(backend.activation_type());
}

void SequenceCache::start_sequence(int64_t row) const {
  for (const Tensor& matrix : per_sequence_) backend_.run(ops::Clear{matrix.slice_rows(row, 1)});
}

void SequenceCache::copy_tokens(int64_t from, int64_t to, int64_t count, int64_t chunk) const {
  const bool overlap = std::abs(from - to) < count;
  const int64_t step = overlap ? chunk : count;
  for (const Tensor& matrix : per_token_) {
    const Tensor staging = overlap ? backend_.scratch(matrix.type, step, matrix.cols) : Tensor();
    // The end that moves into free rows goes first.
    for (int64_t done = 0; done < count; done += step) {
      const int64_t rows = std::min(step, count - done);
      const int64_t offset = to < from ? done : count - done - rows;
      const Tensor target = matrix.slice_rows(to + offset, rows);
      const Tensor first_stop = overlap ? staging.slice_rows(0, rows) : target;
      backend_.run(ops::Copy{matrix.slice_rows(from + offset, rows), first_stop});
      if (overlap) backend_.run(ops::Copy{first_stop, target});
    }
  }
}

void SequenceCache::clear_tokens(int64_t first, int64_t count) const {
  for (const Tensor& matrix : per_token_) backend_.run(ops::Clear{matrix.slice_rows(first, count)});
}

}  // namespace temper
