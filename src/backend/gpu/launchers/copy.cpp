#include "backend/gpu/kernels/copy.h"
#include "backend/gpu/kernels/dequantize.h"
#include "backend/gpu/launchers/matmul.h"

namespace temper::gpu {
namespace {

constexpr int64_t kVecsPerThread = 4;

std::vector<Constant> decoder_constants(const Tensor& from) {
  return {{"WEIGHT_TYPE", weight_type(from.type)}, {"VECS_PER_THREAD", kVecsPerThread}};
}

DequantizeParams decoder_params(const Tensor& from, const Tensor& to) {
  return {codes_params(from), to.stride, static_cast<int>(to.rows), static_cast<int>(to.cols)};
}

}  // namespace

void launch_sum_of_slices(Queue& queue, const ops::Copy& op, int64_t slices, float scale) {
  Dispatch dispatch = over_vecs("copy.h", "copy_rows", op.to);
  if (slices == 0) dispatch.grid.x = 0;
  const RowsParams params{op.to.rows,    op.to.cols, op.from.stride, op.to.stride, static_cast<int>(slices),
                          op.accumulate, scale};
  queue.launch(dispatch, params, {in(op.from), out(op.to)});
}

void launch_op(Queue& queue, const ops::Copy& op) {
  if (!is_quantized(op.from.type)) return launch_sum_of_slices(queue, op, 1, 1);
  const int64_t vecs = op.to.rows * ceil_div(op.to.cols, 8);
  const KernelSpec kernel{"dequantize.h", "dequantize", kThreads, decoder_constants(op.from)};
  queue.launch({kernel, {ceil_div(vecs, kThreads * kVecsPerThread)}, 64 * vecs},
               decoder_params(op.from, op.to), {in(op.from), out(op.to)});
}

void launch_op(Queue& queue, const ops::Clear& op) {
  queue.launch(over_vecs("copy.h", "clear_rows", op.out),
               RowsParams{op.out.rows, op.out.cols, 0, op.out.stride}, {out(op.out)});
}

void launch_op(Queue& queue, const ops::GatherRows& op) {
  if (is_quantized(op.table.type)) {
    return queue.launch(over_vecs("dequantize.h", "gather_quantized", op.out, decoder_constants(op.table)),
                        decoder_params(op.table, op.out), {in(op.table), in(op.index), out(op.out)});
  }
  queue.launch(over_vecs("copy.h", "gather_rows", op.out),
               RowsParams{op.out.rows, op.out.cols, op.table.stride, op.out.stride},
               {in(op.table), in(op.index), out(op.out)});
}

void launch_op(Queue& queue, const ops::GatherRowsBackward& op) {
  queue.launch(over_rows("copy.h", "gather_rows_backward", op.grad_out),
               RowsParams{op.grad_out.rows, op.grad_out.cols, op.grad_out.stride, op.grad_table.stride},
               {in(op.grad_out), in(op.index), out(op.grad_table)});
}

void launch_op(Queue& queue, const ops::SumRows& op) {
  queue.launch(over_vecs("copy.h", "sum_rows", op.out),
               RowsParams{op.out.rows, op.out.cols, op.from.stride, op.out.stride},
               {in(op.from), in(op.starts), in(op.members), out(op.out)});
}

}  // namespace temper::gpu
