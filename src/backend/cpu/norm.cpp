#include <algorithm>
#include <cmath>

#include "backend/cpu/column_sums.h"
#include "backend/cpu/rows.h"

namespace temper::cpu {

void run(const ops::RmsNorm& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  for_each_row(context, op.x, [&](int64_t row) {
    if (op.residual) kernels.add(floats(op.x, row), floats(op.residual, row), floats(op.sum, row), op.x.cols);
    kernels.rms_norm(floats(op.residual ? op.sum : op.x, row), floats(op.weight), op.epsilon,
                     floats(op.out, row), op.x.cols);
  });
}

void run(const ops::RmsNormBackward& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  for_each_row(context, op.sum, [&](int64_t row) {
    float* const grad_x = floats(op.grad_x, row);
    kernels.rms_norm_backward(floats(op.sum, row), floats(op.weight), floats(op.grad_out, row), op.epsilon,
                              grad_x, op.sum.cols);
    if (op.grad_sum) kernels.add(floats(op.grad_sum, row), grad_x, grad_x, op.sum.cols);
  });
}

void reserve_for(const ops::GroupNorm& op, Context& context) {
  context.columns.reserve((2 + row_blocks(op.x)) * op.x.cols);
}

// The variance is that of the centred values, which wait in `out`.
void run(const ops::GroupNorm& op, Context& context) {
  reserve_for(op, context);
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

TEMPER_NORM_OPS(TEMPER_DEFINE_RESERVE)

}  // namespace temper::cpu
