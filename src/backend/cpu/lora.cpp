#include <algorithm>

#include "backend/cpu/cpu_ops.h"
#include "backend/cpu/row_kernels.h"
#include "base/integers.h"

// LoRA's riders. Arithmetic bounds them here, not memory, so most are plain products.
namespace temper::cpu {
namespace {

using enum ops::Layout;

// SwiGlu's result is found again in tiles of this many rows, in a thread's own memory.
constexpr int64_t kChunkRows = 64;
static_assert(kChunkRows * PackedBlock::kCols <= kTileQueries * kTileStride);

void run_rider(const ops::LoraOutputGradient& rider, const Tensor& dy, Context& context) {
  run(ops::Matmul{.layout = kNN, .a = dy, .b = rider.b, .out = rider.u, .scale = rider.scale}, context);
  run(ops::Matmul{.layout = kTN, .a = dy, .b = rider.t, .out = rider.grad_b, .accumulate = true}, context);
}

// Both gradients and of_out's, for some columns.
void run_strip(const ops::SwiGluBackward& op, Range cols, ThreadScratch& scratch) {
  const RowKernels& kernels = row_kernels();
  const Matrix u = Matrix::of(op.of_out.u);
  const Matrix grad_a = Matrix::of(op.of_out.grad_a).slice_cols(cols.begin, cols.size());
  for (int64_t first = 0; first < u.rows; first += kChunkRows) {
    const int64_t rows = std::min(kChunkRows, u.rows - first);
    const Matrix out = Matrix::of(scratch.scores.data(), rows, cols.size(), cols.size());
    for (int64_t row = 0; row < rows; ++row) {
      const auto at = [&](const Tensor& tensor) { return floats(tensor, first + row, cols.begin); };
      kernels.swiglu(at(op.gate), at(op.up), out.floats(row), cols.size());
      kernels.swiglu_backward(at(op.gate), at(op.up), at(op.grad_out), at(op.grad_gate), at(op.grad_up),
                              cols.size());
    }
    gemm({.a = u.slice_rows(first, rows).transposed(), .b = out, .out = grad_a, .accumulate = true},
         scratch.packed);
  }
}

}  // namespace

void run(const ops::LoraBackward& op, Context& context) { run_rider(op.lora, op.grad_out, context); }

void run_rider(const ops::LoraInput& rider, const Tensor& x, Context& context) {
  run(ops::Matmul{.layout = kNT, .a = x, .b = rider.a, .out = rider.t, .scale = rider.scale}, context);
}

void run_with_riders(const ops::SwiGluBackward& op, Context& context) {
  const int64_t width = op.gate.cols;
  const int64_t step =
      std::min(PackedBlock::kCols, round_up(ceil_div(width, context.pool.size()), kGemmCols));
  context.pool.for_each(ceil_div(width, step), [&](int64_t index, int thread) {
    run_strip(op, {index * step, std::min(width, (index + 1) * step)}, context.scratch[thread]);
  });
  run_rider(op.of_grad_gate, op.grad_gate, context);
  run_rider(op.of_grad_up, op.grad_up, context);
}

}  // namespace temper::cpu
