#include "models/language/host_table.h"

#include <algorithm>
#include <cstring>

#include "base/integers.h"
#include "checkpoints/weights.h"
#include "system/parallel_for.h"

namespace temper {

Tensor look_up_on_host(nn::Tape& tape, const HostTensor& table, const std::vector<int32_t>& ids,
                       float scale) {
  const int64_t width = table.shape[1];
  Tensor out = tape.activation(std::ssize(ids), width);
  if (tape.backend().in_dry_run()) return out;
  // Rows go with their spare columns, so that each piece is one copy.
  Tensor whole = out;
  whole.cols = out.stride;
  const int64_t row_bytes = out.stride * size_of(out.type);
  const int64_t piece_rows = std::min(out.rows, ceil_div(16 * kMiB, row_bytes));
  std::vector<char> piece(piece_rows * row_bytes);
  for (int64_t first = 0; first < out.rows; first += piece_rows) {
    const int64_t count = std::min(piece_rows, out.rows - first);
    parallel_for(count, threads_for(count * width / 4), [&](int64_t i) {
      const int64_t id = ids[first + i], bytes = width * size_of(out.type);
      if (table.type == out.type && scale == 1) {
        std::memcpy(&piece[i * row_bytes], static_cast<const char*>(table.data) + id * bytes, bytes);
        return;
      }
      std::vector<float> row(width);
      decode_rows(table, id, 1, row.data());
      for (float& value : row) value *= scale;
      convert(DType::kF32, row.data(), out.type, &piece[i * row_bytes], width);
    });
    tape.backend().write(whole.slice_rows(first, count), out.type, piece.data());
  }
  return out;
}

}  // namespace temper
