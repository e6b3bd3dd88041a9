#include "quant/rows.h"

#include <cstring>

#include "base/error.h"
#include "quant/codec.h"
#include "system/parallel_for.h"

namespace temper {
namespace {

// `count` adjacent rows of a matrix, from `first` on, which go to the result's rows from `place` on.
struct RowRun {
  const HostTensor* matrix;
  int64_t first, count, place;
};

const uint8_t* bytes_of(const HostTensor& matrix) { return static_cast<const uint8_t*>(matrix.data); }

QuantizedLayout layout_of(const HostTensor& matrix) {
  return quantized_layout(matrix.type, matrix.shape[0], matrix.shape[1]);
}

void copy_plane(const RowRun& run, int64_t row_bytes, const uint8_t* from, uint8_t* to) {
  std::memcpy(to + run.place * row_bytes, from + run.first * row_bytes, run.count * row_bytes);
}

// For a planar type whose rows have codes and f32 scales of their own.
void copy_scaled_rows(const RowRun& run, const QuantizedBuffer& to) {
  const HostTensor& from = *run.matrix;
  // Scales are padded to 16 bytes, so those of four rows have no padding.
  const QuantizedLayout four = quantized_layout(from.type, 4, from.shape[1]);
  copy_plane(run, four.scales / 4, bytes_of(from), to.bytes);
  copy_plane(run, (four.bytes - four.scales) / 4, bytes_of(from) + layout_of(from).scales,
             to.bytes + to.layout.scales);
}

void copy_nf4_rows(const RowRun& run, const QuantizedBuffer& to) {
  const HostTensor& from = *run.matrix;
  const int64_t cols = from.shape[1];
  if (run.first * cols % kQuantizedBlock != 0 || run.place * cols % kQuantizedBlock != 0)
    fail("rows of {} values cannot be regrouped in NF4, whose blocks of 64 span them", cols);
  const int64_t first = run.first * cols / kQuantizedBlock, place = run.place * cols / kQuantizedBlock;
  const RowRun blocks{&from, first, ceil_div(run.count * cols, kQuantizedBlock), place};
  copy_plane(blocks, kQuantizedBlock / 2, bytes_of(from), to.bytes);
  const QuantizedLayout layout = layout_of(from);
  for (int64_t i = 0; i < blocks.count; ++i)
    to.floats_at(to.layout.scales)[place + i] = nf4_scale(from.type, from.data, layout, first + i);
}

std::string_view nf4_values_of(const HostTensor& matrix) {
  return matrix.view().substr(layout_of(matrix).tables + kValuesAt * sizeof(float), 16 * sizeof(float));
}

HostTensor join_runs(const std::vector<RowRun>& runs) {
  TEMPER_ASSERT(!runs.empty());
  const HostTensor& like = *runs.front().matrix;
  const DType type = stacked_type(like.type);
  const int64_t rows = runs.back().place + runs.back().count, cols = like.shape[1];
  const auto each_run = [&](const auto& copy) {
    parallel_for(std::ssize(runs), threads_for(rows * cols), [&](int64_t i) { copy(runs[i]); });
  };
  if (traits_of(type).type_class != TypeClass::kPlanar) {
    HostTensor result{type, {rows, cols}};
    auto* const to = reinterpret_cast<uint8_t*>(result.allocate());
    const int64_t row_bytes = result.bytes() / rows;
    each_run([&](const RowRun& run) { copy_plane(run, row_bytes, bytes_of(*run.matrix), to); });
    return result;
  }
  const QuantizedBuffer result(type, rows, cols);
  const bool is_nf4 = type == DType::kNF4Single;
  if (is_nf4)
    std::ranges::copy(nf4_values_of(like), result.bytes + result.layout.tables + kValuesAt * sizeof(float));
  each_run([&](const RowRun& run) { is_nf4 ? copy_nf4_rows(run, result) : copy_scaled_rows(run, result); });
  return result.tensor;
}

}  // namespace

HostTensor stack_rows(std::span<const HostTensor> matrices) {
  std::vector<RowRun> runs;
  int64_t rows = 0;
  for (const HostTensor& matrix : matrices) {
    TEMPER_ASSERT(matrix.shape.size() == 2 && matrix.count() > 0);
    const HostTensor& first = matrices.front();
    if (stacked_type(matrix.type) != stacked_type(first.type) || matrix.shape[1] != first.shape[1]) {
      fail("expected matrices of one type and width, found {} of {} columns and {} of {}",
           name_of(first.type), first.shape[1], name_of(matrix.type), matrix.shape[1]);
    }
    if (stacked_type(matrix.type) == DType::kNF4Single && nf4_values_of(matrix) != nf4_values_of(first))
      fail("expected 4-bit matrices whose codes have the same values, found two tables of them");
    runs.push_back({&matrix, 0, matrix.shape[0], rows});
    rows += matrix.shape[0];
  }
  return join_runs(runs);
}

HostTensor select_rows(const HostTensor& matrix, std::span<const int64_t> rows) {
  TEMPER_ASSERT(matrix.shape.size() == 2);
  std::vector<RowRun> runs;
  for (int64_t place = 0; place < std::ssize(rows); ++place) {
    TEMPER_ASSERT(rows[place] >= 0 && rows[place] < matrix.shape[0]);
    if (place > 0 && rows[place] == rows[place - 1] + 1) {
      ++runs.back().count;
    } else {
      runs.push_back({&matrix, rows[place], 1, place});
    }
  }
  return join_runs(runs);
}

}  // namespace temper
