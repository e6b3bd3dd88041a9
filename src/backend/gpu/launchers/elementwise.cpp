#include "backend/gpu/kernels/elementwise.h"
#include "backend/gpu/launchers/launcher.h"

namespace temper::gpu {

void launch_op(Queue& queue, const ops::ScaleBiasCap& op) {
  const ScaleBiasCapParams params{op.x.rows, op.x.cols,  op.x.stride, static_cast<bool>(op.bias),
                                  op.scale,  op.soft_cap};
  queue.launch(over_vecs("elementwise.h", "scale_bias_cap", op.x), params,
               {out(op.x), in(floats_or_unread(op.bias, op.x))});
}

void launch_op(Queue& queue, const ops::Activate& op) {
  const ActivateParams params{.rows = op.x.rows,
                              .cols = op.x.cols,
                              .x_stride = op.x.stride,
                              .out_stride = op.out.stride,
                              .in_place = starts_at(op.x, op.out),
                              .sharpness = op.sharpness};
  queue.launch(over_vecs("elementwise.h", "activate", op.x, {constant_for(op.activation)}), params,
               {in(op.x), out(op.out)});
}

void launch_op(Queue& queue, const ops::ActivateBackward& op) {
  const ActivateParams params{.rows = op.x.rows,
                              .cols = op.x.cols,
                              .x_stride = op.x.stride,
                              .grad_out_stride = op.grad_out.stride,
                              .out_stride = op.grad_x.stride,
                              .in_place = starts_at(op.x, op.grad_x)};
  queue.launch(over_vecs("elementwise.h", "activate_backward", op.x, {constant_for(op.activation)}), params,
               {in(params.in_place != 0 ? op.grad_out : op.x), in(op.grad_out), out(op.grad_x)});
}

}  // namespace temper::gpu
