#include <cmath>

#include "backend/gpu/kernels/optimizer.h"
#include "backend/gpu/launchers/launcher.h"

namespace temper::gpu {

void launch_op(Queue& queue, const ops::SumOfSquares& op) {
  constexpr int64_t kMaxGroups = 2048;
  const KernelSpec kernel{"optimizer.h", "sum_stretches", kThreads};
  const int64_t per_group = round_up(ceil_div(op.x.cols, kMaxGroups), int64_t{8} * kThreads);
  const int64_t groups = ceil_div(op.x.cols, per_group);
  const Tensor sums = queue.scratch(DType::kF32, 1, kMaxGroups);
  queue.launch({kernel, {groups}, 4 * op.x.cols}, SumParams{op.x.cols, per_group, 1}, {in(op.x), out(sums)});
  queue.launch({kernel, {1}, 4 * groups}, SumParams{groups, kMaxGroups, 0}, {in(sums), out(op.out)});
}

void launch_op(Queue& queue, const ops::AdamW& op) {
  const auto correction = [&](double beta) { return 1 - std::pow(beta, static_cast<double>(op.step)); };
  const AdamWParams params{.count = op.values.cols,
                           .has_working = static_cast<bool>(op.working),
                           .max_norm = op.max_norm,
                           .beta1 = op.beta1,
                           .beta2 = op.beta2,
                           .epsilon = op.epsilon,
                           .decay = 1 - op.learning_rate * op.weight_decay,
                           .step_size = static_cast<float>(op.learning_rate / correction(op.beta1)),
                           .second_correction = static_cast<float>(1 / std::sqrt(correction(op.beta2)))};
  const Tensor unused = retyped(op.values, DType::kBF16);
  if (op.moment_scales) {
    static_assert(ops::kMomentBlock == 256, "the kernel gives a block to 32 threads");
    Dispatch dispatch = over_vecs("optimizer.h", "adamw_8_bit", op.values);
    dispatch.grid.x = ceil_div(dispatch.grid.x, kMomentRounds);
    return queue.launch(dispatch, params,
                        {out(op.values), out(op.grads), out(op.first_moment), out(op.second_moment),
                         out(op.moment_scales.slice_rows(0, 1)), out(op.moment_scales.slice_rows(1, 1)),
                         out(either(op.working, unused)), in(op.norm_squared)});
  }
  queue.launch(over_vecs("optimizer.h", "adamw", op.values), params,
               {out(op.values), out(op.grads), out(op.first_moment), out(op.second_moment),
                out(either(op.working, unused)), in(op.norm_squared)});
}

}  // namespace temper::gpu
