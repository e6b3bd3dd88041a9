#include <cmath>

#include "backend/cpu/column_sums.h"
#include "backend/cpu/rows.h"

namespace temper::cpu {
namespace {

float value_or(const Tensor& vector, int64_t col, float missing) {
  return vector ? *floats(vector, 0, col) : missing;
}

const float* find_gains(const ops::Modulate& op, Context& context) {
  float* const gains = column_gains(context);
  for (int64_t col = 0; col < op.x.cols; ++col) {
    gains[col] = value_or(op.weight, col, 1);
    if (!op.scale) continue;
    const float scale = *floats(op.scale, 0, col);
    gains[col] *= op.factor == ops::Factor::kTanh
                      ? std::tanh(scale)
                      : scale + (op.factor == ops::Factor::kOnePlus ? 1.0F : 0.0F);
  }
  return gains;
}

}  // namespace

void reserve_for(const ops::Modulate& op, Context& context) { context.columns.reserve(2 * op.x.cols); }

void reserve_for(const ops::ModulateBackward& op, Context& context) {
  context.columns.reserve((2 + 2 * row_blocks(op.forward.x)) * op.forward.x.cols);
}

void run(const ops::Modulate& op, Context& context) {
  reserve_for(op, context);
  const RowKernels& kernels = row_kernels();
  const int64_t width = op.x.cols;
  const float* const gains = find_gains(op, context);
  float* const offsets = column_offsets(context, op.x);
  for (int64_t col = 0; col < width; ++col)
    offsets[col] = value_or(op.bias, col, 0) + value_or(op.shift, col, 0);
  for_each_row(context, op.x, [&](int64_t row) {
    const float* const x = floats(op.x, row);
    float* const out = floats(op.out, row);
    kernels.modulate(x, kernels.find_norm(op.norm, x, op.epsilon, width), gains, offsets, out, width);
    if (op.addend) kernels.add(out, floats(op.addend, row), out, width);
  });
}

void run(const ops::ModulateBackward& op, Context& context) {
  reserve_for(op, context);
  const RowKernels& kernels = row_kernels();
  const ops::Modulate& forward = op.forward;
  const int64_t width = forward.x.cols;
  const float* const gains = find_gains(forward, context);
  sum_blocks(context, forward.x, 2 * width, [&](int64_t row, float* sums) {
    const float *const x = floats(forward.x, row), *const grad_out = floats(op.grad_out, row);
    const RowNorm norm = kernels.find_norm(forward.norm, x, forward.epsilon, width);
    if (op.grad_scale) kernels.modulate(x, norm, grad_out, sums, sums, width);
    if (op.grad_shift) kernels.add(grad_out, sums + width, sums + width, width);
    if (!op.grad_x) return;
    float* const grad_x = floats(op.grad_x, row);
    kernels.modulate_backward(forward.norm, x, norm, gains, grad_out, grad_x, width);
    if (op.grad_other) kernels.add(grad_x, floats(op.grad_other, row), grad_x, width);
  });
  if (!op.grad_scale) return;
  const auto total = [&](int64_t col) {
    return total_of_blocks(context, forward.x, 2 * width, {col, col + 1});
  };
  for (int64_t col = 0; col < width; ++col) {
    const double scale = *floats(forward.scale, 0, col);
    const double slope = forward.factor == ops::Factor::kTanh ? std::pow(std::cosh(scale), -2) : 1;
    *floats(op.grad_scale, 0, col) =
        static_cast<float>(total(col) * slope * value_or(forward.weight, col, 1));
    if (op.grad_shift) *floats(op.grad_shift, 0, col) = static_cast<float>(total(width + col));
  }
}

TEMPER_MODULATE_OPS(TEMPER_DEFINE_RESERVE)

}  // namespace temper::cpu
