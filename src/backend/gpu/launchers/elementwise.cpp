#include "backend/gpu/kernels/params.h"
#include "backend/gpu/launchers/grids.h"
#include "backend/gpu/launchers/lora.h"

namespace temper::gpu {
namespace {

template <class Op>
Dispatch over_gate(std::string_view function, const Op& op) {
  Dispatch dispatch = over_vecs(KernelFile::kSwiGlu, function, op.gate);
  dispatch.kernel.constants = {{"ACTIVATION", static_cast<int>(op.activation)}};
  return dispatch;
}

}  // namespace

void launch_sum_of_slices(Queue& queue, const ops::Copy& op, int64_t slices, float scale) {
  Dispatch dispatch = over_vecs(KernelFile::kRows, "copy_rows", op.to);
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
  queue.launch(over_vecs(KernelFile::kRows, "clear_rows", op.out),
               RowsParams{op.out.rows, op.out.cols, 0, op.out.stride}, {out(op.out)});
}

void launch_op(Queue& queue, const ops::GatherRows& op) {
  if (is_quantized(op.table.type)) return launch_gather_quantized(queue, op);
  queue.launch(over_vecs(KernelFile::kRows, "gather_rows", op.out),
               RowsParams{op.out.rows, op.out.cols, op.table.stride, op.out.stride},
               {in(op.table), in(op.index), out(op.out)});
}

void launch_op(Queue& queue, const ops::GatherRowsBackward& op) {
  queue.launch(over_rows(KernelFile::kRows, "gather_rows_backward", op.grad_out),
               RowsParams{op.grad_out.rows, op.grad_out.cols, op.grad_out.stride, op.grad_table.stride},
               {in(op.grad_out), in(op.index), out(op.grad_table)});
}

void launch_op(Queue& queue, const ops::RmsNorm& op) {
  const NormParams params{.x_stride = op.x.stride,
                          .addend_stride = op.residual.stride,
                          .sum_stride = op.sum.stride,
                          .out_stride = op.out.stride,
                          .width = static_cast<int>(op.x.cols),
                          .has_addend = static_cast<bool>(op.residual),
                          .epsilon = op.epsilon};
  queue.launch(
      over_rows(KernelFile::kRmsNorm, "rms_norm", op.x), params,
      {in(op.x), in(either(op.residual, op.x)), in(op.weight), out(either(op.sum, op.out)), out(op.out)});
}

void launch_op(Queue& queue, const ops::RmsNormBackward& op) {
  const NormParams params{.addend_stride = op.grad_sum.stride,
                          .sum_stride = op.sum.stride,
                          .grad_out_stride = op.grad_out.stride,
                          .out_stride = op.grad_x.stride,
                          .width = static_cast<int>(op.sum.cols),
                          .has_addend = static_cast<bool>(op.grad_sum),
                          .epsilon = op.epsilon};
  queue.launch(over_rows(KernelFile::kRmsNorm, "rms_norm_backward", op.sum), params,
               {in(op.sum), in(op.weight), in(op.grad_out), in(either(op.grad_sum, op.sum)), out(op.grad_x)});
}

void launch_op(Queue& queue, const ops::Rope& op) {
  const int pairs = static_cast<int>(op.table.cols / 2);
  const bool adjacent = op.pairing == ops::Pairing::kAdjacent;
  const bool aligned = op.head_size % 8 == 0 && (adjacent || pairs % 8 == 0);
  const RopeParams params{.rows = op.x.rows,
                          .x_stride = op.x.stride,
                          .table_stride = op.table.stride,
                          .heads = static_cast<int>(op.x.cols / op.head_size),
                          .head_size = static_cast<int>(op.head_size),
                          .pairs = pairs,
                          .vec_size = (aligned ? 8 : 4) / (adjacent ? 2 : 1),
                          .adjacent = adjacent,
                          .sign = op.inverse ? -1.0F : 1.0F};
  queue.launch(
      over_threads(KernelFile::kRope, "rope", op.x.rows * params.heads * ceil_div(pairs, params.vec_size)),
      params, {out(op.x), in(op.table), in(op.positions)});
}

void launch_op(Queue& queue, const ops::SwiGlu& op) {
  if (op.out_lora.a) return launch_with_lora(queue, op);
  queue.launch(over_gate("swiglu", op),
               SwiGluParams{op.gate.rows, op.gate.cols, op.gate.stride, op.up.stride, op.out.stride},
               {in(op.gate), in(op.up), out(op.out)});
}

// Metal assumes that a kernel's buffers do not overlap, so the kernel works in place, with one for each pair.
void launch_op(Queue& queue, const ops::SwiGluBackward& op) {
  for (const ops::Copy& copy : {ops::Copy{op.gate, op.grad_gate}, ops::Copy{op.up, op.grad_up}}) {
    if (copy.from.buffer != copy.to.buffer || copy.from.offset != copy.to.offset) launch_op(queue, copy);
  }
  if (op.out_lora.grad_down) return launch_with_lora(queue, op);
  queue.launch(
      over_gate("swiglu_backward", op),
      SwiGluParams{op.gate.rows, op.gate.cols, op.grad_gate.stride, op.grad_up.stride, op.grad_out.stride},
      {out(op.grad_gate), out(op.grad_up), in(op.grad_out)});
}

void launch_op(Queue& queue, const ops::CrossEntropy& op) {
  const CrossEntropyParams params{op.logits.stride, static_cast<int>(op.logits.cols),
                                  static_cast<bool>(op.gradient_scales), op.soft_cap};
  Dispatch dispatch = over_rows(KernelFile::kCrossEntropy, "cross_entropy", op.logits);
  // A row of 128256 logits fits in one unit of an H100, if a single group has the unit to itself. A batch is
  // 64 bytes for each thread, and the reduction needs a little room too.
  const int64_t batches = (queue.chip().group_memory - kKiB) / (64 * kKiB);
  const bool whole_unit =
      queue.chip().family == Family::kNvidia && batches > 0 && dispatch.kernel.threads == kThreads;
  if (whole_unit) dispatch.kernel.threads = 1024;
  dispatch.kernel.constants = {{"KEPT", whole_unit ? batches : 1}, {"SOFT_CAP", op.soft_cap > 0}};
  queue.launch(dispatch, params,
               {out(op.logits), in(op.labels), in(either(op.gradient_scales, op.losses)), out(op.losses)});
}

}  // namespace temper::gpu
