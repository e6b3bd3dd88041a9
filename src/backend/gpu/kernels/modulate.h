#pragma once

// ops::Modulate and its backward pass. A group takes a row at a time, which its threads hold in registers.
// Constants, such as: VECS_PER_THREAD=2

// In the backward pass, `addend` is grad_other and `out` is grad_x.
struct ModulateParams {
  long x_stride, grad_out_stride, addend_stride, out_stride, partial_stride;
  int rows, width;
  int groups;  // that share the rows of the backward pass, each leaving two rows of partial sums
  int norm, factor;
  int has_weight, has_bias, has_scale, has_shift, has_addend, has_out, has_sums;
  float epsilon;
  int unused;
};

enum { kSummedColumns = 32 };  // by one group of modulation_sums

#ifdef ON_GPU
#include "backend/gpu/kernels/activations.h"

typedef ModulateParams Params;

enum { kNoNorm = 0, kRmsNorm = 1, kLayerNorm = 2 };  // as ops::Norm
enum { kOnePlus = 0, kPlain = 1, kTanh = 2 };        // as ops::Factor

struct Shared {
  float value[8 * THREADS];
};

// A thread's part of a row. It is zero beyond the row's end.
struct HeldRow {
  Chunk chunk[VECS_PER_THREAD];
};

FUNCTION int held_column(Thread t, int vec) { return 8 * (t.index + vec * THREADS); }

FUNCTION HeldRow hold_row(Thread t, DEVICE const bf16* row, int width) {
  HeldRow held;
  UNROLL for (int vec = 0; vec < VECS_PER_THREAD; ++vec) {
    const int col = held_column(t, vec);
    held.chunk[vec] = col < width ? fetch_vec(row + col, width - col) : empty_chunk();
  }
  return held;
}

// As group_sum, for several values behind the same barriers.
template <int kCount>
FUNCTION void group_sums(Thread t, GROUP Shared& shared, LOCAL float* values) {
  UNROLL for (int mask = WAVE / 2; mask > 0; mask /= 2) {
    UNROLL for (int i = 0; i < kCount; ++i) values[i] += shuffle_xor(values[i], mask);
  }
  barrier();
  UNROLL for (int i = 0; i < kCount; ++i) {
    if (t.lane == 0) shared.value[i * kWaves + t.wave] = values[i];
  }
  barrier();
  UNROLL for (int i = 0; i < kCount; ++i) {
    values[i] = 0.0F;
    UNROLL for (int wave = 0; wave < kWaves; ++wave) values[i] += shared.value[i * kWaves + wave];
  }
}

FUNCTION float row_mean(Thread t, Params p, GROUP Shared& shared, HeldRow x) {
  if (p.norm != kLayerNorm) return 0.0F;
  float sum[1] = {0.0F};
  UNROLL for (int vec = 0; vec < VECS_PER_THREAD; ++vec) {
    const Vec8 values = to_vec(x.chunk[vec]);
    UNROLL for (int i = 0; i < 8; ++i) sum[0] += values.value[i];
  }
  group_sums<1>(t, shared, sum);
  return sum[0] / float(p.width);
}

FUNCTION Vec8 centred_vec(Chunk chunk, float mean, int count) {
  Vec8 vec = to_vec(chunk);
  UNROLL for (int i = 0; i < 8; ++i) vec.value[i] = i < count ? vec.value[i] - mean : 0.0F;
  return vec;
}

FUNCTION float inverse_deviation(Params p, float squares) {
  return p.norm == kNoNorm ? 1.0F : 1.0F / square_root(squares / float(p.width) + p.epsilon);
}

// weight * factor(scale)
FUNCTION Vec8 gain_vec(Params p, DEVICE const float* weight, DEVICE const bf16* scale, int col) {
  Vec8 gain = p.has_scale != 0 ? load_vec(scale + col, p.width - col) : zero_vec();
  if (p.has_scale == 0 || p.factor == kOnePlus) {
    UNROLL for (int i = 0; i < 8; ++i) gain.value[i] += 1.0F;
  } else if (p.factor == kTanh) {
    UNROLL for (int i = 0; i < 8; ++i) gain.value[i] = hyperbolic_tangent(gain.value[i]);
  }
  if (p.has_weight == 0) return gain;
  const Vec8 w = load_vec(weight + col, p.width - col);
  UNROLL for (int i = 0; i < 8; ++i) gain.value[i] *= w.value[i];
  return gain;
}

FUNCTION void modulate(Thread t, Params p, GROUP Shared& shared, DEVICE const bf16* x,
                       DEVICE const float* weight, DEVICE const float* bias, DEVICE const bf16* scale,
                       DEVICE const bf16* shift, DEVICE const bf16* addend, DEVICE bf16* out) {
  const HeldRow row = hold_row(t, x + t.group_x * p.x_stride, p.width);
  const HeldRow added = hold_row(t, addend + t.group_x * p.addend_stride, p.has_addend * p.width);
  const float mean = row_mean(t, p, shared, row);
  float squares[1] = {0.0F};
  if (p.norm != kNoNorm) {
    UNROLL for (int vec = 0; vec < VECS_PER_THREAD; ++vec) {
      const Vec8 centred = centred_vec(row.chunk[vec], mean, p.width - held_column(t, vec));
      UNROLL for (int i = 0; i < 8; ++i) squares[0] += centred.value[i] * centred.value[i];
    }
    group_sums<1>(t, shared, squares);
  }
  const float inverse = inverse_deviation(p, squares[0]);

  UNROLL for (int vec = 0; vec < VECS_PER_THREAD; ++vec) {
    const int col = held_column(t, vec);
    const int count = p.width - col;
    if (count <= 0) continue;
    const Vec8 values = to_vec(row.chunk[vec]);
    const Vec8 gain = gain_vec(p, weight, scale, col);
    Vec8 result = to_vec(added.chunk[vec]);
    if (p.has_bias != 0) result = add_vecs(result, load_vec(bias + col, count));
    if (p.has_shift != 0) result = add_vecs(result, load_vec(shift + col, count));
    UNROLL for (int i = 0; i < 8; ++i) result.value[i] += (values.value[i] - mean) * inverse * gain.value[i];
    store_vec(out + t.group_x * p.out_stride + col, result, count);
  }
}

// With y = norm(x) and g = gain * grad_out: grad_x = inverse * (g - y * mean(g * y) - mean(g)), where the
// last term is LayerNorm's alone. The group takes every p.groups-th row, fetching one ahead, and sums
// grad_out * y and grad_out down its columns.
FUNCTION void modulate_backward(Thread t, Params p, GROUP Shared& shared, DEVICE const bf16* x,
                                DEVICE const float* weight, DEVICE const bf16* scale,
                                DEVICE const bf16* grad_out, DEVICE const bf16* grad_other,
                                DEVICE bf16* grad_x, DEVICE float* partials) {
  Vec8 gain[VECS_PER_THREAD], of_scale[VECS_PER_THREAD], of_shift[VECS_PER_THREAD];
  HeldRow next_x = hold_row(t, x + t.group_x * p.x_stride, p.width);
  HeldRow next_grad = hold_row(t, grad_out + t.group_x * p.grad_out_stride, p.width);
  UNROLL for (int vec = 0; vec < VECS_PER_THREAD; ++vec) {
    const int col = held_column(t, vec);
    gain[vec] = col < p.width ? gain_vec(p, weight, scale, col) : zero_vec();
    of_scale[vec] = zero_vec();
    of_shift[vec] = zero_vec();
  }

  NO_UNROLL for (int row = t.group_x; row < p.rows; row += p.groups) {
    const HeldRow held_x = next_x;
    const HeldRow held_grad = next_grad;
    const HeldRow others = hold_row(t, grad_other + row * p.addend_stride, p.has_addend * p.width);
    if (row + p.groups < p.rows) {
      next_x = hold_row(t, x + (row + p.groups) * p.x_stride, p.width);
      next_grad = hold_row(t, grad_out + (row + p.groups) * p.grad_out_stride, p.width);
    }

    const float mean = row_mean(t, p, shared, held_x);
    float sums[3] = {0.0F, 0.0F, 0.0F};  // of (x - mean)^2, g * (x - mean) and g
    if (p.norm != kNoNorm) {
      UNROLL for (int vec = 0; vec < VECS_PER_THREAD; ++vec) {
        const Vec8 centred = centred_vec(held_x.chunk[vec], mean, p.width - held_column(t, vec));
        const Vec8 grad = to_vec(held_grad.chunk[vec]);
        UNROLL for (int i = 0; i < 8; ++i) {
          const float g = grad.value[i] * gain[vec].value[i];
          sums[0] += centred.value[i] * centred.value[i];
          sums[1] += g * centred.value[i];
          sums[2] += g;
        }
      }
      group_sums<3>(t, shared, sums);
    }
    const float inverse = inverse_deviation(p, sums[0]);
    const float along = sums[1] * inverse / float(p.width);
    const float mean_grad = p.norm == kLayerNorm ? sums[2] / float(p.width) : 0.0F;

    UNROLL for (int vec = 0; vec < VECS_PER_THREAD; ++vec) {
      const int col = held_column(t, vec);
      if (col >= p.width) continue;
      const Vec8 values = to_vec(held_x.chunk[vec]);
      const Vec8 grad = to_vec(held_grad.chunk[vec]);
      Vec8 result = to_vec(others.chunk[vec]);
      UNROLL for (int i = 0; i < 8; ++i) {
        const float normed = (values.value[i] - mean) * inverse;
        of_scale[vec].value[i] += grad.value[i] * normed;
        of_shift[vec].value[i] += grad.value[i];
        result.value[i] += inverse * (grad.value[i] * gain[vec].value[i] - mean_grad - normed * along);
      }
      if (p.has_out != 0) store_vec(grad_x + row * p.out_stride + col, result, p.width - col);
    }
  }

  UNROLL for (int vec = 0; vec < VECS_PER_THREAD; ++vec) {
    const int col = held_column(t, vec);
    if (p.has_sums == 0 || col >= p.width) continue;
    DEVICE float* to = partials + 2 * p.partial_stride * t.group_x + col;
    store_vec(to, of_scale[vec], 8);
    if (p.has_shift != 0) store_vec(to + p.partial_stride, of_shift[vec], 8);
  }
}

// Adds up the partial sums in a fixed order: the scale's where group_y is 0, and otherwise the shift's.
FUNCTION void modulation_sums(Thread t, Params p, GROUP Shared& shared, DEVICE const float* partials,
                              DEVICE const float* weight, DEVICE const bf16* scale, DEVICE bf16* grad_scale,
                              DEVICE bf16* grad_shift) {
  enum { kVecs = kSummedColumns / 8, kSharers = THREADS / kVecs };
  const int first = t.group_x * kSummedColumns + t.index % kVecs * 8;
  Vec8 sum = zero_vec();
  for (int group = t.index / kVecs; group < p.groups && first < p.width; group += kSharers)
    sum = add_vecs(sum, load_vec(partials + (2 * group + t.group_y) * p.partial_stride + first, 8));
  UNROLL for (int i = 0; i < 8; ++i) shared.value[8 * t.index + i] = sum.value[i];
  barrier();

  const int col = t.group_x * kSummedColumns + t.index;
  if (t.index >= kSummedColumns || col >= p.width) return;
  float total = 0.0F;
  for (int sharer = 0; sharer < kSharers; ++sharer) total += shared.value[sharer * kSummedColumns + t.index];
  if (t.group_y != 0) return store_one(grad_shift + col, total);
  if (p.has_weight != 0) total *= weight[col];
  if (p.factor == kTanh) total *= slope_of_cap(hyperbolic_tangent(load_one(scale + col)));
  store_one(grad_scale + col, total);
}

#endif
