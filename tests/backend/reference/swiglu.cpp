#include "backend/reference/loops.h"

namespace temper::reference {
namespace {

template <class Op>
double swiglu(const Op& op, int64_t r, int64_t c) {
  return rounded(op.gate.type, gated(op.activation, get(op.gate, r, c), get(op.up, r, c)).value);
}

}  // namespace

void run_op(const ops::SwiGlu& op) {
  assign(op.out, [&](int64_t r, int64_t c) { return swiglu(op, r, c); });
  const ops::LoraInput& lora = op.out_lora;
  assign(lora.down, [&](int64_t r, int64_t j) {
    return lora.scale * sum(op.out.cols, [&](int64_t c) { return get(op.out, r, c) * get(lora.a, j, c); });
  });
}

void run_op(const ops::SwiGluBackward& op) {
  Sums out(op.gate);
  assign(op.grad_gate, [&](int64_t r, int64_t c) {
    const Gated at = gated(op.activation, get(op.gate, r, c), get(op.up, r, c));
    const double grad = get(op.grad_out, r, c);
    out(r, c) = swiglu(op, r, c);
    set(op.grad_up, r, c, grad * at.by_up);
    return grad * at.by_gate;
  });
  const ops::LoraInputGradient& lora = op.out_lora;
  assign(lora.grad_a, [&](int64_t j, int64_t c) {
    return get(lora.grad_a, j, c) +
           sum(lora.grad_down.rows, [&](int64_t r) { return get(lora.grad_down, r, j) * out(r, c); });
  });
  run_op(ops::LoraBackward{op.grad_gate, op.gate_lora});
  run_op(ops::LoraBackward{op.grad_up, op.up_lora});
}

}  // namespace temper::reference
