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
  run_op(ops::LoraDown{op.out, op.out_lora});
}

void run_op(const ops::SwiGluBackward& op) {
  const Tensor out = temporary(DType::kF32, op.gate.rows, op.gate.cols);
  assign(op.grad_gate, [&](int64_t r, int64_t c) {
    const Gated at = gated(op.activation, get(op.gate, r, c), get(op.up, r, c));
    const double grad = get(op.grad_out, r, c);
    set(out, r, c, swiglu(op, r, c));
    set(op.grad_up, r, c, grad * at.by_up);
    return grad * at.by_gate;
  });
  run_op(ops::LoraDownBackward{out, op.out_lora});
  run_op(ops::LoraBackward{{{{op.grad_gate, op.gate_lora}, {op.grad_up, op.up_lora}}}});
}

}  // namespace temper::reference
