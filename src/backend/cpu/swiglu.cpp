#include <algorithm>

#include "backend/cpu/rows.h"

namespace temper::cpu {
namespace {

constexpr int64_t kChunkRows = 256;  // of SwiGlu's result, when it is recomputed
constexpr int64_t kTaskRows = 8;

void run_with_loras(const ops::SwiGluBackward& op, Context& context) {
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
    const Tensor grad_down = op.out_lora.grad_down.slice_rows(first, out.rows);
    run(ops::Matmul{.layout = ops::Layout::kTN,
                    .a = grad_down,
                    .b = out,
                    .out = op.out_lora.grad_a,
                    .accumulate = true},
        context);
  }
  run(ops::LoraBackward{op.grad_gate, op.gate_lora}, context);
  run(ops::LoraBackward{op.grad_up, op.up_lora}, context);
}

}  // namespace

void run(const ops::SwiGlu& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  for_each_row(context, op.out, [&](int64_t row) {
    kernels.swiglu(op.activation, floats(op.gate, row), floats(op.up, row), floats(op.out, row), op.out.cols);
  });
  const auto& [a, down, scale] = op.out_lora;
  if (a) run(ops::Matmul{.a = op.out, .b = a, .out = down, .scale = scale}, context);
}

void reserve_for(const ops::SwiGluBackward& op, Context& context) {
  if (op.out_lora.grad_down) context.chunk.reserve(kChunkRows * op.gate.cols);
}

void run(const ops::SwiGluBackward& op, Context& context) {
  if (op.out_lora.grad_down) return run_with_loras(op, context);
  const RowKernels& kernels = row_kernels();
  for_each_row(context, op.gate, [&](int64_t row) {
    kernels.swiglu_backward(op.activation, floats(op.gate, row), floats(op.up, row), floats(op.grad_out, row),
                            floats(op.grad_gate, row), floats(op.grad_up, row), nullptr, op.gate.cols);
  });
}

}  // namespace temper::cpu
