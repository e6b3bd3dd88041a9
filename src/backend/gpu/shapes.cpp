#include "backend/gpu/shapes.h"

#include <algorithm>
#include <optional>

#include "base/integers.h"

namespace temper::gpu {
namespace {

// Blocks of m, n and k; waves along m and n; stages; via registers; groups for each compute unit.
constexpr MatmulShape kLargeNvidia[]{
    {128, 256, 64, 2, 4, 3, false, 1}, {256, 128, 64, 4, 2, 3, false, 1}, {128, 128, 64, 2, 2, 3, false, 1}};
constexpr MatmulShape kSmallNvidia[]{
    {128, 128, 32, 2, 2, 4, false, 1}, {256, 128, 32, 4, 2, 3, false, 1}, {128, 128, 64, 2, 2, 2, false, 1}};
constexpr MatmulShape kCdna[]{
    {128, 128, 32, 2, 2, 2, true, 1}, {128, 128, 64, 2, 2, 1, true, 1}, {256, 128, 32, 2, 2, 1, true, 1}};
constexpr MatmulShape kRdna[]{
    {128, 128, 32, 2, 4, 2, true, 1}, {128, 128, 32, 2, 4, 1, true, 1}, {64, 64, 32, 2, 2, 2, true, 1}};
// No lane has more than 64 sums, half of an M1's registers. These and the shapes below fit in 32 KB.
constexpr MatmulShape kApple[]{
    {64, 64, 32, 2, 2, 2, true, 4}, {128, 64, 32, 2, 2, 1, true, 4}, {128, 128, 32, 2, 4, 1, true, 4}};
constexpr MatmulShape kPlain[]{{64, 64, 32, 2, 2, 2, true, 4}};

// Thin products are bound by memory, and one block spans all the few rows or columns, so that the other
// factor is read once.
constexpr MatmulShape kFewRows[]{{64, 64, 64, 1, 4, 1, true, 4}};
constexpr MatmulShape kFewColumns[]{{64, 64, 64, 4, 1, 1, true, 4}};
// The experts' products never split k, so they need more steps on their way.
constexpr MatmulShape kNvidiaExpertLora[]{{64, 32, 64, 4, 1, 4, false, 4}};

constexpr int64_t kLargestSharingHead = 256;

// The registers that a lane can give to a kernel's tiles, and what one tile takes of them.
struct Registers {
  int budget;
  int accumulator;
  int operand;
};

Registers registers_of(const Chip& chip, bool plain_tiles) {
  if (plain_tiles) return {112, 256 / chip.wave, 8};
  switch (chip.family) {
    case Family::kNvidia:
      return {224, 8, 4};
    case Family::kCdna:
      return {176, 4, 2};
    case Family::kRdna:  // on gfx11, both halves of a wave hold the whole of an operand
      return {144, 8, chip.target.starts_with("gfx11") ? 8 : 4};
    case Family::kApple:
      break;
  }
  return {104, 8, 8};  // an M1 has 128 in all
}

AttentionShape attention_shape_with(int waves, const Chip& chip, AttentionPass pass, int64_t head_size,
                                    bool plain_tiles) {
  const int head_tiles = static_cast<int>(ceil_div(head_size, 16));
  const bool asynchronous = chip.family == Family::kNvidia && !plain_tiles;
  const int step = asynchronous && head_size <= 64 ? 64 : 32;
  AttentionShape shape{waves, plain_tiles ? 16 : step, asynchronous ? 2 : 1, head_tiles, head_tiles, 0};

  // The backward kernels own two matrices and hold two sets of scores, and one of them has two results.
  const int owned = owned_matrices(pass);
  const int results = pass == AttentionPass::kGradKV ? 2 : 1;
  const Registers registers = registers_of(chip, plain_tiles);
  const auto too_many_registers = [&] {
    return owned * shape.held_tiles * registers.operand +
               (results * shape.out_tiles + owned * shape.step / 16) * registers.accumulator >
           registers.budget;
  };
  // For each streamed row: two padded heads of bf16, and two floats. For each owned row: its spilled tiles,
  // padded.
  const auto group_bytes = [&](int spilled_tiles) {
    return int64_t{shape.stages} * shape.step * (shape.buffers * (16 * head_tiles + 8) * 2 + 8) +
           owned * (spilled_tiles > 0 ? 16 * shape.waves * (16 * spilled_tiles + 8) * 2 : 16);
  };
  // Give up first what costs least: long steps, then owned rows in registers while group memory has room for
  // them, then whole heads in one group, then the other owned rows.
  if (too_many_registers()) shape.step = std::min(shape.step, 32);
  // With longer steps, hipRTC 6.3 spills the queries' gradient on gfx1100.
  if (too_many_registers() || (pass == AttentionPass::kGradQ && chip.target.starts_with("gfx11")))
    shape.step = 16;
  // The largest heads take all the group memory that there is, and leave none for a second group.
  const bool is_wide = head_size > kLargestSharingHead;
  if (is_wide) shape.stages = 1;
  if (is_wide && group_bytes(0) > chip.group_memory) shape.buffers = 1;
  const int64_t room = is_wide ? chip.group_memory : 32 * kKiB;
  while (too_many_registers() && shape.held_tiles > 1 && group_bytes(shape.spilled_tiles + 1) <= room) {
    --shape.held_tiles;
    ++shape.spilled_tiles;
  }
  while (too_many_registers() && shape.out_tiles > 4) shape.out_tiles = (shape.out_tiles + 1) / 2;
  while (too_many_registers() && shape.held_tiles > 1) --shape.held_tiles;
  while (group_bytes(shape.spilled_tiles) > chip.group_memory && shape.step > 16) shape.step /= 2;
  return shape;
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
  using enum AttentionPass;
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

std::span<const MatmulShape> matmul_shapes(const Chip& chip, MatmulKind kind, bool plain_tiles) {
  if (kind == MatmulKind::kExpertLora && chip.family == Family::kNvidia && !plain_tiles)
    return kNvidiaExpertLora;
  if (kind != MatmulKind::kLarge) return kind == MatmulKind::kFewRows ? kFewRows : kFewColumns;
  if (plain_tiles) return kPlain;
  switch (chip.family) {
    case Family::kNvidia:
      return chip.group_memory >= 164 * kKiB ? kLargeNvidia : kSmallNvidia;
    case Family::kCdna:
      return kCdna;
    case Family::kRdna:
      return kRdna;
    case Family::kApple:
      break;
  }
  return kApple;
}

std::span<const MatmulShape> expert_shapes(const Chip& chip, MatmulKind kind, bool plain_tiles) {
  // hipRTC 6.3 hangs on gfx908's thin shapes.
  return matmul_shapes(chip, chip.target == "gfx908" ? MatmulKind::kLarge : kind, plain_tiles);
}

// Fewer waves share each streamed row among fewer owned ones, but that is better than reading those again.
AttentionShape attention_shape(const Chip& chip, AttentionPass pass, int64_t head_size, bool plain_tiles) {
  if (chip.family == Family::kNvidia && !plain_tiles) {
    if (const auto shape = large_nvidia_shape(chip, pass, head_size)) return *shape;
  }
  for (const int waves : {4, 2}) {
    const AttentionShape shape = attention_shape_with(waves, chip, pass, head_size, plain_tiles);
    if (int64_t{16} * (shape.held_tiles + shape.spilled_tiles) >= head_size) return shape;
  }
  return attention_shape_with(4, chip, pass, head_size, plain_tiles);
}

}  // namespace temper::gpu
