#include <algorithm>
#include <cmath>

#include "backend/cpu/rows.h"

namespace temper::cpu {
namespace {

// Sums down columns add blocks of this many rows in f32, and those sums in f64.
constexpr int64_t kSummedRows = 64;

int64_t row_blocks(const Tensor& x) { return ceil_div(x.rows, kSummedRows); }

// `Context::columns` holds a row of gains, a row of offsets, and then the blocks' sums.
float* column_gains(Context& context) { return context.columns.data(); }
float* column_offsets(Context& context, const Tensor& x) { return context.columns.data() + x.cols; }
float* block_sums(Context& context, const Tensor& x) { return context.columns.data() + 2 * x.cols; }

// Calls visit(row, sums), where the rows of a block share `width` sums that start at zero.
template <class Visit>
void sum_blocks(Context& context, const Tensor& x, int64_t width, const Visit& visit) {
  context.pool.for_each(row_blocks(x), [&](int64_t block, int) {
    float* const sums = block_sums(context, x) + block * width;
    std::fill_n(sums, width, 0.0F);
    for (int64_t row = block * kSummedRows; row < std::min(x.rows, (block + 1) * kSummedRows); ++row)
      visit(row, sums);
  });
}

double total_of_blocks(Context& context, const Tensor& x, int64_t width, Range columns) {
  double total = 0;
  for (int64_t block = 0; block < row_blocks(x); ++block) {
    const float* const sums = block_sums(context, x) + block * width;
    for (int64_t col = columns.begin; col < columns.end; ++col) total += sums[col];
  }
  return total;
}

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

void run(const ops::RmsNorm& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  for_each_row(context, op.x, [&](int64_t row) {
    const auto& [branch_weight, branch_epsilon] = op.branch_norm;
    if (branch_weight)
      kernels.rms_norm(floats(op.x, row), floats(branch_weight), branch_epsilon, floats(op.sum, row),
                       op.x.cols);
    if (op.residual)
      kernels.add(floats(branch_weight ? op.sum : op.x, row), floats(op.residual, row), floats(op.sum, row),
                  op.x.cols);
    if (op.sum_scale != 1) kernels.scale(floats(op.sum, row), op.sum_scale, op.x.cols);
    kernels.rms_norm(floats(op.residual ? op.sum : op.x, row), floats(op.weight), op.epsilon,
                     floats(op.out, row), op.x.cols);
    if (op.addend) kernels.add(floats(op.addend, row), floats(op.out, row), floats(op.out, row), op.x.cols);
  });
  if (op.fp8) run(op.rounding(), context);
}

void run(const ops::RmsNormBackward& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  for_each_row(context, op.sum, [&](int64_t row) {
    float* const grad_x = floats(op.grad_x, row);
    kernels.rms_norm_backward(floats(op.sum, row), floats(op.weight), floats(op.grad_out, row), op.epsilon,
                              grad_x, op.sum.cols);
    if (op.grad_sum) kernels.add(floats(op.grad_sum, row), grad_x, grad_x, op.sum.cols);
    if (op.sum_scale != 1) kernels.scale(grad_x, op.sum_scale, op.sum.cols);
    if (op.branch)
      kernels.rms_norm_backward(floats(op.branch, row), floats(op.branch_norm.weight), grad_x,
                                op.branch_norm.epsilon, floats(op.grad_branch, row), op.sum.cols);
  });
  if (op.fp8) run(op.rounding(), context);
}

void reserve_for(const ops::GroupNorm& op, Context& context) {
  context.columns.reserve((2 + row_blocks(op.x)) * op.x.cols);
}

// The variance is that of the centred values, which wait in `out`.
void run(const ops::GroupNorm& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  const int64_t channels = op.x.cols, group = channels / op.groups;
  const auto group_mean = [&](int64_t first) {
    return total_of_blocks(context, op.x, channels, {first, first + group}) /
           static_cast<double>(op.x.rows * group);
  };
  float *const gains = column_gains(context), *const offsets = column_offsets(context, op.x);

  sum_blocks(context, op.x, channels,
             [&](int64_t row, float* sums) { kernels.add(floats(op.x, row), sums, sums, channels); });
  for (int64_t first = 0; first < channels; first += group)
    std::fill_n(offsets + first, group, static_cast<float>(-group_mean(first)));

  sum_blocks(context, op.x, channels, [&](int64_t row, float* sums) {
    float* const centred = floats(op.out, row);
    kernels.add(floats(op.x, row), offsets, centred, channels);
    kernels.modulate(centred, {}, centred, sums, sums, channels);
  });
  for (int64_t first = 0; first < channels; first += group)
    std::fill_n(gains + first, group, static_cast<float>(1 / std::sqrt(group_mean(first) + op.epsilon)));
  kernels.multiply(gains, floats(op.weight), gains, channels);

  for_each_row(context, op.x, [&](int64_t row) {
    float* const out = floats(op.out, row);
    kernels.modulate(out, {}, gains, floats(op.bias), out, channels);
    if (op.silu) kernels.activate(ops::Activation::kSilu, 1, out, out, channels);
  });
}

void reserve_for(const ops::Modulate& op, Context& context) { context.columns.reserve(2 * op.x.cols); }

void reserve_for(const ops::ModulateBackward& op, Context& context) {
  context.columns.reserve((2 + 2 * row_blocks(op.forward.x)) * op.forward.x.cols);
}

void run(const ops::Modulate& op, Context& context) {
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

}  // namespace temper::cpu
