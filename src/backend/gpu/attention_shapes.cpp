#include <algorithm>
#include <optional>

#include "backend/gpu/shapes.h"
#include "base/integers.h"

namespace temper::gpu {
namespace {

using enum AttentionPass;

constexpr int64_t kLargestSharingHead = 256;

// What a shape starts from, and must keep within.
struct Plan {
  int waves = 4;  // with rows of their own
  int step = 32;  // at most
  int stages = 1;
  int row_tiles = 1;
  int tile_rows = 16;
  bool paired = false;
  bool via_registers = false;
  bool paired_copies = false;
  int registers = 0;         // that a lane can give to tiles
  int64_t room = 32 * kKiB;  // group memory that leaves enough for other groups
  bool rereads = false;      // whether reading owned rows again costs less than finding the scores again
};

int operand_registers(const Chip& chip, int tile_rows, bool plain_tiles) {
  // On gfx11, both halves of a wave hold the whole of an operand.
  if (plain_tiles || chip.target.starts_with("gfx11")) return 8;
  const bool has_floats = chip.family == Family::kApple && has_low_tiles(chip);
  return (has_floats ? 16 : 8) * tile_rows / chip.wave;
}

AttentionShape shape_within(const Plan& plan, const Chip& chip, AttentionPass pass, int64_t head_size,
                            bool plain_tiles) {
  const int head_tiles = static_cast<int>(ceil_div(head_size, 16));
  // The backward kernels own two matrices and hold two sets of scores, and one of them has two results.
  const int owned = owned_matrices(pass);
  const int results = pass == kGradKV ? 2 : 1;
  const int sharers = plan.paired ? 2 : 1;
  AttentionShape shape{.waves = plan.waves * sharers,
                       .step = plan.step,
                       .stages = plan.stages,
                       .out_tiles = head_tiles,
                       .held_tiles = head_tiles,
                       .spilled_tiles = 0,
                       .row_tiles = plan.row_tiles,
                       .paired = plan.paired,
                       .tile_rows = plan.tile_rows,
                       .via_registers = plan.via_registers,
                       .paired_copies = plan.paired_copies ? results : 0};

  const auto too_many_registers = [&](int held_tiles) {
    const int64_t rows = shape.paired_copies > 0 ? 2 : 1;
    const int64_t pending =
        8 * rows * ceil_div(shape.step / rows * 2 * head_tiles, int64_t{shape.waves} * chip.wave);
    const int operands = owned / sharers * held_tiles * operand_registers(chip, shape.tile_rows, plain_tiles);
    const int sums =
        (results / sharers * shape.out_tiles + owned * shape.step / 16) * 16 * shape.tile_rows / chip.wave;
    return shape.row_tiles * (operands + sums) + (shape.via_registers ? pending : 0) > plan.registers;
  };
  // For each streamed row: its padded heads of bf16, two floats, and the scores that are handed over. For
  // each owned row: its spilled tiles, padded.
  const auto group_bytes = [&](int spilled_tiles) {
    const int heads = shape.buffers + (owned - 1) * shape.paired_copies;
    return int64_t{shape.stages} * shape.step * (heads * (16 * head_tiles + 8) * 2 + 8) +
           (shape.paired ? 4 * shape.owned_rows() * shape.step : 0) +
           owned * (spilled_tiles > 0 ? shape.owned_rows() * (16 * spilled_tiles + 8) * 2 : 16);
  };
  // Give up first what costs least: long steps, then owned rows in registers while group memory has room for
  // them, then whole heads in one group, then the other owned rows.
  if (too_many_registers(head_tiles)) shape.step = std::min(shape.step, 32);
  if (too_many_registers(plan.rereads ? 1 : head_tiles)) shape.step = 16;
  // The largest heads take all the group memory that there is, and leave none for a second group.
  const bool is_wide = head_size > kLargestSharingHead;
  if (is_wide) shape.stages = 1;
  const int64_t room = is_wide ? chip.group_memory : plan.room;
  if (!is_wide && shape.stages == 1 && group_bytes(0) > room) shape.step = 16;
  if (is_wide && group_bytes(0) > chip.group_memory) shape.buffers = 1;
  while (too_many_registers(shape.held_tiles) && shape.held_tiles > 1 &&
         group_bytes(shape.spilled_tiles + 1) <= room) {
    --shape.held_tiles;
    ++shape.spilled_tiles;
  }
  while (too_many_registers(plan.rereads ? 1 : shape.held_tiles) && shape.out_tiles > 4)
    shape.out_tiles = (shape.out_tiles + 1) / 2;
  while (too_many_registers(shape.held_tiles) && shape.held_tiles > 1) --shape.held_tiles;
  while (group_bytes(shape.spilled_tiles) > chip.group_memory && shape.step > 16) shape.step /= 2;
  return shape;
}

// Before the M5, products run on the ordinary multipliers, and a core needs many waves. So a wave has 8 rows,
// in the 128 registers of an M1, and a group about 10 KB. Later chips deal out registers as they are needed.
std::vector<Plan> apple_plans(const Chip& chip, AttentionPass pass, int64_t head_size) {
  const bool is_wide = head_size > kLargestSharingHead;
  Plan plan{.paired = pass == kGradKV && head_size > 64 && !is_wide, .registers = 160, .rereads = true};
  if (!has_low_tiles(chip)) {
    Plan early = plan;
    early.via_registers = true;
    early.registers = 192;
    return {plan, early};
  }
  Plan low = plan;
  low.tile_rows = 8;
  Plan early = low;
  low.registers = 104;
  low.room = 12 * kKiB;
  early.via_registers = true;
  plan.waves = 2;
  if (pass == kForward) early.room = plan.room = low.room;
  return {low, early, plan};
}

// Rows wait in registers. On CDNA, every four waves may take half of the 64 KB, and half of a SIMD's
// registers.
std::vector<Plan> amd_plans(const Chip& chip, AttentionPass pass, int64_t head_size) {
  const bool is_cdna = chip.family == Family::kCdna;
  Plan plan{.paired = pass == kGradKV && head_size > (is_cdna ? 128 : 64),
            .via_registers = true,
            .paired_copies = true,
            .registers = is_cdna ? 160 : 176,
            .rereads = !is_cdna && head_size > 128};
  // With longer steps, hipRTC 6.3 spills the queries' gradient on gfx1100.
  if (pass == kGradQ && chip.target.starts_with("gfx11")) plan.step = 16;
  if (plan.paired) plan.room = 48 * kKiB;
  // The forward pass has registers for 128 rows in a group. On CDNA, two tiles of them in a wave halve its
  // reads.
  const bool is_tall = pass == kForward && head_size <= 128;
  if (is_tall) plan.waves = 8;
  Plan other = plan;
  if (is_tall && is_cdna) {
    plan.waves = 4;
    plan.row_tiles = 2;
  } else {
    other.paired_copies = false;
  }
  return {plan, other};
}

Plan usual_plan(const Chip& chip, int64_t head_size, bool plain_tiles) {
  if (plain_tiles) return {.step = 16, .registers = 112};
  if (chip.family == Family::kNvidia)
    return {.step = head_size <= 64 ? 64 : 32, .stages = 2, .registers = 224};
  return {.step = chip.target.starts_with("gfx11") ? 16 : 32,
          .registers = chip.family == Family::kCdna ? 160 : 144};
}

// Fewer waves share each streamed row among fewer owned ones, but that is better than reading those again.
AttentionShape usual_shape(const Chip& chip, AttentionPass pass, int64_t head_size, bool plain_tiles) {
  Plan plan = usual_plan(chip, head_size, plain_tiles);
  for (const int waves : {4, 2}) {
    plan.waves = waves;
    const AttentionShape shape = shape_within(plan, chip, pass, head_size, plain_tiles);
    if (int64_t{16} * (shape.held_tiles + shape.spilled_tiles) >= head_size) return shape;
  }
  plan.waves = 4;
  return shape_within(plan, chip, pass, head_size, plain_tiles);
}

// The fastest on an H100, for the three passes.
struct TimedShapes {
  int64_t head_size;
  AttentionShape of_pass[3];
};
constexpr TimedShapes kHopperAttention[]{
    {64, {{4, 64, 2, 4, 4, 4, 2, 2}, {4, 64, 2, 4, 4, 4}, {4, 64, 2, 4, 4, 4}}},
    {128, {{4, 32, 2, 8, 4, 8, 2, 2}, {4, 32, 2, 8, 8, 8}, {4, 32, 2, 8, 1, 8}}},
    {256, {{4, 32, 2, 16, 12, 16}, {4, 32, 1, 16, 6, 16}, {8, 64, 2, 16, 4, 16, 2, 1, true}}},
    {512, {{8, 32, 2, 16, 14, 18}, {8, 16, 1, 16, 9, 23}, {8, 32, 2, 16, 16, 16, 2, 1, true}}}};

constexpr AttentionShape on_warpgroups(int head_size, int waves, int stages, int buffers = 2,
                                       bool paired = false) {
  return {waves, 64, stages, std::min(head_size / 16, 16), 1, head_size / 16, buffers, 1, paired, true};
}
constexpr AttentionShape with_late_second(AttentionShape shape) {
  shape.late_second = true;
  return shape;
}
constexpr TimedShapes kWarpgroupAttention[]{
    {64, {on_warpgroups(64, 4, 2), on_warpgroups(64, 4, 1), on_warpgroups(64, 4, 2)}},
    {128, {on_warpgroups(128, 4, 1), on_warpgroups(128, 4, 1), on_warpgroups(128, 4, 2)}},
    {256,
     {on_warpgroups(256, 8, 2), with_late_second(on_warpgroups(256, 8, 2)),
      on_warpgroups(256, 8, 2, 2, /*paired=*/true)}},
    {512, {on_warpgroups(512, 4, 1), on_warpgroups(512, 4, 1, 1), kHopperAttention[3].of_pass[2]}}};

// NVIDIA has room to spill most of the largest heads, which on an H100 halves the backward pass.
std::optional<AttentionShape> large_nvidia_shape(const Chip& chip, AttentionPass pass, int64_t head_size) {
  for (const TimedShapes& timed : kWarpgroupAttention) {
    if (chip.warpgroups && timed.head_size == head_size) return timed.of_pass[static_cast<int>(pass)];
  }
  for (const TimedShapes& timed : kHopperAttention) {
    if (chip.group_memory >= 227 * kKiB && timed.head_size == head_size)
      return timed.of_pass[static_cast<int>(pass)];
  }
  // These take 85 KB, or 180 for heads of 512.
  if (pass == kForward || head_size <= 192 ||
      (head_size > kLargestSharingHead && chip.group_memory < 200 * kKiB))
    return {};
  const int head_tiles = static_cast<int>(ceil_div(head_size, 16));
  const int out_tiles = std::min(head_tiles, 16);
  return {{4, 32, 1, out_tiles, 4, head_tiles - 4, 2, 1, pass == kGradKV}};
}

}  // namespace

std::vector<AttentionShape> attention_shapes(const Chip& chip, AttentionPass pass, int64_t head_size,
                                             bool plain_tiles) {
  if (chip.family == Family::kNvidia && !plain_tiles) {
    if (const auto shape = large_nvidia_shape(chip, pass, head_size)) return {*shape};
  }
  // Only whole chunks wait in registers, and only with two buffers.
  // gfx908 has too few ordinary registers for large heads to do so.
  const bool is_ordinary =
      head_size % 8 == 0 && head_size <= (chip.target == "gfx908" ? 128 : kLargestSharingHead);
  const bool is_apple = chip.family == Family::kApple;
  if (plain_tiles || chip.family == Family::kNvidia || (!is_apple && !is_ordinary))
    return {usual_shape(chip, pass, head_size, plain_tiles)};

  std::vector<AttentionShape> shapes;
  for (const Plan& plan : is_apple ? apple_plans(chip, pass, head_size) : amd_plans(chip, pass, head_size)) {
    const AttentionShape shape = shape_within(plan, chip, pass, head_size, false);
    if (shapes.empty() || (is_ordinary && (pass != kForward || shape.step == shapes[0].step)))
      shapes.push_back(shape);
  }
  return shapes;
}

}  // namespace temper::gpu
