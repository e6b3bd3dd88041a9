#include "backend/reference/loops.h"

namespace temper::reference {

// An absent product, as in SwiGluBackward, has no elements to assign.
void run_op(const ops::LoraBackward& op) {
  const Tensor& dy = op.grad_out;
  const ops::LoraOutputGradient& lora = op.lora;
  assign(lora.grad_down, [&](int64_t r, int64_t j) {
    return lora.scale * sum(dy.cols, [&](int64_t c) { return get(dy, r, c) * get(lora.b, c, j); });
  });
  assign(lora.grad_b, [&](int64_t c, int64_t j) {
    return get(lora.grad_b, c, j) +
           sum(dy.rows, [&](int64_t r) { return get(dy, r, c) * get(lora.down, r, j); });
  });
}

}  // namespace temper::reference
