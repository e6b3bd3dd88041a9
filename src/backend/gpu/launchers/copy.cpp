#include "backend/gpu/kernels/copy.h"
#include "backend/gpu/launchers/launcher.h"

namespace temper::gpu {

void launch_sum_of_slices(Queue& queue, const ops::Copy& op, int64_t slices, float scale) {
  Dispatch dispatch = over_vecs("copy.h", "copy_rows", op.to);
  if (slices == 0) dispatch.grid.x = 0;
  const RowsParams params{op.to.rows,    op.to.cols, op.from.stride, op.to.stride, static_cast<int>(slices),
                          op.accumulate, scale};
  queue.launch(dispatch, params, {in(op.from), out(op.to)});
}

void launch_op(Queue& queue, const ops::Copy& op) {
  if (is_quantized(op.from.type)) return launch_dequantize(queue, op);
  launch_sum_of_slices(queue, op, 1, 1);
}

void launch_op(Queue& queue, const ops::Clear& op) {
  queue.launch(over_vecs("copy.h", "clear_rows", op.out),
               RowsParams{op.out.rows, op.out.cols, 0, op.out.stride}, {out(op.out)});
}

void launch_op(Queue& queue, const ops::GatherRows& op) {
  if (is_quantized(op.table.type)) return launch_gather_quantized(queue, op);
  queue.launch(over_vecs("copy.h", "gather_rows", op.out),
               RowsParams{op.out.rows, op.out.cols, op.table.stride, op.out.stride},
               {in(op.table), in(op.index), out(op.out)});
}

void launch_op(Queue& queue, const ops::GatherRowsBackward& op) {
  queue.launch(over_rows("copy.h", "gather_rows_backward", op.grad_out),
               RowsParams{op.grad_out.rows, op.grad_out.cols, op.grad_out.stride, op.grad_table.stride},
               {in(op.grad_out), in(op.index), out(op.grad_table)});
}

}  // namespace temper::gpu
