#include <algorithm>
#include <cmath>

#include "backend/cpu/cpu_ops.h"
#include "backend/cpu/row_kernels.h"
#include "backend/cpu/rows.h"
#include "base/integers.h"

// The ops that serve image models.
namespace temper::cpu {
namespace {

// Sums down columns add runs of this many rows in f32, and those sums in f64.
constexpr int64_t kRunRows = 64;

int64_t runs_of(const Tensor& x) { return ceil_div(x.rows, kRunRows); }

// `Context::columns` holds a row of gains, a row of offsets, and then the runs' sums.
float* column_gains(Context& context) { return context.columns.data(); }
float* column_offsets(Context& context, const Tensor& x) { return context.columns.data() + x.cols; }
float* run_sums(Context& context, const Tensor& x) { return context.columns.data() + 2 * x.cols; }

// Calls visit(row, sums), where the rows of a run share `width` sums that start at zero.
template <class Visit>
void sum_runs(Context& context, const Tensor& x, int64_t width, const Visit& visit) {
  context.pool.for_each(runs_of(x), [&](int64_t run, int) {
    float* const sums = run_sums(context, x) + run * width;
    std::fill_n(sums, width, 0.0F);
    for (int64_t row = run * kRunRows; row < std::min(x.rows, (run + 1) * kRunRows); ++row) visit(row, sums);
  });
}

double total_of_runs(Context& context, const Tensor& x, int64_t width, Range columns) {
  double total = 0;
  for (int64_t run = 0; run < runs_of(x); ++run) {
    const float* const sums = run_sums(context, x) + run * width;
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

void reserve_for(const ops::Modulate& op, Context& context) { context.columns.reserve(2 * op.x.cols); }

void reserve_for(const ops::ModulateBackward& op, Context& context) {
  context.columns.reserve((2 + 2 * runs_of(op.forward.x)) * op.forward.x.cols);
}

void reserve_for(const ops::GroupNorm& op, Context& context) {
  context.columns.reserve((2 + runs_of(op.x)) * op.x.cols);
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
  sum_runs(context, forward.x, 2 * width, [&](int64_t row, float* sums) {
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
    return total_of_runs(context, forward.x, 2 * width, {col, col + 1});
  };
  for (int64_t col = 0; col < width; ++col) {
    const double scale = *floats(forward.scale, 0, col);
    const double slope = forward.factor == ops::Factor::kTanh ? std::pow(std::cosh(scale), -2) : 1;
    *floats(op.grad_scale, 0, col) =
        static_cast<float>(total(col) * slope * value_or(forward.weight, col, 1));
    if (op.grad_shift) *floats(op.grad_shift, 0, col) = static_cast<float>(total(width + col));
  }
}

void run(const ops::Activate& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  for_each_row(context, op.x, [&](int64_t row) {
    kernels.activate(op.activation, op.sharpness, floats(op.x, row), floats(op.out, row), op.x.cols);
  });
}

void run(const ops::ActivateBackward& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  for_each_row(context, op.x, [&](int64_t row) {
    kernels.activate_backward(op.activation, floats(op.x, row), floats(op.grad_out, row),
                              floats(op.grad_x, row), op.x.cols);
  });
}

void run(const ops::Softmax& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  const int64_t keys = op.x.cols;
  for_each_row(context, op.x, [&](int64_t row) {
    float* const out = floats(op.out, row);
    if (op.bias) kernels.add(floats(op.x, row), floats(op.bias, row), out, keys);
    const float* const scores = op.bias ? out : floats(op.x, row);
    kernels.scale(out, 1 / kernels.exp(scores, kernels.max(scores, keys), out, keys), keys);
  });
}

// The variance is that of the centred values, which wait in `out`.
void run(const ops::GroupNorm& op, Context& context) {
  reserve_for(op, context);
  const RowKernels& kernels = row_kernels();
  const int64_t channels = op.x.cols, group = channels / op.groups;
  const auto group_mean = [&](int64_t first) {
    return total_of_runs(context, op.x, channels, {first, first + group}) /
           static_cast<double>(op.x.rows * group);
  };
  float *const gains = column_gains(context), *const offsets = column_offsets(context, op.x);

  sum_runs(context, op.x, channels,
           [&](int64_t row, float* sums) { kernels.add(floats(op.x, row), sums, sums, channels); });
  for (int64_t first = 0; first < channels; first += group)
    std::fill_n(offsets + first, group, static_cast<float>(-group_mean(first)));

  sum_runs(context, op.x, channels, [&](int64_t row, float* sums) {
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

}  // namespace temper::cpu
