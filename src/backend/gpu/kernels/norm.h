#pragma once

// ops::RmsNorm, its backward pass and ops::GroupNorm. modulate.h has ops::Modulate.
// Constants, such as: ROUNDS_TO_FP8=1

struct NormParams {
  long x_stride, residual_stride, addend_stride, sum_stride, grad_out_stride, out_stride, words_stride;
  int width;
  int has_residual, has_addend;
  float epsilon, sum_scale;
  int unused;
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

#ifndef ROUNDS_TO_FP8
#define ROUNDS_TO_FP8 0
#endif

// ops::RmsNorm and its backward pass: a group for each row, which it reads twice, the second time from the
// cache.

FUNCTION float inverse_rms(Thread t, NormParams p, GROUP Reduction& shared, float squares) {
  return 1.0F / square_root(group_sum(t, shared, squares) / float(p.width) + p.epsilon);
}

FUNCTION void rms_norm(Thread t, NormParams p, GROUP Reduction& shared, DEVICE const bf16* x,
                       DEVICE const bf16* residual, DEVICE const float* weight, DEVICE const bf16* addend,
                       DEVICE bf16* sum, DEVICE bf16* out, DEVICE int* words, DEVICE float* scales) {
  x += t.group_x * p.x_stride;
  residual += t.group_x * p.residual_stride;
  addend += t.group_x * p.addend_stride;
  sum += t.group_x * p.sum_stride;
  out += t.group_x * p.out_stride;

  float squares = 0.0F;
  for (int col = 8 * t.index; col < p.width; col += 8 * THREADS) {
    Vec8 s = load_vec(x + col, p.width - col);
    if (p.has_residual != 0) {
      s = add_vecs(s, load_vec(residual + col, p.width - col));
      UNROLL for (int i = 0; i < 8; ++i) s.value[i] = low_half(pack_bf16(p.sum_scale * s.value[i], 0.0F));
      store_vec(sum + col, s, p.width - col);
    }
    UNROLL for (int i = 0; i < 8; ++i) squares += s.value[i] * s.value[i];
  }
  const float factor = inverse_rms(t, p, shared, squares);

  if (p.has_residual != 0) x = sum;
  int largest = 0;
  for (int col = 8 * t.index; col < p.width; col += 8 * THREADS) {
    Vec8 s = load_vec(x + col, p.width - col);
    const Vec8 w = load_vec(weight + col, p.width - col);
    UNROLL for (int i = 0; i < 8; ++i) s.value[i] *= factor * w.value[i];
    if (p.has_addend != 0) s = add_vecs(s, load_vec(addend + col, p.width - col));
    store_vec(out + col, s, p.width - col);
    if (ROUNDS_TO_FP8 != 0) largest = largest_size(largest, pack_vec(s));
  }
  if (ROUNDS_TO_FP8 != 0)
    round_written_row(t, shared, largest, out, p.width, words + t.group_x * p.words_stride, scales);
}

// With r the inverse RMS and g = grad_out * weight: ds = r * g - r^3 * mean(g * s) * s.
FUNCTION void rms_norm_backward(Thread t, NormParams p, GROUP Reduction& shared, DEVICE const bf16* sum,
                                DEVICE const float* weight, DEVICE const bf16* grad_out,
                                DEVICE const bf16* grad_sum, DEVICE bf16* grad_x, DEVICE int* words,
                                DEVICE float* scales) {
  sum += t.group_x * p.sum_stride;
  grad_out += t.group_x * p.grad_out_stride;
  grad_sum += t.group_x * p.addend_stride;
  grad_x += t.group_x * p.out_stride;

  float squares = 0.0F;
  float dot = 0.0F;
  for (int col = 8 * t.index; col < p.width; col += 8 * THREADS) {
    const Vec8 s = load_vec(sum + col, p.width - col);
    const Vec8 g = load_vec(grad_out + col, p.width - col);
    const Vec8 w = load_vec(weight + col, p.width - col);
    UNROLL for (int i = 0; i < 8; ++i) {
      squares += s.value[i] * s.value[i];
      dot += g.value[i] * w.value[i] * s.value[i];
    }
  }
  const float factor = inverse_rms(t, p, shared, squares);
  const float along = group_sum(t, shared, dot) / float(p.width) * factor * factor;

  int largest = 0;
  for (int col = 8 * t.index; col < p.width; col += 8 * THREADS) {
    const Vec8 s = load_vec(sum + col, p.width - col);
    const Vec8 g = load_vec(grad_out + col, p.width - col);
    const Vec8 w = load_vec(weight + col, p.width - col);
    Vec8 result = p.has_addend != 0 ? load_vec(grad_sum + col, p.width - col) : zero_vec();
    UNROLL for (int i = 0; i < 8; ++i) result.value[i] +=
        factor * (g.value[i] * w.value[i] - along * s.value[i]);
    UNROLL for (int i = 0; i < 8; ++i) result.value[i] *= p.sum_scale;
    store_vec(grad_x + col, result, p.width - col);
    if (ROUNDS_TO_FP8 != 0) largest = largest_size(largest, pack_vec(result));
  }
  if (ROUNDS_TO_FP8 != 0)
    round_written_row(t, shared, largest, grad_x, p.width, words + t.group_x * p.words_stride, scales);
}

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
