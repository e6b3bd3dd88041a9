#include "backend/gpu/shapes.h"

#include <algorithm>

#include "base/integers.h"

namespace temper::gpu {
namespace {

// Everything in this shape and the thin ones below fits in 32 KB.
constexpr MatmulShape kSmall{64, 64, 32, 2, 2, 2, 4};

MatmulShape large_shape(const Chip& chip) {
  switch (chip.family) {
    case Family::kNvidia:
      if (chip.group_memory >= 163 * kKiB) return {128, 256, 64, 2, 4, 3, 1};
      return {128, 128, 32, 2, 2, 4, 1};
    case Family::kCdna:
      return {128, 128, 32, 2, 2, 2, 1};
    case Family::kRdna:
      return {128, 128, 32, 2, 4, 2, 1};
    case Family::kApple:
      break;
  }
  return kSmall;
}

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

}  // namespace

MatmulShape matmul_shape(const Chip& chip, MatmulKind kind, bool plain_tiles) {
  if (kind == MatmulKind::kLarge) return plain_tiles ? kSmall : large_shape(chip);
  // These are bound by memory, and only asynchronous copies gain from more stages.
  const int stages = chip.family == Family::kNvidia && !plain_tiles ? 4 : 2;
  if (kind == MatmulKind::kFewRows) return {32, 64, 64, 1, 4, stages, 3};
  return {64, 32, 64, 4, 1, stages, 3};
}

AttentionShape attention_shape(const Chip& chip, AttentionPass pass, int64_t head_size, bool plain_tiles) {
  const int head_tiles = static_cast<int>(ceil_div(head_size, 16));
  const bool asynchronous = chip.family == Family::kNvidia && !plain_tiles;
  // On an H100, the forward pass at head size 128 is a fifth faster with steps of 32 than of 64.
  const int step = asynchronous && head_size <= 64 ? 64 : 32;
  AttentionShape shape{4, plain_tiles ? 16 : step, asynchronous ? 2 : 1, head_tiles, head_tiles};

  // The backward kernels own two matrices and hold two sets of scores, and one of them has two results.
  const int owned = pass == AttentionPass::kForward ? 1 : 2;
  const int results = pass == AttentionPass::kGradKV ? 2 : 1;
  const Registers registers = registers_of(chip, plain_tiles);
  const auto too_many_registers = [&] {
    return owned * shape.held_tiles * registers.operand +
               (results * shape.out_tiles + owned * shape.step / 16) * registers.accumulator >
           registers.budget;
  };
  // Give up first what costs least: long steps, then whole heads in one group, then owned rows in registers.
  if (too_many_registers()) shape.step = std::min(shape.step, 32);
  if (too_many_registers()) shape.step = 16;
  while (too_many_registers() && shape.out_tiles > 4) shape.out_tiles = (shape.out_tiles + 1) / 2;
  while (too_many_registers() && shape.held_tiles > 1) --shape.held_tiles;

  // For each streamed row: two padded heads of bf16, and two floats.
  const int64_t row_bytes = 2 * (16 * head_tiles + 8) * 2 + 8;
  while (shape.stages * shape.step * row_bytes > chip.group_memory && shape.step > 16) shape.step /= 2;
  return shape;
}

}  // namespace temper::gpu
