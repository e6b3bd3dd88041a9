#include <algorithm>

#include "backend/cpu/matrix.h"
#include "backend/cpu/rows.h"

namespace temper::cpu {

void run(const ops::Copy& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  for_each_span(context, op.to, [&](int64_t row, int64_t col, int64_t count) {
    float* const to = floats(op.to, row, col);
    if (!Matrix::of(op.from).holds_floats()) {
      TEMPER_ASSERT(!op.accumulate);
      decode(Matrix::of(op.from).slice(row, col, 1, count), to);
    } else if (op.accumulate) {
      kernels.add(floats(op.from, row, col), to, to, count);
    } else {
      std::copy_n(floats(op.from, row, col), count, to);
    }
  });
}

void run(const ops::Clear& op, Context& context) {
  for_each_span(context, op.out, [&](int64_t row, int64_t col, int64_t count) {
    std::fill_n(floats(op.out, row, col), count, 0.0F);
  });
}

void run(const ops::GatherRows& op, Context& context) {
  const int32_t* const index = checked_indices("gather_rows: index", op.index, op.table.rows);
  const Matrix table = Matrix::of(op.table);
  for_each_row(context, op.out,
               [&](int64_t row) { decode(table.slice_rows(index[row], 1), floats(op.out, row)); });
}

void run(const ops::GatherRowsBackward& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  const int32_t* const index = checked_indices("gather_rows_backward: index", op.index, op.grad_table.rows);
  // Each row of the table belongs to one task, which adds to it in order.
  const int tasks = context.pool.size();
  context.pool.for_each(tasks, [&](int64_t task, int) {
    for (int64_t row = 0; row < op.grad_out.rows; ++row) {
      if (index[row] % tasks != task) continue;
      float* const sum = floats(op.grad_table, index[row]);
      kernels.add(floats(op.grad_out, row), sum, sum, op.grad_out.cols);
    }
  });
}

void run(const ops::SumRows& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  const int32_t* const starts = checked_indices("sum_rows: starts", op.starts, op.from.rows + 1);
  const int32_t* const members = checked_indices("sum_rows: members", op.members, op.from.rows);
  for_each_row(context, op.out, [&](int64_t row) {
    float* const sum = floats(op.out, row);
    std::fill_n(sum, op.out.cols, 0.0F);
    for (int32_t i = starts[row]; i < starts[row + 1]; ++i)
      kernels.add(floats(op.from, members[i]), sum, sum, op.out.cols);
  });
}

}  // namespace temper::cpu
