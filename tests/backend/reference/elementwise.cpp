#include "backend/reference/loops.h"

namespace temper::reference {

void run_op(const ops::ScaleBiasCap& op) {
  assign(op.x, [&](int64_t r, int64_t c) {
    return capped(op.scale * get(op.x, r, c) + (op.bias ? get(op.bias, 0, c) : 0), op.soft_cap);
  });
}

void run_op(const ops::Activate& op) {
  assign(op.out, [&](int64_t r, int64_t c) {
    return get(op.x, r, c) * gate_factor(op.activation, op.sharpness * get(op.x, r, c));
  });
}

void run_op(const ops::ActivateBackward& op) {
  assign(op.grad_x, [&](int64_t r, int64_t c) {
    return get(op.grad_out, r, c) * slope(op.activation, get(op.x, r, c));
  });
}

}  // namespace temper::reference
