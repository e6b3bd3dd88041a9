#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/gpu/driver.h"

// Block shapes for each chip family. kernels/matmul.h, project_task.h and attention.h say what the fields
// mean.
namespace temper::gpu {

// Whether the chip's own tiles may have 8 rows.
inline bool has_low_tiles(const Chip& chip) { return !chip.tensor_tiles && !chip.target.starts_with("gfx"); }

struct MatmulShape {
  int block_m, block_n, block_k;
  int waves_m, waves_n;
  int stages;
  bool via_registers;
  int groups_per_unit;  // with fewer blocks than this for each compute unit, k is split
  int tile_depth = 16;
};

enum class MatmulKind { kLarge, kFewRows, kFewColumns, kExpertLora };

// The default, and then those that the tuner may prefer. All serve dense and quantised weights alike.
std::span<const MatmulShape> matmul_shapes(const Chip& chip, MatmulKind kind, bool plain_tiles);

struct ProjectShape {
  int tokens;
  int wave_rows;
  bool on_tiles = false;
};

// For a `single` row of x, or for a few. The default comes first.
std::span<const ProjectShape> project_shapes(const Chip& chip, bool single, bool plain_tiles);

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
  int tile_rows = 16;
  bool via_registers = false;
  int paired_copies = 0;

  int owned_rows() const { return tile_rows * row_tiles * (paired ? waves / 2 : waves); }
  bool operator==(const AttentionShape&) const = default;
};

enum class AttentionPass { kForward, kGradQ, kGradKV };

constexpr int owned_matrices(AttentionPass pass) { return pass == AttentionPass::kForward ? 1 : 2; }

// The default, and then any that the tuner may prefer. Their groups own the same rows, and in the forward
// pass take the same steps, so all give the same bits.
std::vector<AttentionShape> attention_shapes(const Chip& chip, AttentionPass pass, int64_t head_size,
                                             bool plain_tiles);

}  // namespace temper::gpu
