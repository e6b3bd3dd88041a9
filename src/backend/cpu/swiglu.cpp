#include "backend/cpu/rows.h"

namespace temper::cpu {
namespace {

void run_with_loras(const ops::SwiGluBackward& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  for_each_chunk(context, op.gate, [&](int64_t first, const Tensor& out) {
    for_each_row(context, out, [&](int64_t row) {
      const auto at = [&](const Tensor& tensor) { return floats(tensor, first + row); };
      kernels.swiglu_backward(op.activation, at(op.gate), at(op.up), at(op.grad_out), at(op.grad_gate),
                              at(op.grad_up), floats(out, row), out.cols);
    });
    ops::LoraInputGradient lora = op.out_lora;
    lora.grad_down = lora.grad_down.slice_rows(first, out.rows);
    if (lora.mask.keys) lora.mask.keys = lora.mask.keys.slice_cols(first, out.rows);
    run(ops::LoraDownBackward{out, lora}, context);  // which masks the chunk in place
  });
  run(ops::LoraBackward{{{{op.grad_gate, op.gate_lora}, {op.grad_up, op.up_lora}}}}, context);
}

}  // namespace

void run(const ops::SwiGlu& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  for_each_row(context, op.out, [&](int64_t row) {
    kernels.swiglu(op.activation, floats(op.gate, row), floats(op.up, row), floats(op.out, row), op.out.cols);
  });
  if (op.out_lora.a) run(ops::LoraDown{op.out, op.out_lora}, context);
}

void reserve_for(const ops::SwiGlu& op, Context& context) {
  if (op.out_lora.mask.keys) reserve_chunk(context, op.out);
}

void reserve_for(const ops::SwiGluBackward& op, Context& context) {
  if (op.out_lora.grad_down) reserve_chunk(context, op.gate);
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
