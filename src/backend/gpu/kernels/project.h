#pragma once

// The entry of ops::Project's kernels, and the steps before and after the products. A launcher names
// project_lanes.h or project_tiles.h, which include this file and define the products. With WAVE_ROWS,
// project_rows.h's take their place.

#include "backend/gpu/kernels/activations.h"
#include "backend/gpu/kernels/project_rows.h"

template <int kType>
FUNCTION void multiply_steps(Thread t, Params p, GROUP Shared& shared, LOCAL const Work& work);
template <int kType>
FUNCTION void prefetch_steps(Thread t, Params p, LOCAL const Work& work);

// h = RmsNorm(x), for one row.
FUNCTION void stage_norm(Thread t, Params p, GROUP Shared& shared, DEVICE const bf16* x,
                         DEVICE const float* weight) {
  enum { kRounds = kMostNormedWidth / (8 * THREADS) };
  Chunk values[kRounds];
  Vec8 weights[kRounds];
  UNROLL for (int i = 0; i < kRounds; ++i) {
    const int col = 8 * (i * THREADS + t.index);
    values[i] = col < p.width ? load_chunk(x + col) : empty_chunk();
    weights[i] = col < p.width ? load_vec(weight + col, 8) : zero_vec();
  }
  float squares = 0.0F;
  UNROLL for (int i = 0; i < kRounds; ++i) {
    const Vec8 vec = to_vec(values[i]);
    UNROLL for (int e = 0; e < 8; ++e) squares += vec.value[e] * vec.value[e];
  }
  const float factor =
      1.0F / square_root(group_sum(t, shared.reduction, squares) / float(p.width) + p.epsilon);
  UNROLL for (int i = 0; i < kRounds; ++i) {
    const int col = 8 * (i * THREADS + t.index);
    if (col >= p.width) continue;
    Vec8 vec = to_vec(values[i]);
    UNROLL for (int e = 0; e < 8; ++e) vec.value[e] = vec.value[e] * factor * weights[i].value[e];
    store_chunk(shared.h + staged_place(col), pack_vec(vec));
  }
}

// For widths that do not divide into a lane's vectors: a value at a time.
template <int kType>
FUNCTION void multiply_ragged(Thread t, Params p, GROUP Shared& shared, LOCAL const Work& work) {
  const Task task = work.task;
  GROUP const float* tables = shared.tables + (task.wave_part - task.part) * kTableStride;
  NO_UNROLL for (int result = task.wave; result < task.rows * task.tokens; result += task.waves) {
    const int row = result / task.tokens;
    const int token = result % task.tokens;
    float sum = 0.0F;
    NO_UNROLL for (int col = t.lane; col < p.width; col += WAVE) {
      sum += load_one(work.x + token * p.x_stride + col) *
             value_at<kType>(work.part.codes, tables, work.matrix, work.part.first_row + task.first_row + row,
                             col);
    }
    add_wave_sums<1>(t, &sum, shared.sums[t.wave] + row * TOKENS + token);
  }
}

template <int kType>
FUNCTION void multiply(Thread t, Params p, GROUP Shared& shared, LOCAL const Work& work) {
  if (!is_gguf(kType) && p.width % (kType == kDense ? 8 : 32) != 0)
    return multiply_ragged<kType>(t, p, shared, work);
  if (WAVE_ROWS > 0) return multiply_whole_rows<kType>(t, p, shared, work);
  multiply_steps<kType>(t, p, shared, work);
}

// y without the addend, for one of the group's results. `side` is 1 for the second half of a gate.
FUNCTION float finish_result(Params p, GROUP Shared& shared, ProjectedPart part, Task task, int side,
                             int result, DEVICE const bf16* t, DEVICE const bf16* lora_b,
                             DEVICE const float* bias) {
  const int row = task.first_row + result / TOKENS;
  float y = 0.0F;
  UNROLL for (int wave = 0; wave < kWaves; ++wave) {
    if (wave < task.waves) y += shared.sums[side * task.waves + wave][result];
  }
  t += (task.first_token + result % TOKENS) * p.down_stride + part.first_rank;
  lora_b += (part.first_row + row) * part.lora_stride;
  float update = 0.0F;
  NO_UNROLL for (int k = 0; k < part.rank; k += 8) {
    const Vec8 left = load_vec(t + k, 8);
    const Vec8 right = load_vec(lora_b + k, 8);
    UNROLL for (int i = 0; i < 8; ++i) update += left.value[i] * right.value[i];
  }
  y += p.lora_scale * update;
  return p.has_bias != 0 ? y + bias[part.first_col + row] : y;
}

FUNCTION float activate(float g, int kind) {
  if (kind == kSilu) return activated<kSilu>(g).value;
  if (kind == kSigmoid) return activated<kSigmoid>(g).value;
  if (kind == kClampedSilu) return activated<kClampedSilu>(g).value;
  return kind == kGelu ? activated<kGelu>(g).value : activated<kGeluTanh>(g).value;
}

FUNCTION Work work_of(Thread t, Params p, DEVICE const bf16* x, DEVICE const unsigned char* weight_0,
                      DEVICE const unsigned char* weight_1, DEVICE const unsigned char* weight_2) {
  const Task task = task_of(t, p);
  return {one_of(task.wave_part, p.part_0, p.part_1, p.part_2), task,
          one_of(task.wave_part, weight_0, weight_1, weight_2), x + task.first_token * p.x_stride};
}

FUNCTION void warm_up(Thread t, Params p, DEVICE const bf16* x, DEVICE const float* norm_weight,
                      DEVICE const unsigned char* weight_0, DEVICE const unsigned char* weight_1,
                      DEVICE const unsigned char* weight_2, DEVICE const bf16* /*t*/,
                      DEVICE const bf16* /*lora_b_0*/, DEVICE const bf16* /*lora_b_1*/,
                      DEVICE const bf16* /*lora_b_2*/, DEVICE const float* /*bias*/,
                      DEVICE const bf16* /*addend*/, DEVICE unsigned char* /*out*/) {
  if (WAVE_ROWS > 0) return;
  const Work work = work_of(t, p, x, weight_0, weight_1, weight_2);
  if (p.normed != 0 && 32 * t.index < p.width) prefetch(norm_weight + 32 * t.index);
  if (is_of_type(work.part, kNf4) && 32 * t.lane <= kScaleOffsetAt)
    prefetch(work.matrix + work.part.codes.tables + 128 * t.lane);
#define PREFETCH(kType) \
  if (is_of_type(work.part, kType)) prefetch_steps<kType>(t, p, work);
  FOR_EACH_WEIGHT_TYPE(PREFETCH)
}

// The weights, and `out`, come as bytes, so that their types make no more kernels than they must.
FUNCTION void project(Thread t, Params p, GROUP Shared& shared, DEVICE const bf16* x,
                      DEVICE const float* norm_weight, DEVICE const unsigned char* weight_0,
                      DEVICE const unsigned char* weight_1, DEVICE const unsigned char* weight_2,
                      DEVICE const bf16* lora_down, DEVICE const bf16* lora_b_0, DEVICE const bf16* lora_b_1,
                      DEVICE const bf16* lora_b_2, DEVICE const float* bias, DEVICE const bf16* addend,
                      DEVICE unsigned char* out) {
  enum { kResults = (kGroupRows * TOKENS + THREADS - 1) / THREADS };  // of each thread
  const Work work = work_of(t, p, x, weight_0, weight_1, weight_2);
  const Task task = work.task;
  const ProjectedPart part = one_of(task.part, p.part_0, p.part_1, p.part_2);
  const long token = task.first_token + t.index % TOKENS;
  const int col = part.first_col + task.first_row + t.index / TOKENS;
  const int rows_left = t.index % TOKENS < task.tokens ? task.rows - t.index / TOKENS : 0;
  unsigned added[kResults];  // loaded now, so that nothing waits for it at the end
  UNROLL for (int i = 0; i < kResults; ++i) {
    const int row = i * (THREADS / TOKENS);
    added[i] = row < rows_left && p.has_addend != 0 ? addend[token * p.addend_stride + col + row] : 0U;
  }

  UNROLL for (int i = 0; i < kGroupRows * TOKENS; i += WAVE) {
    if (kGroupRows * TOKENS % WAVE == 0 || i + t.lane < kGroupRows * TOKENS)
      shared.sums[t.wave][i + t.lane] = 0.0F;
  }
  if (is_of_type(part, kNf4))
    copy_tables(t, one_of(task.part, weight_0, weight_1, weight_2) + part.codes.tables, shared.tables);
  if (p.gated != 0 && is_of_type(p.part_1, kNf4))
    copy_tables(t, weight_1 + p.part_1.codes.tables, shared.tables + kTableStride);
  if (kFusesNorm != 0 && p.normed != 0) stage_norm(t, p, shared, x, norm_weight);
  barrier();
#define MULTIPLY(kType) \
  if (is_of_type(work.part, kType)) multiply<kType>(t, p, shared, work);
  FOR_EACH_WEIGHT_TYPE(MULTIPLY)
  barrier();

  UNROLL for (int i = 0; i < kResults; ++i) {
    const int row = i * (THREADS / TOKENS);
    if (row >= rows_left) continue;
    const int result = i * THREADS + t.index;
    float y = finish_result(p, shared, part, task, 0, result, lora_down,
                            one_of(task.part, lora_b_0, lora_b_1, lora_b_2), bias);
    if (p.gated != 0)
      y = activate(y, p.activation) *
          gated_factor(p.activation,
                       finish_result(p, shared, p.part_1, task, 1, result, lora_down, lora_b_1, bias));
    y += low_half(added[i]);
    const long place = token * p.out_stride + col + row;
    if (p.out_is_f32 != 0) store_one(reinterpret_cast<DEVICE float*>(out) + place, y);
    if (p.out_is_f32 == 0) store_one(reinterpret_cast<DEVICE bf16*>(out) + place, y);
  }
}
