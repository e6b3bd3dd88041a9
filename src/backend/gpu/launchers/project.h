#pragma once

#include "backend/gpu/kernels/project_task.h"
#include "backend/gpu/launchers/launcher.h"

// What the launchers of ops::Project and ops::ExpertProject share.
namespace temper::gpu {

// For one row.
constexpr bool can_fuse_norm(int64_t width) { return width <= kMostNormedWidth && width % 32 == 0; }

template <class Op>
void launch_after_norm(Queue& queue, const Op& op) {
  Op rest = op;
  rest.norm_weight = {};
  rest.x = queue.scratch(op.x.type, op.x.rows, op.x.cols);
  launch_op(queue, ops::RmsNorm{.x = op.x, .weight = op.norm_weight, .out = rest.x, .epsilon = op.epsilon});
  launch_op(queue, rest);
}

struct ProjectLaunch {
  Dispatch dispatch;
  ProjectParams params;
  std::array<Tensor, 3> weights, lora_b;  // of the parts
};

// For the first of the `experts` matrices that each weight holds, with a grid that is `copies` groups high.
ProjectLaunch project_launch(const Queue& queue, const ops::Project& op, int64_t experts = 1,
                             int64_t copies = 1);

}  // namespace temper::gpu
