#include <algorithm>

#include "backend/gpu/kernels/modulate.h"
#include "backend/gpu/kernels/norm.h"
#include "backend/gpu/launchers/launcher.h"

namespace temper::gpu {
namespace {

// GroupNorm's slices have at least this many pixels, so that their statistics are far smaller than they are.
constexpr int64_t kLeastSlicePixels = 32;

// As many groups as a unit has registers for. More would only leave more partial sums.
constexpr int64_t kSummingGroupsPerUnit = 2;

Dispatch over_held_rows(std::string_view function, const Tensor& x) {
  Dispatch dispatch = over_rows("modulate.h", function, x);
  const int64_t vecs = ceil_div(ceil_div(x.cols, 8), dispatch.kernel.threads);
  dispatch.kernel.constants = {{"VECS_PER_THREAD", std::max<int64_t>(2, vecs)}};
  return dispatch;
}

ModulateParams modulate_params(const ops::Modulate& op) {
  return {.x_stride = op.x.stride,
          .addend_stride = op.addend.stride,
          .out_stride = op.out.stride,
          .rows = static_cast<int>(op.x.rows),
          .width = static_cast<int>(op.x.cols),
          .norm = static_cast<int>(op.norm),
          .factor = static_cast<int>(op.factor),
          .has_weight = static_cast<bool>(op.weight),
          .has_bias = static_cast<bool>(op.bias),
          .has_scale = static_cast<bool>(op.scale),
          .has_shift = static_cast<bool>(op.shift),
          .has_addend = static_cast<bool>(op.addend),
          .has_out = static_cast<bool>(op.out),
          .epsilon = op.epsilon};
}

// Few threads with several vectors each keep more loads in flight, and a narrow row needs no barrier.
template <class Op>
Dispatch norm_dispatch(const Chip& chip, std::string_view function, const Tensor& x, const Op& op) {
  const int64_t vecs = ceil_div(x.cols, 8);
  const int64_t threads = std::min<int64_t>(round_up(ceil_div(vecs, 2), chip.wave), kThreads);
  Dispatch dispatch = over_rows("norm.h", function, x);
  dispatch.kernel.threads = static_cast<int>(threads);
  dispatch.kernel.constants = {{"VECS_PER_THREAD", ceil_div(vecs, threads)},
                               {"RAGGED", x.cols % 8 != 0},
                               {"ROUNDS_TO_FP8", op.fp8 ? 1 : 0},
                               {"BRANCH_NORM", op.branch_norm.weight ? 1 : 0}};
  return dispatch;
}

ops::Fp8Rows fp8_or_unused(const ops::Fp8Rows& fp8, const Tensor& stand_in) {
  return fp8 ? fp8 : ops::Fp8Rows{retyped(stand_in, DType::kI32), retyped(stand_in, DType::kF32)};
}

}  // namespace

void launch_op(Queue& queue, const ops::RmsNorm& op) {
  const NormParams params{.x_stride = op.x.stride,
                          .residual_stride = op.residual.stride,
                          .addend_stride = op.addend.stride,
                          .sum_stride = op.sum.stride,
                          .out_stride = op.out.stride,
                          .words_stride = op.fp8.words.stride,
                          .width = static_cast<int>(op.x.cols),
                          .has_residual = static_cast<bool>(op.residual),
                          .has_addend = static_cast<bool>(op.addend),
                          .epsilon = op.epsilon,
                          .branch_epsilon = op.branch_norm.epsilon,
                          .sum_scale = op.sum_scale};
  const ops::Fp8Rows fp8 = fp8_or_unused(op.fp8, op.out);
  queue.launch(norm_dispatch(queue.chip, "rms_norm", op.x, op), params,
               {in(op.x), in(either(op.residual, op.x)), in(op.weight), in(either(op.addend, op.x)),
                in(either(op.branch_norm.weight, op.weight)), out(either(op.sum, op.out)), out(op.out),
                out(fp8.words), out(fp8.scales)});
}

void launch_op(Queue& queue, const ops::RmsNormBackward& op) {
  const NormParams params{.x_stride = op.branch.stride,
                          .addend_stride = op.grad_sum.stride,
                          .sum_stride = op.sum.stride,
                          .grad_out_stride = op.grad_out.stride,
                          .out_stride = op.grad_x.stride,
                          .words_stride = op.fp8.words.stride,
                          .grad_branch_stride = op.grad_branch.stride,
                          .width = static_cast<int>(op.sum.cols),
                          .has_addend = static_cast<bool>(op.grad_sum),
                          .epsilon = op.epsilon,
                          .branch_epsilon = op.branch_norm.epsilon,
                          .sum_scale = op.sum_scale};
  const ops::Fp8Rows fp8 = fp8_or_unused(op.fp8, op.grad_x);
  queue.launch(norm_dispatch(queue.chip, "rms_norm_backward", op.sum, op), params,
               {in(op.sum), in(op.weight), in(op.grad_out), in(either(op.grad_sum, op.sum)),
                in(either(op.branch, op.sum)), in(either(op.branch_norm.weight, op.weight)), out(op.grad_x),
                out(either(op.grad_branch, op.grad_x)), out(fp8.words), out(fp8.scales)});
}

void launch_op(Queue& queue, const ops::GroupNorm& op) {
  const int64_t pixels = op.x.rows, vecs = ceil_div(op.x.cols, 8);
  const int64_t slices =
      std::min(ceil_div(pixels, kLeastSlicePixels),
               ceil_div(kSummingGroupsPerUnit * kThreads * queue.chip.compute_units, vecs));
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

void launch_op(Queue& queue, const ops::Modulate& op) {
  queue.launch(
      over_held_rows("modulate", op.x), modulate_params(op),
      {in(op.x), in(floats_or_unread(op.weight, op.x)), in(floats_or_unread(op.bias, op.x)),
       in(either(op.scale, op.x)), in(either(op.shift, op.x)), in(either(op.addend, op.x)), out(op.out)});
}

void launch_op(Queue& queue, const ops::ModulateBackward& op) {
  const Tensor &x = op.forward.x, &scale = op.forward.scale;
  const Tensor weight = floats_or_unread(op.forward.weight, x);
  const int64_t groups = std::min(x.rows, kSummingGroupsPerUnit * queue.chip.compute_units);
  const Tensor partials = queue.scratch(DType::kF32, 2 * groups, x.cols);

  ops::Modulate roles = op.forward;
  roles.shift = op.grad_shift;
  roles.addend = op.grad_other;
  roles.out = op.grad_x;
  ModulateParams params = modulate_params(roles);
  params.grad_out_stride = op.grad_out.stride;
  params.partial_stride = partials.stride;
  params.groups = static_cast<int>(groups);
  params.has_sums = static_cast<bool>(op.grad_scale);

  Dispatch rows = over_held_rows("modulate_backward", x);
  rows.grid.x = groups;
  if (x.cols <= 4096) rows.kernel.constants.push_back({"RESIDENT_GROUPS", kSummingGroupsPerUnit});
  queue.launch(rows, params,
               {in(x), in(weight), in(scale), in(op.grad_out), in(either(op.grad_other, x)),
                out(either(op.grad_x, op.grad_scale)), out(partials)});
  if (!op.grad_scale) return;
  const Dispatch sums{{"modulate.h", "modulation_sums", kThreads, {{"VECS_PER_THREAD", 1}}},
                      {ceil_div(x.cols, kSummedColumns), op.grad_shift ? 2 : 1},
                      8 * groups * x.cols};
  queue.launch(
      sums, params,
      {in(partials), in(weight), in(scale), out(op.grad_scale), out(either(op.grad_shift, op.grad_scale))});
}

}  // namespace temper::gpu
