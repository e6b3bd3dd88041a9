#pragma once

#include <cstdint>

#include "backend/gpu/chip.h"

// Block shapes for each chip family. kernels/matmul.h and kernels/attention.h say what the fields mean.
namespace temper::gpu {

struct MatmulShape {
  int block_m, block_n, block_k;
  int waves_m, waves_n;
  int stages;
  int groups_per_unit;  // with fewer blocks than this for each compute unit, k is split
};

enum class MatmulKind { kLarge, kFewRows, kFewColumns };

MatmulShape matmul_shape(const Chip& chip, MatmulKind kind, bool plain_tiles);

struct AttentionShape {
  int waves;
  int step;
  int stages;
  int out_tiles;
  int held_tiles;
};

enum class AttentionPass { kForward, kGradQ, kGradKV };

AttentionShape attention_shape(const Chip& chip, AttentionPass pass, int64_t head_size, bool plain_tiles);

}  // namespace temper::gpu
