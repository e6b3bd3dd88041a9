#pragma once

// ops::Softmax: a group for each row, which it reads twice.

typedef SoftmaxParams Params;
typedef Reduction Shared;

FUNCTION Vec8 biased_scores(Params p, DEVICE const float* x, DEVICE const float* bias, int col) {
  const Vec8 scores = load_vec(x + col, p.keys - col);
  return p.has_bias != 0 ? add_vecs(scores, load_vec(bias + col, p.keys - col)) : scores;
}

FUNCTION void softmax(Thread t, Params p, GROUP Shared& shared, DEVICE const float* x,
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
