#include "backend/cpu/cpu_ops.h"

namespace temper::cpu {

// Arithmetic bounds LoRA's products here, not memory, so they are plain products.
void run(const ops::LoraBackward& op, Context& context) {
  using enum ops::Layout;
  const auto& [b, down, grad_down, grad_b, scale] = op.lora;
  run(ops::Matmul{.layout = kNN, .a = op.grad_out, .b = b, .out = grad_down, .scale = scale}, context);
  run(ops::Matmul{.layout = kTN, .a = op.grad_out, .b = down, .out = grad_b, .accumulate = true}, context);
}

}  // namespace temper::cpu
