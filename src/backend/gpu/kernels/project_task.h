#pragma once

// How work is shared in ops::Project's kernels, which take TOKENS rows of x at a time. WEIGHT_TYPE_0 to 2 are
// the distinct types of the weights, in ascending order and with the last repeated.
//
// A group takes a few rows of one weight or, with a gate, the same rows of two. Its waves share out the
// columns or, with WAVE_ROWS, take that many whole rows each. Each leaves its sums in group memory.
// Constants, such as: WAVE_ROWS=0 TOKENS=1 WEIGHT_TYPE_0=14 WEIGHT_TYPE_1=100 WEIGHT_TYPE_2=101

#include "backend/gpu/kernels/codes.h"

// What a group of project.h has room for.
enum { kMostProjectedRows = 64, kMostNormedWidth = 8192 };

// A weight, or the half of one that is a gate or what it multiplies.
struct ProjectedPart {
  CodesParams codes;
  long lora_stride;
  int type;
  int first_row, rows;   // of the weight and of its lora_b
  int first_col;         // in y
  int first_rank, rank;  // in lora_down
};

struct ProjectParams {
  ProjectedPart part_0, part_1, part_2;
  long x_stride, down_stride, addend_stride, out_stride;
  int first_group_1, first_group_2;  // of the later parts
  int group_rows, token_groups;
  int tokens, width;
  int normed, gated, activation, has_bias, has_addend, out_is_f32;
  int zero, unused;  // see zero_after
  float epsilon, lora_scale;
};

#ifdef ON_GPU

typedef ProjectParams Params;

enum {
  kFusesNorm = TOKENS == 1 && WAVE_ROWS == 0,
  kGroupRows = WAVE_ROWS > 0 ? kWaves* WAVE_ROWS : int(kMostProjectedRows),  // at most
  kStagedStride = 32 + 8,  // of a lane's values of h, so that eight lanes span all the banks
  kTableStride = HOLDS_SCALE_TABLE != 0 ? 320 : 64,  // a multiple of 256 bytes
  kWarmBytes = 2048,  // that each wave prefetches. On an H100, none or three times as many are 2% slower
};
static_assert(kWaves > 1 && (kWaves & (kWaves - 1)) == 0, "half of the waves take the gate");

struct alignas(16) Shared {
  bf16 h[kFusesNorm != 0 ? kMostNormedWidth / 32 * kStagedStride : 8];
  float sums[kWaves][kGroupRows * TOKENS];
  float tables[2 * kTableStride];
  Reduction reduction;
};

#define FOR_EACH_WEIGHT_TYPE(DO)                                              \
  DO(WEIGHT_TYPE_0) if (WEIGHT_TYPE_1 != WEIGHT_TYPE_0) { DO(WEIGHT_TYPE_1) } \
  if (WEIGHT_TYPE_2 != WEIGHT_TYPE_1) {                                       \
    DO(WEIGHT_TYPE_2)                                                         \
  }

// Arrays in registers cannot be indexed.
template <typename Value>
FUNCTION Value one_of(int index, Value first, Value second, Value third) {
  if (index == 0) return first;
  return index == 1 ? second : third;
}

// The answer is known at compile time, unless the op mixes `type` with another.
FUNCTION bool is_of_type(ProjectedPart part, int type) {
  const bool in_op = type == WEIGHT_TYPE_0 || type == WEIGHT_TYPE_1 || type == WEIGHT_TYPE_2;
  return in_op && (WEIGHT_TYPE_0 == WEIGHT_TYPE_2 || part.type == type);
}

// What a group, and a wave of it, works on.
struct Task {
  int part;             // the group's, which is the gate's if there is one
  int first_row, rows;  // within the part
  int first_token, tokens;
  int wave_part, wave, waves;  // the wave's place among those that share its part
};

FUNCTION Task task_of(Thread t, Params p) {
  Task task;
  const int group = TOKENS == 1
                        ? t.group_x
                        : t.group_x / p.token_groups;  // neighbours share weights, which the cache then has
  task.part = int(group >= p.first_group_1) + int(group >= p.first_group_2);
  task.first_row = (group - one_of(task.part, 0, p.first_group_1, p.first_group_2)) * p.group_rows;
  task.rows =
      smaller(p.group_rows, one_of(task.part, p.part_0.rows, p.part_1.rows, p.part_2.rows) - task.first_row);
  task.first_token = TOKENS == 1 ? 0 : t.group_x % p.token_groups * TOKENS;
  task.tokens = TOKENS == 1 ? 1 : smaller(TOKENS, p.tokens - task.first_token);
  task.waves = p.gated != 0 ? kWaves / 2 : kWaves;
  const int wave = same_in_wave(t.wave);
  task.wave_part = p.gated != 0 ? int(wave >= kWaves / 2) : task.part;
  task.wave = wave & (task.waves - 1);
  return task;
}

FUNCTION int staged_place(int col) { return int(unsigned(col) / 32 * kStagedStride + unsigned(col) % 32); }

// What a wave multiplies. x is at the group's first token.
struct Work {
  ProjectedPart part;
  Task task;
  DEVICE const unsigned char* matrix;
  DEVICE const bf16* x;
};

// A lane has kVecs vectors of each slab, which `sharers` lanes divide. Those of a quantised weight are
// adjacent, to share a scale. Dense ones alternate with the other lanes', so that each load takes adjacent
// bytes.
template <int kType, int kSharers, int kVecs = 4>
FUNCTION int column_of_vec(int sharer, int slab, int vec) {
  return 8 * kVecs * kSharers * slab + 8 * (kType == kDense ? vec * kSharers + sharer : kVecs * sharer + vec);
}

// What lies beyond the last row or column is read from that one, to be dropped or multiplied by zero.
template <int kType, int kSharers, int kVecs = 4>
FUNCTION Codes<kType, kVecs> load_vecs(Params p, LOCAL const Work& work, int sharer, int slab, int row) {
  const CodesParams layout = work.part.codes;
  const unsigned whole_row = work.part.first_row + work.task.first_row + smaller(row, work.task.rows - 1);
  Codes<kType, kVecs> codes = {};
  if (kType != kDense) {
    const unsigned col = smaller(column_of_vec<kType, kSharers, kVecs>(sharer, slab, 0), p.width - 8 * kVecs);
    const CodePlace place = {whole_row * unsigned(layout.row_length >> 3) + col / 8, whole_row};
    codes = load_codes<kType, kVecs>(layout, work.matrix, place);
  }
  LOCAL unsigned* words = codes.word;
  UNROLL for (int vec = 0; vec < (kType == kDense ? kVecs : 0); ++vec) {
    const unsigned col = smaller(column_of_vec<kType, kSharers, kVecs>(sharer, slab, vec), p.width - 8);
    const Chunk chunk = load_chunk(work.matrix + (whole_row * layout.row_length + col) * 2);
    UNROLL for (int i = 0; i < 4; ++i) words[4 * vec + i] = chunk.word[i];
  }
  codes.tables_at = (work.task.wave_part - work.task.part) * (4 * kTableStride);
  return codes;
}

// Zero, once `codes` have arrived. NVIDIA's compiler gives all of a loop's loads one counter, so waiting for
// any is waiting for all. The next loads therefore start after that wait, by way of this in their condition.
template <int kType>
FUNCTION int zero_after(Params p, LOCAL const Codes<kType, 4>& codes) {
  return int(codes.word[0]) & p.zero;
}

// Asks the cache for all that `count` values of a row are made of.
template <int kType>
FUNCTION void prefetch_values(LOCAL const Work& work, int row, int col, int count) {
  enum { kBits = Format<kType>::kBits, kHighBits = Format<kType>::kHighBits };
  const CodesParams codes = work.part.codes;
  DEVICE const unsigned char* matrix = work.matrix;
  const long vec = ((work.part.first_row + work.task.first_row + row) * codes.row_length + col) >> 3;
  NO_UNROLL for (int at = 0; at < count / 8 * kBits; at += 128) prefetch(matrix + vec * kBits + at);
  NO_UNROLL for (int at = 0; at < count / 8 * kHighBits; at += 128)
      prefetch(matrix + codes.high + vec * kHighBits + at);
  prefetch_scales(typename Format<kType>::Scaling(), codes, matrix, vec);
}

// A product of codes, which are kBias above their values, with inputs that add up to `total`.
template <int kType, int kBias>
FUNCTION float scaled_product(float product, float total, Scale scale) {
  if (kBias != 0) product -= float(kBias) * total;
  if (kType != kDense) product *= scale.factor;
  return Format<kType>::kHasMinimum != 0 ? product - scale.minimum * total : product;
}

// Adds the wave's sum of each of kCount values to `to`. In each of the first rounds, a lane hands half of its
// values to another.
template <int kCount>
FUNCTION void add_wave_sums(Thread t, LOCAL float* values, GROUP float* to) {
  UNROLL for (int round = 0; (WAVE >> round) > 1; ++round) {
    const int mask = WAVE / 2 >> round;
    const int kept = kCount / 2 >> round;
    const bool upper = (t.lane & mask) != 0;
    if (kept == 0) values[0] += shuffle_xor(values[0], mask);
    UNROLL for (int i = 0; i < kCount / 2; ++i) {
      if (i >= kept) continue;
      const float first = values[i];
      const float second = values[kept + i];
      values[i] = (upper ? second : first) + shuffle_xor(upper ? first : second, mask);
    }
  }
  if (t.lane % (WAVE / kCount) == 0) to[t.lane / (WAVE / kCount)] += values[0];
}

#endif
