#include "backend/gpu/kernels/attention.h"
#include "backend/gpu/launchers/launcher.h"
#include "backend/gpu/shapes.h"
#include "base/integers.h"

namespace temper::gpu {
namespace {

Dispatch dispatch_for(const Queue& queue, const ops::Attention& op, AttentionPass pass,
                      std::string_view function) {
  const AttentionShape shape = attention_shape(queue.chip(), pass, op.head_size, queue.plain_tiles());
  const Tensor& owned = pass == AttentionPass::kGradKV ? op.k : op.q;
  // Each slice of the results finds the scores again, and in the backward pass their gradient too.
  const int64_t slices = ceil_div(op.head_size, int64_t{16} * shape.out_tiles);
  const int64_t products = owned_matrices(pass) * slices + (pass == AttentionPass::kGradKV ? 2 : 1);
  const int64_t keys = op.most_keys > 0 ? op.most_keys : op.k.rows;
  return {{pass == AttentionPass::kForward ? "attention.h" : "attention_backward.h",
           function,
           shape.waves * queue.chip().wave,
           {{"HEAD_SIZE", op.head_size},
            {"STEP", shape.step},
            {"STAGES", shape.stages},
            {"OUT_TILES", shape.out_tiles},
            {"OWNED", owned_matrices(pass)},
            {"HELD_TILES", shape.held_tiles},
            {"SPILLED_TILES", shape.spilled_tiles},
            {"SOFT_CAP", op.soft_cap > 0}}},
          {ceil_div(owned.rows, int64_t{16} * shape.waves) * (owned.cols / op.head_size), 1, slices},
          products * op.q.rows * keys * op.q.cols};
}

AttentionPassParams params_of(const ops::Attention& op) {
  return {.q_stride = op.q.stride,
          .k_stride = op.k.stride,
          .v_stride = op.v.stride,
          .out_stride = op.out.stride,
          .statistics_stride = op.log_sum_exp.stride,
          .queries = static_cast<int>(op.q.rows),
          .keys = static_cast<int>(op.k.rows),
          .kv_heads = static_cast<int>(op.kv_heads()),
          .heads_per_kv_head = static_cast<int>(op.heads() / op.kv_heads()),
          .scale = op.scale,
          .soft_cap = op.soft_cap};
}

}  // namespace

void launch_op(Queue& queue, const ops::Attention& op) {
  queue.launch(
      dispatch_for(queue, op, AttentionPass::kForward, "attention"), params_of(op),
      {in(op.q), in(op.k), in(op.v), in(op.key_begin), in(op.key_end), out(op.out), out(op.log_sum_exp)});
}

void launch_op(Queue& queue, const ops::AttentionBackward& op) {
  const ops::Attention& forward = op.forward;
  AttentionPassParams params = params_of(forward);
  params.grad_out_stride = op.grad_out.stride;
  params.grad_q_stride = op.grad_q.stride;
  params.grad_k_stride = op.grad_k.stride;
  params.grad_v_stride = op.grad_v.stride;
  const Tensor delta = queue.scratch(DType::kF32, forward.heads(), forward.log_sum_exp.stride);
  queue.launch(dispatch_for(queue, forward, AttentionPass::kGradQ, "attention_grad_q"), params,
               {in(forward.q), in(forward.k), in(forward.v), in(forward.key_begin), in(forward.key_end),
                in(forward.out), in(forward.log_sum_exp), in(op.grad_out), out(delta), out(op.grad_q)});
  queue.launch(dispatch_for(queue, forward, AttentionPass::kGradKV, "attention_grad_kv"), params,
               {in(forward.q), in(forward.k), in(forward.v), in(forward.key_begin), in(forward.key_end),
                in(forward.log_sum_exp), in(op.grad_out), in(delta), out(op.grad_k), out(op.grad_v)});
}

}  // namespace temper::gpu
