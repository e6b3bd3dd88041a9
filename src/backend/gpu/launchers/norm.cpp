#include <algorithm>

#include "backend/gpu/kernels/norm.h"
#include "backend/gpu/launchers/grids.h"

namespace temper::gpu {
namespace {

// GroupNorm's slices have at least this many pixels, so that their statistics are far smaller than they are.
constexpr int64_t kLeastSlicePixels = 32;
// As many groups as a unit has registers for.
constexpr int64_t kSlicingGroupsPerUnit = 2;

}  // namespace

void launch_op(Queue& queue, const ops::RmsNorm& op) {
  const NormParams params{.x_stride = op.x.stride,
                          .addend_stride = op.residual.stride,
                          .sum_stride = op.sum.stride,
                          .out_stride = op.out.stride,
                          .width = static_cast<int>(op.x.cols),
                          .has_addend = static_cast<bool>(op.residual),
                          .epsilon = op.epsilon};
  queue.launch(
      over_rows("norm.h", "rms_norm", op.x), params,
      {in(op.x), in(either(op.residual, op.x)), in(op.weight), out(either(op.sum, op.out)), out(op.out)});
}

void launch_op(Queue& queue, const ops::RmsNormBackward& op) {
  const NormParams params{.addend_stride = op.grad_sum.stride,
                          .sum_stride = op.sum.stride,
                          .grad_out_stride = op.grad_out.stride,
                          .out_stride = op.grad_x.stride,
                          .width = static_cast<int>(op.sum.cols),
                          .has_addend = static_cast<bool>(op.grad_sum),
                          .epsilon = op.epsilon};
  queue.launch(over_rows("norm.h", "rms_norm_backward", op.sum), params,
               {in(op.sum), in(op.weight), in(op.grad_out), in(either(op.grad_sum, op.sum)), out(op.grad_x)});
}

void launch_op(Queue& queue, const ops::GroupNorm& op) {
  const int64_t pixels = op.x.rows, vecs = ceil_div(op.x.cols, 8);
  const int64_t slices =
      std::min(ceil_div(pixels, kLeastSlicePixels),
               ceil_div(kSlicingGroupsPerUnit * kThreads * queue.chip().compute_units, vecs));
  const Tensor statistics = queue.scratch(DType::kF32, 2 + 2 * slices, op.x.cols);
  GroupNormParams params{.pixels = pixels,
                         .x_stride = op.x.stride,
                         .out_stride = op.out.stride,
                         .statistics_stride = statistics.stride,
                         .slices = static_cast<int>(slices),
                         .channels = static_cast<int>(op.x.cols),
                         .group_size = static_cast<int>(op.x.cols / op.groups),
                         .silu = op.silu,
                         .epsilon = op.epsilon};
  const auto over_slices = [&](std::string_view function) {
    Dispatch dispatch = over_threads("norm.h", function, params.slices * vecs);
    dispatch.operations = 8 * pixels * op.x.cols;
    return dispatch;
  };
  queue.launch(over_slices("slice_statistics"), params, {in(op.x), out(statistics)});
  queue.launch({{"norm.h", "group_statistics", kThreads}, {op.groups}, 16 * slices * op.x.cols}, params,
               {in(op.weight), out(statistics)});
  params.slices = static_cast<int>(ceil_div(pixels, 8));  // no sums are left, so more threads cost nothing
  queue.launch(over_slices("group_norm"), params, {in(op.x), in(statistics), in(op.bias), out(op.out)});
}

}  // namespace temper::gpu
