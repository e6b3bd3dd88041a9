#include "backend/gpu/kernels/cached_attention.h"

#include <algorithm>
#include <bit>

#include "backend/gpu/launchers/launcher.h"
#include "backend/gpu/shapes.h"

namespace temper::gpu {
namespace {

// kernels/cached_attention.h says what tiles, steps and splits are.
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

struct CachedShape {
  int step, buffers, tile_rows;
  bool holds_queries;
};

CachedShape cached_shape(const Queue& queue, int64_t head_tiles, int64_t heads_per_kv_head) {
  const Chip& chip = queue.chip;
  const int step = keys_in_step(chip, head_tiles);
  const bool fits = cached_group_bytes(step, head_tiles) <= chip.group_memory;
  if (chip.family != Family::kApple) return {step, fits ? 2 : 1, 16, fits};
  // Apple's copies overlap nothing, so a second buffer would only keep other groups off the core. Before the
  // M5, each of a tile's rows costs multiply-adds.
  const bool is_low = heads_per_kv_head <= 8 && has_low_tiles(chip) && !queue.plain_tiles;
  return {step, 1, is_low ? 8 : 16, fits};
}

// `groups` is what one split of every query takes.
int64_t split_count(int64_t units, int64_t groups) {
  const int64_t filling = kGroupsPerUnit * units / groups;
  const int64_t splits = std::max(filling, std::min(kSpareSplits, kSpareSplits * filling));
  return static_cast<int64_t>(
      std::bit_floor(static_cast<uint64_t>(std::clamp<int64_t>(splits, 1, kMaxSplits))));
}

}  // namespace

void launch_op(Queue& queue, const ops::CachedAttention& op) {
  const int64_t queries = op.q.rows;
  const int64_t heads_per_kv_head = op.heads() / op.kv_heads();
  const int64_t tiles = op.kv_heads() * ceil_div(heads_per_kv_head, 16);
  const int64_t head_tiles = ceil_div(op.head_size, 16);
  const CachedShape shape = cached_shape(queue, head_tiles, heads_per_kv_head);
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
  const KernelSpec kernel{"cached_attention.h",
                          "cached_attention",
                          kCachedWaves * queue.chip.wave,
                          {{"HEAD_SIZE", op.head_size},
                           {"STEP", shape.step},
                           {"BUFFERS", shape.buffers},
                           {"HOLDS_QUERIES", shape.holds_queries},
                           {"TILE_ROWS", shape.tile_rows},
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
