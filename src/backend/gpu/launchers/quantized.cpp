#include "base/quantized.h"

#include "backend/gpu/launchers/matmul.h"
#include "base/error.h"

namespace temper::gpu {

int weight_bits(DType type) {
  if (!is_quantized(type)) return 16;
  return type == DType::kInt8 ? 8 : 4;
}

CodesParams codes_params(const Tensor& matrix) {
  if (!is_quantized(matrix.type)) return {};
  // Kernels count runs of eight codes in 32 bits.
  if (matrix.rows * ceil_div(matrix.cols, 16) > INT32_MAX / 2)
    fail("{} is too large for a GPU to decode", matrix.describe());
  const QuantizedLayout layout = quantized_layout(matrix.type, matrix.rows, matrix.cols);
  const bool nested = matrix.type == DType::kNF4;
  return {.row_length = matrix.type == DType::kInt8 ? int8_row_bytes(matrix.cols) : matrix.cols,
          .scale_codes = layout.scales,
          .scales = nested ? layout.group_scales : layout.scales,
          .tables = layout.tables,
          .nested = nested,
          .one = 1};
}

void launch_dequantize(Queue& queue, const ops::Copy& op) {
  constexpr int kThreads = 256;
  constexpr int64_t kRunsPerThread = 4;
  const int64_t runs = op.to.rows * ceil_div(op.to.cols, 8);
  const KernelSpec kernel{KernelFile::kDequantize,
                          "dequantize",
                          kThreads,
                          {{"WEIGHT_BITS", weight_bits(op.from.type)}, {"RUNS_PER_THREAD", kRunsPerThread}}};
  const DequantizeParams params{codes_params(op.from), op.to.stride, static_cast<int>(op.to.rows),
                                static_cast<int>(op.to.cols)};
  queue.launch({kernel, {ceil_div(runs, kThreads * kRunsPerThread)}, 64 * runs}, params,
               {in(op.from), out(op.to)});
}

}  // namespace temper::gpu
