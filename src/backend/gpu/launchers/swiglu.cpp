#include "backend/gpu/kernels/swiglu.h"
#include "backend/gpu/launchers/launcher.h"

namespace temper::gpu {

void launch_op(Queue& queue, const ops::SwiGlu& op) {
  if (op.out_lora.a) return launch_with_lora(queue, op);
  queue.launch(over_vecs("swiglu.h", "swiglu", op.gate, {constant_for(op.activation)}),
               SwiGluParams{op.gate.rows, op.gate.cols, op.gate.stride, op.up.stride, op.out.stride},
               {in(op.gate), in(op.up), out(op.out)});
}

// Metal assumes that a kernel's buffers do not overlap, so the kernel works in place, with one for each pair.
void launch_op(Queue& queue, const ops::SwiGluBackward& op) {
  for (const ops::Copy& copy : {ops::Copy{op.gate, op.grad_gate}, ops::Copy{op.up, op.grad_up}}) {
    if (!starts_at(copy.from, copy.to)) launch_op(queue, copy);
  }
  if (op.out_lora.grad_down) return launch_with_lora(queue, op);
  queue.launch(
      over_vecs("swiglu.h", "swiglu_backward", op.gate, {constant_for(op.activation)}),
      SwiGluParams{op.gate.rows, op.gate.cols, op.grad_gate.stride, op.grad_up.stride, op.grad_out.stride},
      {out(op.grad_gate), out(op.grad_up), in(op.grad_out)});
}

}  // namespace temper::gpu
