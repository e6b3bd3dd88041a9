#include "backend/gpu/kernels/softmax.h"
#include "backend/gpu/launchers/launcher.h"

namespace temper::gpu {

void launch_op(Queue& queue, const ops::Softmax& op) {
  const SoftmaxParams params{op.x.stride, op.bias.stride, op.out.stride, static_cast<int>(op.x.cols),
                             static_cast<bool>(op.bias)};
  queue.launch(over_rows("softmax.h", "softmax", op.x), params,
               {in(op.x), in(either(op.bias, op.x)), out(op.out)});
}

void launch_op(Queue& queue, const ops::CrossEntropy& op) {
  const CrossEntropyParams params{op.logits.stride, static_cast<int>(op.logits.cols),
                                  static_cast<bool>(op.gradient_scales), op.soft_cap};
  Dispatch dispatch = over_rows("softmax.h", "cross_entropy", op.logits);
  // A row of 128256 logits fits in one unit of an H100, if a single group has the unit to itself. A batch is
  // 64 bytes for each thread, and the reduction needs a little room too.
  const int64_t batches = (queue.chip.group_memory - kKiB) / (64 * kKiB);
  const bool whole_unit =
      queue.chip.family == Family::kNvidia && batches > 0 && dispatch.kernel.threads == kThreads;
  if (whole_unit) dispatch.kernel.threads = 1024;
  dispatch.kernel.constants = {{"KEPT", whole_unit ? batches : 1}, {"SOFT_CAP", op.soft_cap > 0}};
  queue.launch(dispatch, params,
               {out(op.logits), in(op.labels), in(either(op.gradient_scales, op.losses)), out(op.losses)});
}

}  // namespace temper::gpu
