#include "quant/quantized.h"

#include "backend/gpu/gguf_planes.h"
#include "backend/gpu/kernels/dequantize.h"
#include "backend/gpu/launchers/matmul.h"
#include "base/error.h"

namespace temper::gpu {
namespace {

constexpr int64_t kVecsPerThread = 4;

std::vector<Constant> decoder_constants(const Tensor& from) {
  return {{"WEIGHT_TYPE", weight_type(from.type)}, {"VECS_PER_THREAD", kVecsPerThread}};
}

DequantizeParams decoder_params(const Tensor& from, const Tensor& to) {
  return {codes_params(from), to.stride, static_cast<int>(to.rows), static_cast<int>(to.cols)};
}

}  // namespace

int weight_type(DType type) {
  if (!is_quantized(type)) return kDense;
  if (is_gguf_type(type)) return static_cast<int>(traits_of(type).gguf_id.value());
  if (type == DType::kInt8) return kInt8;
  TEMPER_ASSERT(type == DType::kNF4 || type == DType::kNF4Single);
  return kNf4;
}

CodesParams codes_params(const Tensor& matrix) {
  if (!is_quantized(matrix.type)) return {.row_length = matrix.stride};
  // Kernels count vectors of eight codes in 32 bits.
  if (matrix.rows * ceil_div(matrix.cols, 16) > INT32_MAX / 2)
    fail("{} is too large for a GPU to decode", matrix.describe());
  if (is_gguf_type(matrix.type)) {
    const GgufPlanes planes = gguf_planes(matrix.type, matrix.rows * matrix.cols);
    return {.row_length = matrix.cols,
            .high = planes.high,
            .scale_codes = planes.scale_codes,
            .scales = planes.scales};
  }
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
  const int64_t vecs = op.to.rows * ceil_div(op.to.cols, 8);
  const KernelSpec kernel{"dequantize.h", "dequantize", kThreads, decoder_constants(op.from)};
  queue.launch({kernel, {ceil_div(vecs, kThreads * kVecsPerThread)}, 64 * vecs},
               decoder_params(op.from, op.to), {in(op.from), out(op.to)});
}

void launch_gather_quantized(Queue& queue, const ops::GatherRows& op) {
  Dispatch dispatch = over_vecs("dequantize.h", "gather_quantized", op.out);
  dispatch.kernel.constants = decoder_constants(op.table);
  queue.launch(dispatch, decoder_params(op.table, op.out), {in(op.table), in(op.index), out(op.out)});
}

}  // namespace temper::gpu
