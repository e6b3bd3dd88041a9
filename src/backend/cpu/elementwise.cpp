#include "backend/cpu/rows.h"

namespace temper::cpu {

void run(const ops::ScaleBiasCap& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  for_each_span(context, op.x, [&](int64_t row, int64_t col, int64_t count) {
    float* const x = floats(op.x, row, col);
    if (op.scale != 1) kernels.scale(x, op.scale, count);
    if (op.bias) kernels.add(x, floats(op.bias, 0, col), x, count);
    if (op.soft_cap > 0) kernels.soft_cap(x, op.soft_cap, x, nullptr, count);
  });
}

void run(const ops::Activate& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  for_each_row(context, op.x, [&](int64_t row) {
    kernels.activate(op.activation, op.sharpness, floats(op.x, row), floats(op.out, row), op.x.cols);
  });
}

void run(const ops::ActivateBackward& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  for_each_row(context, op.x, [&](int64_t row) {
    kernels.activate_backward(op.activation, floats(op.x, row), floats(op.grad_out, row),
                              floats(op.grad_x, row), op.x.cols);
  });
}

}  // namespace temper::cpu
