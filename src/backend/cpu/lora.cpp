#include <algorithm>

#include "backend/cpu/cpu_ops.h"
#include "backend/cpu/row_kernels.h"
#include "base/integers.h"

// LoRA's riders. Arithmetic bounds them here, not memory, so they are plain products.
namespace temper::cpu {
namespace {

using enum ops::Layout;

constexpr int64_t kChunkRows = 256;  // of SwiGlu's result, when it is found again
constexpr int64_t kTaskRows = 8;

void run_lora(const ops::LoraOutputGradient& lora, const Tensor& dy, Context& context) {
  run(ops::Matmul{.layout = kNN, .a = dy, .b = lora.b, .out = lora.grad_down, .scale = lora.scale}, context);
  run(ops::Matmul{.layout = kTN, .a = dy, .b = lora.down, .out = lora.grad_b, .accumulate = true}, context);
}

}  // namespace

void run(const ops::LoraBackward& op, Context& context) { run_lora(op.lora, op.grad_out, context); }

void run_lora(const ops::LoraInput& lora, const Tensor& x, Context& context) {
  run(ops::Matmul{.layout = kNT, .a = x, .b = lora.a, .out = lora.down, .scale = lora.scale}, context);
}

void reserve_for(const ops::SwiGluBackward& op, Context& context) {
  if (op.out_lora.grad_down && std::ssize(context.chunk) < kChunkRows * op.gate.cols)
    context.chunk.resize(kChunkRows * op.gate.cols);
}

void run_with_loras(const ops::SwiGluBackward& op, Context& context) {
  reserve_for(op, context);
  const RowKernels& kernels = row_kernels();
  const int64_t width = op.gate.cols;
  const std::shared_ptr<void> memory(std::shared_ptr<void>(), context.chunk.data());
  for (int64_t first = 0; first < op.gate.rows; first += kChunkRows) {
    const Tensor out{memory, 0, DType::kF32, std::min(kChunkRows, op.gate.rows - first), width, width};
    context.pool.for_each(ceil_div(out.rows, kTaskRows), [&](int64_t task, int) {
      for (int64_t row = task * kTaskRows; row < std::min(out.rows, (task + 1) * kTaskRows); ++row) {
        const auto at = [&](const Tensor& tensor) { return floats(tensor, first + row); };
        kernels.swiglu_backward(op.activation, at(op.gate), at(op.up), at(op.grad_out), at(op.grad_gate),
                                at(op.grad_up), floats(out, row), width);
      }
    });
    const Tensor u = op.out_lora.grad_down.slice_rows(first, out.rows);
    run(ops::Matmul{.layout = kTN, .a = u, .b = out, .out = op.out_lora.grad_a, .accumulate = true}, context);
  }
  run_lora(op.gate_lora, op.grad_gate, context);
  run_lora(op.up_lora, op.grad_up, context);
}

}  // namespace temper::cpu
