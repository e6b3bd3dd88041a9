#pragma once

#include <cstdint>
#include <span>

#include "backend/gpu/driver.h"

// Block shapes for each chip family. kernels/matmul.h and kernels/attention.h say what the fields mean.
namespace temper::gpu {

struct MatmulShape {
  int block_m, block_n, block_k;
  int waves_m, waves_n;
  int stages;
  bool via_registers;
  int groups_per_unit;  // with fewer blocks than this for each compute unit, k is split
};

enum class MatmulKind { kLarge, kFewRows, kFewColumns, kExpertLora };

// The default, and then those that the tuner may prefer. All serve dense and quantised weights alike.
std::span<const MatmulShape> matmul_shapes(const Chip& chip, MatmulKind kind, bool plain_tiles);
std::span<const MatmulShape> expert_shapes(const Chip& chip, MatmulKind kind, bool plain_tiles);

struct AttentionShape {
  int waves;
  int step;
  int stages;
  int out_tiles;
  int held_tiles;
  int spilled_tiles;
  int buffers = 2;
  int row_tiles = 1;
  bool paired = false;
  bool on_warpgroups = false;
  bool late_second = false;

  int owned_rows() const { return 16 * row_tiles * (paired ? waves / 2 : waves); }
};

enum class AttentionPass { kForward, kGradQ, kGradKV };

constexpr int owned_matrices(AttentionPass pass) { return pass == AttentionPass::kForward ? 1 : 2; }

AttentionShape attention_shape(const Chip& chip, AttentionPass pass, int64_t head_size, bool plain_tiles);

}  // namespace temper::gpu
