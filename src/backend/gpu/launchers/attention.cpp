#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "backend/gpu/compile/tuner.h"
#include "backend/gpu/kernels/attention.h"
#include "backend/gpu/kernels/sinks.h"
#include "backend/gpu/launchers/launcher.h"
#include "backend/gpu/shapes.h"

namespace temper::gpu {
namespace {

// The keys' gradient is split by query heads until it has this many waves for each unit.
constexpr int64_t kSplitWavesPerUnit = 16;
constexpr int64_t kMaxHeadSplits = 4;
constexpr int64_t kLeastTunedHead = 64;

Dispatch dispatch_for(const Chip& chip, const ops::Attention& op, AttentionPass pass,
                      const AttentionShape& shape) {
  constexpr std::string_view kFunctions[]{"attention", "attention_grad_q", "attention_grad_kv"};
  const Tensor& owned = pass == AttentionPass::kGradKV ? op.k : op.q;
  // Each slice of the results finds the scores again, and in the backward pass their gradient too.
  const int64_t slices = ceil_div(op.head_size, int64_t{16} * shape.out_tiles);
  const int64_t products = owned_matrices(pass) * slices + (pass == AttentionPass::kGradKV ? 2 : 1);
  const int64_t keys = op.most_keys > 0 ? op.most_keys : op.k.rows;
  return {{pass == AttentionPass::kForward ? "attention.h" : "attention_backward.h",
           shape.paired ? "attention_grad_kv_paired" : kFunctions[static_cast<int>(pass)],
           shape.waves * chip.wave,
           {{"HEAD_SIZE", op.head_size},
            {"STEP", shape.step},
            {"STAGES", shape.stages},
            {"BUFFERS", shape.buffers},
            {"OUT_TILES", shape.out_tiles},
            {"OWNED", owned_matrices(pass)},
            {"HELD_TILES", shape.held_tiles},
            {"SPILLED_TILES", shape.spilled_tiles},
            {"ROW_TILES", shape.row_tiles},
            {"PAIRED", shape.paired},
            {"WARPGROUPS", shape.on_warpgroups},
            {"LATE_SECOND", shape.late_second},
            {"TILE_ROWS", shape.tile_rows},
            {"VIA_REGISTERS", shape.via_registers},
            {"PAIRED_COPIES", shape.paired_copies},
            {"SOFT_CAP", op.soft_cap > 0}}},
          {ceil_div(owned.rows, shape.owned_rows()) * (owned.cols / op.head_size), 1, slices},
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

AttentionPassParams params_of(const ops::AttentionBackward& op) {
  AttentionPassParams params = params_of(op.forward);
  params.grad_out_stride = op.grad_out.stride;
  params.grad_q_stride = op.grad_q.stride;
  params.grad_k_stride = op.grad_k.stride;
  params.grad_v_stride = op.grad_v.stride;
  return params;
}

void launch_forward(Queue& queue, const ops::Attention& op, const AttentionShape& shape) {
  queue.launch(
      dispatch_for(queue.chip, op, AttentionPass::kForward, shape), params_of(op),
      {in(op.q), in(op.k), in(op.v), in(op.key_begin), in(op.key_end), out(op.out), out(op.log_sum_exp)});
}

void launch_grad_q(Queue& queue, const ops::AttentionBackward& op, const Tensor& delta,
                   const AttentionShape& shape) {
  const ops::Attention& forward = op.forward;
  queue.launch(dispatch_for(queue.chip, forward, AttentionPass::kGradQ, shape), params_of(op),
               {in(forward.q), in(forward.k), in(forward.v), in(forward.key_begin), in(forward.key_end),
                in(forward.out), in(forward.log_sum_exp), in(op.grad_out), out(delta), out(op.grad_q)});
}

// Each split of a KV head's query heads has gradients of its own, under those of the split before.
void launch_grad_kv(Queue& queue, const ops::AttentionBackward& op, const Tensor& delta,
                    const AttentionShape& shape, int64_t heads_in_split) {
  const ops::Attention& forward = op.forward;
  AttentionPassParams params = params_of(op);
  params.heads_in_split = static_cast<int>(heads_in_split);
  Dispatch dispatch = dispatch_for(queue.chip, forward, AttentionPass::kGradKV, shape);
  dispatch.grid.y = ceil_div(params.heads_per_kv_head, heads_in_split);
  queue.launch(dispatch, params,
               {in(forward.q), in(forward.k), in(forward.v), in(forward.key_begin), in(forward.key_end),
                in(forward.log_sum_exp), in(op.grad_out), in(delta), out(op.grad_k), out(op.grad_v)});
}

// Causal rows of 1,024 tokens, with as many heads as give each compute unit 512 rows, or as fit.
void launch_timed_pass(Queue& queue, Problem& problem, AttentionPass pass, int64_t head_size,
                       const AttentionShape& shape) {
  constexpr int64_t kTokens = 1024;
  const int64_t heads = std::clamp<int64_t>(queue.chip.compute_units / 2, 2, 8192 / head_size);
  std::vector<int32_t> ends(kTokens);
  std::iota(ends.begin(), ends.end(), 1);
  const Tensor rows = problem.input(DType::kBF16, kTokens, heads * head_size);
  const Tensor statistics = problem.input(DType::kF32, heads, kTokens);
  const auto result_like = [&](const Tensor& like) {
    return problem.output(like.type, like.rows, like.cols);
  };
  ops::AttentionBackward op;
  ops::Attention& forward = op.forward;
  forward.q = forward.k = forward.v = forward.out = op.grad_out = rows;
  forward.key_begin = problem.integers(std::vector<int32_t>(kTokens));
  forward.key_end = problem.integers(ends);
  forward.log_sum_exp = statistics;
  forward.head_size = head_size;
  forward.scale = 1.0F / static_cast<float>(head_size);
  if (pass == AttentionPass::kForward) {
    forward.out = result_like(rows);
    forward.log_sum_exp = result_like(statistics);
    launch_forward(queue, forward, shape);
  } else if (pass == AttentionPass::kGradQ) {
    op.grad_q = result_like(rows);
    launch_grad_q(queue, op, result_like(statistics), shape);
  } else {
    op.grad_k = result_like(rows);
    op.grad_v = result_like(rows);
    launch_grad_kv(queue, op, statistics, shape, 1);
  }
}

std::string name_of_contest(AttentionPass pass, int64_t head_size) {
  return fmt::format("attention {} {}", static_cast<int>(pass), head_size);
}

Contest contest_of_pass(const Chip& chip, AttentionPass pass, int64_t head_size) {
  const std::vector<AttentionShape> shapes = attention_shapes(chip, pass, head_size, false);
  return {name_of_contest(pass, head_size), shapes.size(), [=](Queue& queue, Problem& problem, size_t index) {
            launch_timed_pass(queue, problem, pass, head_size, shapes[index]);
          }};
}

// The choice holds for any number of tokens, and so the self-check's small cases run the chosen shape too.
AttentionShape choose_shape(const Queue& queue, AttentionPass pass, int64_t head_size) {
  using enum AttentionPass;
  const std::vector<AttentionShape> shapes = attention_shapes(queue.chip, pass, head_size, queue.plain_tiles);
  if (const auto forced = forced_shape(queue, "TEMPER_ATTENTION_SHAPE", shapes.size()))
    return shapes[*forced];
  if (shapes.size() == 1 || queue.gpu == nullptr || head_size < kLeastTunedHead) return shapes[0];
  return shapes[tuned_shape(*queue.gpu, name_of_contest(pass, head_size), [&] {
    const auto contest = [&](AttentionPass each) { return contest_of_pass(queue.chip, each, head_size); };
    return pass == kForward ? std::vector{contest(kForward)} : std::vector{contest(kGradQ), contest(kGradKV)};
  })];
}

}  // namespace

void launch_op(Queue& queue, const ops::Attention& op) {
  launch_forward(queue, op, choose_shape(queue, AttentionPass::kForward, op.head_size));
}

void launch_op(Queue& queue, const ops::AttentionBackward& op) {
  const ops::Attention& forward = op.forward;
  const int64_t heads_per_kv_head = forward.heads() / forward.kv_heads();
  // The splits follow the default shape, so that the result does not depend on the tuner's choice.
  const Dispatch of_keys = dispatch_for(
      queue.chip, forward, AttentionPass::kGradKV,
      attention_shapes(queue.chip, AttentionPass::kGradKV, forward.head_size, queue.plain_tiles).front());
  const int64_t most_waves = kSplitWavesPerUnit * queue.chip.compute_units;
  const int64_t most_groups = most_waves * queue.chip.wave / of_keys.kernel.threads;
  const int64_t most_splits =
      std::clamp<int64_t>(most_groups / (of_keys.grid.x * of_keys.grid.z), 1, kMaxHeadSplits);
  const int64_t heads_in_split = ceil_div(heads_per_kv_head, most_splits);
  const int64_t splits = ceil_div(heads_per_kv_head, heads_in_split);

  // One block holds delta, and the splits' parts of grad_k and of grad_v. In no shape has a wave over 16 keys
  // to itself.
  const int64_t part_values =
      heads_per_kv_head == 1 ? 0 : 16 * most_waves * round_up(forward.head_size, kRowAlignment);
  const int64_t delta_floats = forward.heads() * forward.log_sum_exp.stride;
  const Tensor delta = queue.scratch(DType::kF32, 1, delta_floats + part_values);
  const auto parts_of = [&](const Tensor& grad, int64_t index) {
    if (splits == 1) return grad;
    return Tensor{delta.buffer, delta.offset + 4 * delta_floats + 2 * index * part_values,
                  grad.type,    grad.rows,
                  grad.cols,    round_up(grad.cols, kRowAlignment)};
  };
  ops::AttentionBackward in_parts = op;
  in_parts.grad_k = parts_of(op.grad_k, 0);
  in_parts.grad_v = parts_of(op.grad_v, 1);

  launch_grad_q(queue, op, delta, choose_shape(queue, AttentionPass::kGradQ, forward.head_size));
  launch_grad_kv(queue, in_parts, delta, choose_shape(queue, AttentionPass::kGradKV, forward.head_size),
                 heads_in_split);
  launch_sum_of_slices(queue, {in_parts.grad_k, op.grad_k}, splits > 1 ? splits : 0, 1);
  launch_sum_of_slices(queue, {in_parts.grad_v, op.grad_v}, splits > 1 ? splits : 0, 1);
}

void launch_op(Queue& queue, const ops::AddSinks& op) {
  queue.launch(over_threads("sinks.h", "add_sinks", op.out.rows * op.sinks.cols),
               SinksParams{op.out.rows, op.out.stride, op.log_sum_exp.stride, static_cast<int>(op.sinks.cols),
                           static_cast<int>(op.head_size())},
               {out(op.out), out(op.log_sum_exp), in(op.sinks)});
}

}  // namespace temper::gpu
