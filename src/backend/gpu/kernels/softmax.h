#pragma once

// ops::Softmax and ops::CrossEntropy.
// Constants, such as: KEPT=2 SOFT_CAP=1

struct SoftmaxParams {
  long x_stride, bias_stride, out_stride;
  int keys;
  int has_bias;
};

struct CrossEntropyParams {
  long stride;
  int vocabulary;
  int write_gradient;
  float soft_cap;
};

#ifdef ON_GPU
#include "backend/gpu/kernels/activations.h"

// ops::Softmax: a group for each row, which it reads twice.

FUNCTION Vec8 biased_scores(SoftmaxParams p, DEVICE const float* x, DEVICE const float* bias, int col) {
  const Vec8 scores = load_vec(x + col, p.keys - col);
  return p.has_bias != 0 ? add_vecs(scores, load_vec(bias + col, p.keys - col)) : scores;
}

FUNCTION void softmax(Thread t, SoftmaxParams p, GROUP Reduction& shared, DEVICE const float* x,
                      DEVICE const float* bias, DEVICE bf16* out) {
  x += t.group_x * p.x_stride;
  bias += t.group_x * p.bias_stride;
  out += t.group_x * p.out_stride;

  float largest = VERY_NEGATIVE;
  float total = 0.0F;  // of exp(score - largest)
  for (int col = 8 * t.index; col < p.keys; col += 8 * THREADS) {
    const Vec8 scores = biased_scores(p, x, bias, col);
    const float before = largest;
    UNROLL for (int i = 0; i < 8; ++i) {
      if (col + i < p.keys) largest = maximum(largest, scores.value[i]);
    }
    total *= exponential(before - largest);
    UNROLL for (int i = 0; i < 8; ++i) {
      if (col + i < p.keys) total += exponential(scores.value[i] - largest);
    }
  }
  const float of_row = group_maximum(t, shared, largest);
  const float inverse = 1.0F / group_sum(t, shared, total * exponential(largest - of_row));

  for (int col = 8 * t.index; col < p.keys; col += 8 * THREADS) {
    Vec8 vec = biased_scores(p, x, bias, col);
    UNROLL for (int i = 0; i < 8; ++i) vec.value[i] = exponential(vec.value[i] - of_row) * inverse;
    store_vec(out + col, vec, p.keys - col);
  }
}

#ifdef KEPT

// ops::CrossEntropy: a group for each row, which it goes through in batches of kBatch vectors for each
// thread. The gradient needs the row again. The first KEPT batches wait in group memory, and the others are
// read last to first, which finds the most of them in the cache.

typedef CrossEntropyParams Params;

enum { kBatch = 4, kBatchCols = 8 * kBatch * THREADS };

struct alignas(16) Shared {
  bf16 kept[KEPT * kBatchCols];
  Reduction reduction;
  float label_logit;  // here, so that it has been read by the first barrier, after which it is overwritten
};

struct Batch {
  Chunk vec[kBatch];
};

FUNCTION int col_of(Thread t, int batch, int vec) {
  return batch * kBatchCols + 8 * (vec * THREADS + t.index);
}

// Beyond the row, values are VERY_NEGATIVE.
FUNCTION Batch fetch_batch(Thread t, Params p, DEVICE const bf16* logits, int batch, bool is_read_again) {
  Batch x;
  if ((batch + 1) * kBatchCols <= p.vocabulary) {
    UNROLL for (int i = 0; i < kBatch; ++i) {
      DEVICE const bf16* from = logits + col_of(t, batch, i);
      x.vec[i] = is_read_again ? load_chunk(from) : load_streaming(from);
    }
    return x;
  }
  UNROLL for (int i = 0; i < kBatch; ++i) {
    const int count = p.vocabulary - col_of(t, batch, i);
    x.vec[i] = fetch_vec(logits + col_of(t, batch, i), count);
    if (count >= 8) continue;
    Vec8 vec = to_vec(x.vec[i]);
    UNROLL for (int j = 0; j < 8; ++j) vec.value[j] = j < count ? vec.value[j] : VERY_NEGATIVE;
    x.vec[i] = pack_vec(vec);
  }
  return x;
}

// A softmax needs only a small absolute error, so tanh(y) is 2 / (1 + exp(-2y)) - 1 even near zero.
FUNCTION float capped(Params p, float logit) {
  if (SOFT_CAP == 0) return logit;
  const float odds = power_of_two(-maximum(logit * (2.0F * LOG2_E / p.soft_cap), -124.0F));
  return 2.0F * p.soft_cap * exact_reciprocal(1.0F + odds) - p.soft_cap;
}

// A thread's highest logit so far, and its sum of exponentials relative to that.
struct Softmax {
  float highest, total;
};

FUNCTION Softmax extend(Thread t, Params p, Softmax before, int batch, LOCAL const Batch& x) {
  Softmax after = {SOFT_CAP == 0 ? before.highest : VERY_NEGATIVE, before.total};
  UNROLL for (int i = 0; i < kBatch; ++i) {
    UNROLL for (int j = 0; j < 8; ++j) after.highest = maximum(after.highest, to_vec(x.vec[i]).value[j]);
  }
  if (SOFT_CAP != 0) after.highest = maximum(before.highest, capped(p, after.highest));
  after.total *= exponential(before.highest - after.highest);
  UNROLL for (int i = 0; i < kBatch; ++i) {
    UNROLL for (int j = 0; j < 8; ++j) {
      const float weight = exponential(capped(p, to_vec(x.vec[i]).value[j]) - after.highest);
      // The cap would lift what lies beyond the row to its own lower bound.
      after.total += SOFT_CAP == 0 || col_of(t, batch, i) + j < p.vocabulary ? weight : 0.0F;
    }
  }
  return after;
}

FUNCTION void store_gradient(Thread t, Params p, DEVICE bf16* logits, int batch, LOCAL const Batch& x,
                             Softmax row, int label, float scale) {
  const float inverse = 1.0F / row.total;
  UNROLL for (int i = 0; i < kBatch; ++i) {
    const int col = col_of(t, batch, i);
    Vec8 z = to_vec(x.vec[i]);
    UNROLL for (int j = 0; j < 8; ++j) z.value[j] = capped(p, z.value[j]);
    Vec8 vec;
    UNROLL for (int j = 0; j < 8; ++j) vec.value[j] = exponential(z.value[j] - row.highest) * inverse;
    if (col == label / 8 * 8) {
      UNROLL for (int j = 0; j < 8; ++j) vec.value[j] -= col + j == label ? 1.0F : 0.0F;
    }
    if (SOFT_CAP != 0) {
      UNROLL for (int j = 0; j < 8; ++j) vec.value[j] *= slope_of_cap(z.value[j] * (1.0F / p.soft_cap));
    }
    if (col < p.vocabulary) stream_vec(logits + col, scale_vec(vec, scale), p.vocabulary - col);
  }
}

FUNCTION void cross_entropy(Thread t, Params p, GROUP Shared& shared, DEVICE bf16* logits,
                            DEVICE const int* labels, DEVICE const float* gradient_scales,
                            DEVICE float* losses) {
  logits += t.group_x * p.stride;
  const int batches = ceil_div(p.vocabulary, kBatchCols);
  Batch x = fetch_batch(t, p, logits, 0, false);
  const int label = labels[t.group_x];
  const float label_logit = t.index == 0 ? load_one(logits + label) : 0.0F;

  Softmax own = {VERY_NEGATIVE, 0.0F};
  NO_UNROLL for (int batch = 0; batch < batches - 1; ++batch) {
    const Batch next = fetch_batch(t, p, logits, batch + 1, batch + 1 >= KEPT && batch + 2 < batches);
    if (batch < KEPT) {
      UNROLL for (int i = 0; i < kBatch; ++i) store_chunk(shared.kept + col_of(t, batch, i), x.vec[i]);
    }
    own = extend(t, p, own, batch, x);
    x = next;
  }
  own = extend(t, p, own, batches - 1, x);
  if (t.index == 0) shared.label_logit = label_logit;
  Softmax row;
  row.highest = group_maximum(t, shared.reduction, own.highest);
  row.total = group_sum(t, shared.reduction, own.total * exponential(own.highest - row.highest));
  if (t.index == 0) losses[t.group_x] = logarithm(row.total) + (row.highest - capped(p, shared.label_logit));
  if (p.write_gradient == 0) return;

  // The last batch is still in x.
  const float scale = gradient_scales[t.group_x];
  NO_UNROLL for (int batch = batches - 1; batch >= 0; --batch) {
    Batch next = x;
    if (batch > KEPT) {
      next = fetch_batch(t, p, logits, batch - 1, false);
    } else if (batch > 0) {
      UNROLL for (int i = 0; i < kBatch; ++i) next.vec[i] = load_chunk(shared.kept + col_of(t, batch - 1, i));
    }
    store_gradient(t, p, logits, batch, x, row, label, scale);
    x = next;
  }
}

#endif

#endif
