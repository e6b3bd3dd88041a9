#include <algorithm>

#include "backend/cpu/rows.h"

namespace temper::cpu {

void run(const ops::HeadNorm& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  const int64_t size = op.weight.cols;
  for_each_row(context, op.x, [&](int64_t row) {
    for (int64_t col = 0; col < op.x.cols; col += size)
      kernels.rms_norm(floats(op.x, row, col), floats(op.weight), op.epsilon, floats(op.out, row, col), size);
  });
  if (op.table) run(ops::Rope{op.out, op.table, op.positions, size}, context);
}

void run(const ops::HeadNormBackward& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  const int64_t size = op.weight.cols;
  const Tensor& grad = op.table ? op.grad_x : op.grad_out;
  if (floats(grad) != floats(op.grad_out)) run(ops::Copy{op.grad_out, grad}, context);
  if (op.table) run(ops::Rope{grad, op.table, op.positions, size, ops::Pairing::kHalves, true}, context);
  for_each_row(context, op.x, [&](int64_t row) {
    for (int64_t col = 0; col < op.x.cols; col += size) {
      kernels.rms_norm_backward(floats(op.x, row, col), floats(op.weight), floats(grad, row, col), op.epsilon,
                                floats(op.grad_x, row, col), size);
    }
  });
}

void run(const ops::Rope& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  const int32_t* const positions = checked_indices("rope: positions", op.positions, op.table.rows);
  for_each_row(context, op.x,
               [&](int64_t row) { kernels.rope(op, floats(op.table, positions[row]), floats(op.x, row)); });
}

void run(const ops::StoreKeys& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  const int32_t* const slots = checked_indices("store_keys: slots", op.slots, op.keys.rows);
  const int32_t* const positions =
      op.table ? checked_indices("store_keys: positions", op.positions, op.table.rows) : nullptr;
  const ops::Rope of_q{.x = op.q, .table = op.q_table ? op.q_table : op.table, .head_size = op.head_size};
  const ops::Rope of_k{.x = op.k, .table = op.table, .head_size = op.head_size};
  const auto finish = [&](const ops::Rope& rope, const Tensor& norm, int64_t row, float* x) {
    for (int64_t col = 0; norm && col < rope.x.cols; col += op.head_size)
      kernels.rms_norm(x + col, floats(norm), op.epsilon, x + col, op.head_size);
    if (positions != nullptr) kernels.rope(rope, floats(rope.table, positions[row]), x);
  };
  // Each slot belongs to one task, since tokens may share one.
  const int64_t tasks =
      std::min<int64_t>(context.pool.size(), ceil_div(op.q.rows * op.q.cols, kTaskElements));
  context.pool.for_each(tasks, [&](int64_t task, int) {
    for (int64_t row = 0; row < op.q.rows; ++row) {
      if (slots[row] % tasks != task) continue;
      std::copy_n(floats(op.k, row), op.k.cols, floats(op.keys, slots[row]));
      std::copy_n(floats(op.v, row), op.v.cols, floats(op.values, slots[row]));
      finish(of_q, op.q_norm, row, floats(op.q, row));
      finish(of_k, op.k_norm, row, floats(op.keys, slots[row]));
    }
  });
}

void run(const ops::SplitHeads& op, Context& context) {
  for_each_row(context, op.joined, [&](int64_t row) {
    for (int64_t head = 0; head < op.joined.cols / op.head_size; ++head) {
      float* const joined = floats(op.joined, row, head * op.head_size);
      float* const apart = floats(head % 2 == 0 ? op.even : op.odd, row, head / 2 * op.head_size);
      std::copy_n(op.inverse ? apart : joined, op.head_size, op.inverse ? joined : apart);
    }
  });
}

}  // namespace temper::cpu
