#pragma once

// ops::GroupNorm, in three launches. In the first and the last, a thread takes a vector of channels down one
// slice of the pixels. No variance is a difference of large sums, so none cancels.

typedef GroupNormParams Params;
typedef Reduction Shared;

enum { kPixelsInFlight = 4 };

struct Pixels {
  Chunk chunk[kPixelsInFlight];
};

FUNCTION Pixels fetch_pixels(Params p, DEVICE const bf16* x, long first, long count) {
  Pixels pixels;
  UNROLL for (int j = 0; j < kPixelsInFlight; ++j) {
    const long pixel = first + long(j) * p.slices;
    pixels.chunk[j] = pixel < p.pixels ? fetch_vec(x + pixel * p.x_stride, count) : empty_chunk();
  }
  return pixels;
}

// By Welford's method.
FUNCTION void slice_statistics(Thread t, Params p, GROUP Shared& /*shared*/, DEVICE const bf16* x,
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
FUNCTION void group_statistics(Thread t, Params p, GROUP Shared& shared, DEVICE const float* weight,
                               DEVICE float* statistics) {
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

FUNCTION void group_norm(Thread t, Params p, GROUP Shared& /*shared*/, DEVICE const bf16* x,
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
