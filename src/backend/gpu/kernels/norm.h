#pragma once

// ops::RmsNorm, its backward pass and ops::GroupNorm. modulate.h has ops::Modulate.
// Constants, such as: VECS_PER_THREAD=2 RAGGED=1 ROUNDS_TO_FP8=1 BRANCH_NORM=1

struct NormParams {
  long x_stride, residual_stride, addend_stride, sum_stride, grad_out_stride, out_stride, words_stride;
  long grad_branch_stride;
  int width;
  int has_residual, has_addend;
  float epsilon, branch_epsilon, sum_scale;
};

// The statistics have a column for each channel. Their rows are its group's mean and the factor that follows
// it, and then for each slice of the pixels their mean and their sum of squared deviations.
struct GroupNormParams {
  long pixels, x_stride, out_stride, statistics_stride;
  int slices;  // slice s is pixels s, s + slices and so on
  int channels, group_size;
  int silu;
  float epsilon;
  int unused;
};

#ifdef ON_GPU
#include "backend/gpu/kernels/activations.h"
#include "backend/gpu/kernels/fp8_codes.h"

#ifdef VECS_PER_THREAD

// ops::RmsNorm and its backward pass: a group for each row, which it holds in registers.

struct HeldRow {
  Chunk vec[VECS_PER_THREAD];
};

FUNCTION int column_of_vec(Thread t, int i) { return 8 * (i * THREADS + t.index); }

// The values from there on, of which a vector has eight at most.
FUNCTION int count_of_vec(Thread t, NormParams p, int i) {
  const int count = p.width - column_of_vec(t, i);
  return i + 1 < VECS_PER_THREAD || (RAGGED == 0 && count > 0) ? 8 : RAGGED == 0 ? 0 : count;
}

FUNCTION HeldRow fetch_row(Thread t, NormParams p, DEVICE const bf16* matrix, long stride) {
  HeldRow row;
  UNROLL for (int i = 0; i < VECS_PER_THREAD; ++i) row.vec[i] =
      fetch_vec(matrix + t.group_x * stride + column_of_vec(t, i), count_of_vec(t, p, i));
  return row;
}

FUNCTION void store_row(Thread t, NormParams p, DEVICE bf16* matrix, long stride, LOCAL const HeldRow& row) {
  UNROLL for (int i = 0; i < VECS_PER_THREAD; ++i) {
    DEVICE bf16* to = matrix + t.group_x * stride + column_of_vec(t, i);
    if (count_of_vec(t, p, i) >= 8) store_chunk(to, row.vec[i]);
    if (RAGGED != 0 && count_of_vec(t, p, i) < 8)
      store_ragged_vec(to, to_vec(row.vec[i]), count_of_vec(t, p, i));
  }
}

FUNCTION Vec8 weights_of_vec(Thread t, NormParams p, DEVICE const float* weight, int i) {
  return load_vec(weight + column_of_vec(t, i), count_of_vec(t, p, i));
}

FUNCTION float inverse_rms(Thread t, NormParams p, GROUP Reduction& shared, LOCAL const HeldRow& row,
                           float epsilon) {
  float squares = 0.0F;
  UNROLL for (int i = 0; i < VECS_PER_THREAD; ++i) squares +=
      dot_vecs(to_vec(row.vec[i]), to_vec(row.vec[i]));
  return 1.0F / square_root(group_sum(t, shared, squares) / float(p.width) + epsilon);
}

FUNCTION Vec8 normed_vec(Thread t, NormParams p, LOCAL const HeldRow& row, DEVICE const float* weight,
                         float factor, int i) {
  return multiply_vecs(to_vec(row.vec[i]), scale_vec(weights_of_vec(t, p, weight, i), factor));
}

FUNCTION void round_result(Thread t, NormParams p, GROUP Reduction& shared, LOCAL const HeldRow& row,
                           DEVICE int* words, DEVICE float* scales) {
  if (ROUNDS_TO_FP8 != 0)
    round_held_row<VECS_PER_THREAD>(t, shared, row.vec, p.width, words + t.group_x * p.words_stride, scales);
}

FUNCTION void rms_norm(Thread t, NormParams p, GROUP Reduction& shared, DEVICE const bf16* x,
                       DEVICE const bf16* residual, DEVICE const float* weight, DEVICE const bf16* addend,
                       DEVICE const float* branch_weight, DEVICE bf16* sum, DEVICE bf16* out,
                       DEVICE int* words, DEVICE float* scales) {
  HeldRow row = fetch_row(t, p, x, p.x_stride);
  HeldRow other = {};
  if (p.has_residual != 0) {
    other = fetch_row(t, p, residual, p.residual_stride);
    const float factor = BRANCH_NORM != 0 ? inverse_rms(t, p, shared, row, p.branch_epsilon) : 1.0F;
    UNROLL for (int i = 0; i < VECS_PER_THREAD; ++i) {
      const Vec8 branch =
          BRANCH_NORM != 0 ? normed_vec(t, p, row, branch_weight, factor, i) : to_vec(row.vec[i]);
      row.vec[i] = pack_vec(scale_vec(add_vecs(branch, to_vec(other.vec[i])), p.sum_scale));
    }
    store_row(t, p, sum, p.sum_stride, row);
  }
  if (p.has_addend != 0) other = fetch_row(t, p, addend, p.addend_stride);
  const float factor = inverse_rms(t, p, shared, row, p.epsilon);
  UNROLL for (int i = 0; i < VECS_PER_THREAD; ++i) {
    const Vec8 normed = normed_vec(t, p, row, weight, factor, i);
    row.vec[i] = pack_vec(p.has_addend != 0 ? add_vecs(normed, to_vec(other.vec[i])) : normed);
  }
  store_row(t, p, out, p.out_stride, row);
  round_result(t, p, shared, row, words, scales);
}

// scale * (addend + ds). With r the inverse RMS and g = grad * weight: ds = r * g - r^3 * mean(g * s) * s.
FUNCTION HeldRow norm_gradient(Thread t, NormParams p, GROUP Reduction& shared, LOCAL const HeldRow& row,
                               DEVICE const float* weight, float epsilon, LOCAL const HeldRow& grad,
                               HeldRow addend, float scale) {
  float dot = 0.0F;
  UNROLL for (int i = 0; i < VECS_PER_THREAD; ++i) dot +=
      dot_vecs(multiply_vecs(to_vec(grad.vec[i]), weights_of_vec(t, p, weight, i)), to_vec(row.vec[i]));
  const float factor = inverse_rms(t, p, shared, row, epsilon);
  const float along = group_sum(t, shared, dot) / float(p.width) * factor * factor;

  UNROLL for (int i = 0; i < VECS_PER_THREAD; ++i) {
    const Vec8 g = multiply_vecs(to_vec(grad.vec[i]), weights_of_vec(t, p, weight, i));
    const Vec8 own = scale_vec(add_vecs(g, scale_vec(to_vec(row.vec[i]), -along)), factor);
    addend.vec[i] = pack_vec(scale_vec(add_vecs(to_vec(addend.vec[i]), own), scale));
  }
  return addend;
}

FUNCTION void rms_norm_backward(Thread t, NormParams p, GROUP Reduction& shared, DEVICE const bf16* sum,
                                DEVICE const float* weight, DEVICE const bf16* grad_out,
                                DEVICE const bf16* grad_sum, DEVICE const bf16* branch,
                                DEVICE const float* branch_weight, DEVICE bf16* grad_x,
                                DEVICE bf16* grad_branch, DEVICE int* words, DEVICE float* scales) {
  const HeldRow row = fetch_row(t, p, sum, p.sum_stride);
  const HeldRow grad = fetch_row(t, p, grad_out, p.grad_out_stride);
  const HeldRow zeros = {};
  HeldRow result = zeros;
  if (p.has_addend != 0) result = fetch_row(t, p, grad_sum, p.addend_stride);
  const HeldRow x = BRANCH_NORM != 0 ? fetch_row(t, p, branch, p.x_stride) : zeros;
  result = norm_gradient(t, p, shared, row, weight, p.epsilon, grad, result, p.sum_scale);
  store_row(t, p, grad_x, p.out_stride, result);
  if (BRANCH_NORM != 0) {
    result = norm_gradient(t, p, shared, x, branch_weight, p.branch_epsilon, result, zeros, 1.0F);
    store_row(t, p, grad_branch, p.grad_branch_stride, result);
  }
  round_result(t, p, shared, result, words, scales);
}

#endif

// ops::GroupNorm, in three launches. In the first and the last, a thread takes a vector of channels down one
// slice of the pixels. No variance is a difference of large sums, so none cancels.

enum { kPixelsInFlight = 4 };

struct Pixels {
  Chunk chunk[kPixelsInFlight];
};

FUNCTION Pixels fetch_pixels(GroupNormParams p, DEVICE const bf16* x, long first, long count) {
  Pixels pixels;
  UNROLL for (int j = 0; j < kPixelsInFlight; ++j) {
    const long pixel = first + long(j) * p.slices;
    pixels.chunk[j] = pixel < p.pixels ? fetch_vec(x + pixel * p.x_stride, count) : empty_chunk();
  }
  return pixels;
}

// By Welford's method.
FUNCTION void slice_statistics(Thread t, GroupNormParams p, GROUP Reduction& /*shared*/, DEVICE const bf16* x,
                               DEVICE float* statistics) {
  const Place at = place_of_vec(t, p.channels);
  if (at.row >= p.slices) return;
  Vec8 mean = zero_vec();
  Vec8 squares = zero_vec();
  float seen = 0.0F;
  NO_UNROLL for (long first = at.row; first < p.pixels; first += long(kPixelsInFlight) * p.slices) {
    const Pixels pixels = fetch_pixels(p, x + at.col, first, p.channels - at.col);
    UNROLL for (int j = 0; j < kPixelsInFlight; ++j) {
      if (first + long(j) * p.slices >= p.pixels) continue;
      const Vec8 vec = to_vec(pixels.chunk[j]);
      seen += 1.0F;
      const float share = 1.0F / seen;
      UNROLL for (int i = 0; i < 8; ++i) {
        const float step = vec.value[i] - mean.value[i];
        mean.value[i] += step * share;
        squares.value[i] += step * (vec.value[i] - mean.value[i]);
      }
    }
  }
  statistics += (2 + 2 * at.row) * p.statistics_stride + at.col;
  store_vec(statistics, mean, 8);
  store_vec(statistics + p.statistics_stride, squares, 8);
}

// A group of threads for each group of channels.
FUNCTION void group_statistics(Thread t, GroupNormParams p, GROUP Reduction& shared,
                               DEVICE const float* weight, DEVICE float* statistics) {
  const int first = t.group_x * p.group_size;
  const int parts = p.slices * p.group_size;
  // NOLINTNEXTLINE(bugprone-integer-division): rounded down on purpose
  const float least = float(p.pixels / p.slices);  // pixels in a slice
  const int fuller = int(p.pixels % p.slices);     // slices with one more
  const float count = float(p.pixels * p.group_size);
  DEVICE const float* means = statistics + 2 * p.statistics_stride + first;

  float sum = 0.0F;
  for (int part = t.index; part < parts; part += THREADS) {
    const int slice = part / p.group_size;
    sum += (slice < fuller ? least + 1.0F : least) *
           means[2 * p.statistics_stride * slice + part % p.group_size];
  }
  const float mean = group_sum(t, shared, sum) / count;

  float squares = 0.0F;
  for (int part = t.index; part < parts; part += THREADS) {
    const int slice = part / p.group_size;
    const long at = 2 * p.statistics_stride * slice + part % p.group_size;
    const float apart = means[at] - mean;
    squares += means[at + p.statistics_stride] + (slice < fuller ? least + 1.0F : least) * apart * apart;
  }
  const float inverse = 1.0F / square_root(group_sum(t, shared, squares) / count + p.epsilon);

  for (int channel = first + t.index; channel < first + p.group_size; channel += THREADS) {
    statistics[channel] = mean;
    statistics[p.statistics_stride + channel] = inverse * weight[channel];
  }
}

FUNCTION void group_norm(Thread t, GroupNormParams p, GROUP Reduction& /*shared*/, DEVICE const bf16* x,
                         DEVICE const float* statistics, DEVICE const float* bias, DEVICE bf16* out) {
  const Place at = place_of_vec(t, p.channels);
  if (at.row >= p.slices) return;
  const long count = p.channels - at.col;
  const Vec8 mean = load_vec(statistics + at.col, count);
  const Vec8 gain = load_vec(statistics + p.statistics_stride + at.col, count);
  const Vec8 shift = load_vec(bias + at.col, count);
  NO_UNROLL for (long first = at.row; first < p.pixels; first += long(kPixelsInFlight) * p.slices) {
    const Pixels pixels = fetch_pixels(p, x + at.col, first, count);
    UNROLL for (int j = 0; j < kPixelsInFlight; ++j) {
      const long pixel = first + long(j) * p.slices;
      if (pixel >= p.pixels) continue;
      Vec8 vec = to_vec(pixels.chunk[j]);
      UNROLL for (int i = 0; i < 8; ++i) {
        const float affine = (vec.value[i] - mean.value[i]) * gain.value[i] + shift.value[i];
        vec.value[i] = p.silu != 0 ? activated<kSilu>(affine).value : affine;
      }
      store_vec(out + pixel * p.out_stride + at.col, vec, count);
    }
  }
}

#endif
