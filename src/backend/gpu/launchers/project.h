#pragma once

#include "backend/gpu/kernels/project_task.h"
#include "backend/gpu/launchers/launcher.h"
#include "backend/gpu/shapes.h"

// What the launchers of ops::Project and ops::ExpertProject share.
namespace temper::gpu {

ProjectShape choose_project_shape(const Queue& queue, bool single, DType weight);

// Calls `launch` with the op or, where the shape cannot do its norm, with what is left after that. The
// scratch is the same either way, so that planned memory does not depend on the tuner's choice.
template <class Op, class Launch>
void with_norm(Queue& queue, const Op& op, const ProjectShape& shape, const Launch& launch) {
  if (!op.norm_weight) return launch(op);
  const Tensor normed = queue.scratch(op.x.type, op.x.rows, op.x.cols);
  if (shape.tokens == 1 && shape.wave_rows == 0 && op.x.cols <= kMostNormedWidth && op.x.cols % 32 == 0)
    return launch(op);
  launch_op(queue, ops::RmsNorm{.x = op.x, .weight = op.norm_weight, .out = normed, .epsilon = op.epsilon});
  Op rest = op;
  rest.norm_weight = {};
  rest.x = normed;
  launch(rest);
}

struct ProjectLaunch {
  Dispatch dispatch;
  ProjectParams params;
  std::array<Tensor, 3> weights, lora_b;  // of the parts
};

// For the first of the `experts` matrices that each weight holds, with a grid that is `copies` groups high.
ProjectLaunch project_launch(const Chip& chip, const ops::Project& op, const ProjectShape& shape,
                             int64_t experts = 1, int64_t copies = 1);

}  // namespace temper::gpu
