#include <algorithm>
#include <bit>

#include "backend/gpu/kernels/attention.h"
#include "backend/gpu/kernels/cached_attention.h"
#include "backend/gpu/kernels/sinks.h"
#include "backend/gpu/launchers/launcher.h"
#include "backend/gpu/shapes.h"

namespace temper::gpu {
namespace {

Dispatch dispatch_for(const Queue& queue, const ops::Attention& op, AttentionPass pass,
                      std::string_view function) {
  const AttentionShape shape = attention_shape(queue.chip, pass, op.head_size, queue.plain_tiles);
  const Tensor& owned = pass == AttentionPass::kGradKV ? op.k : op.q;
  // Each slice of the results finds the scores again, and in the backward pass their gradient too.
  const int64_t slices = ceil_div(op.head_size, int64_t{16} * shape.out_tiles);
  const int64_t products = owned_matrices(pass) * slices + (pass == AttentionPass::kGradKV ? 2 : 1);
  const int64_t keys = op.most_keys > 0 ? op.most_keys : op.k.rows;
  return {{pass == AttentionPass::kForward ? "attention.h" : "attention_backward.h",
           shape.paired ? "attention_grad_kv_paired" : function,
           shape.waves * queue.chip.wave,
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

// The keys' gradient is split by query heads until it has this many waves for each unit.
constexpr int64_t kSplitWavesPerUnit = 16;
constexpr int64_t kMaxHeadSplits = 4;

// For CachedAttention. kernels/cached_attention.h says what tiles, steps and splits are.
constexpr int kCachedWaves = 4;
constexpr int kMergeThreads = 128;
constexpr int64_t kMaxSplits = int64_t{32} * kSplitsPerSharer;
constexpr int64_t kGroupsPerUnit = 2;
// Where the queries alone fill the chip, these splits still keep a long one from running on by itself.
constexpr int64_t kSpareSplits = 8;
constexpr int64_t kStepsOfSpareSplit = 4;  // at least

// With the queries, and keys and values in a buffer each.
int64_t cached_group_bytes(int step, int64_t head_tiles) {
  return (16 + 2 * step) * (16 * head_tiles + 8) * 2 + int64_t{step} * 64;
}

// The longest that leaves room for a second group, or else the shortest.
int keys_in_step(const Chip& chip, int64_t head_tiles) {
  int step = 16 * kCachedWaves;
  const int64_t room = std::max(chip.group_memory / 2, 32 * kKiB);
  while (step > 16 && cached_group_bytes(step, head_tiles) > room) step /= 2;
  return step;
}

// `groups` is what one split of every query takes.
int64_t split_count(int64_t units, int64_t groups) {
  const int64_t filling = kGroupsPerUnit * units / groups;
  const int64_t splits = std::max(filling, std::min(kSpareSplits, kSpareSplits * filling));
  return static_cast<int64_t>(
      std::bit_floor(static_cast<uint64_t>(std::clamp<int64_t>(splits, 1, kMaxSplits))));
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
  Dispatch of_keys = dispatch_for(queue, forward, AttentionPass::kGradKV, "attention_grad_kv");
  const int64_t most_waves = kSplitWavesPerUnit * queue.chip.compute_units;
  const int64_t most_groups = most_waves * queue.chip.wave / of_keys.kernel.threads;
  const int64_t most_splits =
      std::clamp<int64_t>(most_groups / (of_keys.grid.x * of_keys.grid.z), 1, kMaxHeadSplits);
  params.heads_in_split = static_cast<int>(ceil_div(params.heads_per_kv_head, most_splits));
  const int64_t splits = of_keys.grid.y = ceil_div(params.heads_per_kv_head, params.heads_in_split);

  // One block holds delta, and the splits' parts of grad_k and of grad_v. In no shape has a wave over 16 keys
  // to itself.
  const int64_t part_values =
      params.heads_per_kv_head == 1 ? 0 : 16 * most_waves * round_up(forward.head_size, kRowAlignment);
  const int64_t delta_floats = forward.heads() * forward.log_sum_exp.stride;
  const Tensor delta = queue.scratch(DType::kF32, 1, delta_floats + part_values);
  const auto parts_of = [&](const Tensor& grad, int64_t index) {
    if (splits == 1) return grad;
    return Tensor{delta.buffer, delta.offset + 4 * delta_floats + 2 * index * part_values,
                  grad.type,    grad.rows,
                  grad.cols,    round_up(grad.cols, kRowAlignment)};
  };
  const Tensor of_k = parts_of(op.grad_k, 0), of_v = parts_of(op.grad_v, 1);
  params.grad_k_stride = of_k.stride;
  params.grad_v_stride = of_v.stride;

  queue.launch(dispatch_for(queue, forward, AttentionPass::kGradQ, "attention_grad_q"), params,
               {in(forward.q), in(forward.k), in(forward.v), in(forward.key_begin), in(forward.key_end),
                in(forward.out), in(forward.log_sum_exp), in(op.grad_out), out(delta), out(op.grad_q)});
  queue.launch(of_keys, params,
               {in(forward.q), in(forward.k), in(forward.v), in(forward.key_begin), in(forward.key_end),
                in(forward.log_sum_exp), in(op.grad_out), in(delta), out(of_k), out(of_v)});
  launch_sum_of_slices(queue, {of_k, op.grad_k}, splits > 1 ? splits : 0, 1);
  launch_sum_of_slices(queue, {of_v, op.grad_v}, splits > 1 ? splits : 0, 1);
}

void launch_op(Queue& queue, const ops::AddSinks& op) {
  queue.launch(over_threads("sinks.h", "add_sinks", op.out.rows * op.sinks.cols),
               SinksParams{op.out.rows, op.out.stride, op.log_sum_exp.stride, static_cast<int>(op.sinks.cols),
                           static_cast<int>(op.head_size())},
               {out(op.out), out(op.log_sum_exp), in(op.sinks)});
}

void launch_op(Queue& queue, const ops::CachedAttention& op) {
  const int64_t queries = op.q.rows;
  const int64_t heads_per_kv_head = op.heads() / op.kv_heads();
  const int64_t tiles = op.kv_heads() * ceil_div(heads_per_kv_head, 16);
  const int64_t head_tiles = ceil_div(op.head_size, 16);
  const int step = keys_in_step(queue.chip, head_tiles);
  const int64_t units = queue.chip.compute_units;
  const int64_t splits = split_count(units, queries * tiles);

  // At least queries * splits wherever that is above 1, in a form that never grows as the queries get fewer.
  const int64_t results =
      op.heads() * std::min(queries * kMaxSplits, ceil_div(kSpareSplits * kGroupsPerUnit * units, tiles));
  const int64_t width = round_up(op.head_size, 4);
  const SplitParams split{.out_stride = op.out.stride,
                          .totals_start = results * width,
                          .used_start = results * (width + 1),
                          .heads = static_cast<int>(op.heads()),
                          .head_size = static_cast<int>(op.head_size),
                          .width = static_cast<int>(width),
                          .splits = static_cast<int>(splits),
                          .sharers = static_cast<int>(ceil_div(splits, kSplitsPerSharer))};
  const Tensor partials = queue.scratch(DType::kF32, 1, split.used_start + queries);

  const CachedAttentionParams params{
      .split = split,
      .q_stride = op.q.stride,
      .keys_stride = op.keys.stride,
      .values_stride = op.values.stride,
      .heads_per_kv_head = static_cast<int>(heads_per_kv_head),
      .least_steps =
          static_cast<int>(std::min(ceil_div(kGroupsPerUnit * queries * tiles, units), kStepsOfSpareSplit)),
      .has_sinks = static_cast<bool>(op.sinks),
      .scale = op.scale,
      .soft_cap = op.soft_cap};
  const KernelSpec kernel{
      "cached_attention.h",
      "cached_attention",
      kCachedWaves * queue.chip.wave,
      {{"HEAD_SIZE", op.head_size},
       {"STEP", step},
       {"BUFFERS", cached_group_bytes(step, head_tiles) <= queue.chip.group_memory ? 2 : 1},
       {"OUT_TILES", ceil_div(head_tiles, kCachedWaves)},
       {"USED_ROWS", heads_per_kv_head <= 8 ? 8 : 16},
       {"SOFT_CAP", op.soft_cap > 0}}};
  // Queries whose ranges are not known are taken to share the cache.
  const int64_t keys = op.most_keys > 0 ? queries * op.most_keys : op.keys.rows;
  queue.launch({kernel, {tiles, queries, splits}, 64 * keys * tiles * op.head_size}, params,
               {in(op.q), in(op.keys), in(op.values), in(op.key_begin), in(op.key_end),
                in(floats_or_unread(op.sinks, op.key_end)), out(op.out), out(partials)});

  const int64_t merging = splits > 1 ? op.heads() * width / 4 * split.sharers : 0;
  queue.launch({{"merge_splits.h", "merge_splits", kMergeThreads},
                {ceil_div(merging, kMergeThreads), queries},
                64 * queries * merging},
               split, {in(partials), out(op.out)});
}

}  // namespace temper::gpu
