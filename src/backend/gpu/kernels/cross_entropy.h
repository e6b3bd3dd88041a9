#pragma once

// ops::CrossEntropy: a group for each row.

typedef CrossEntropyParams Params;
typedef Reduction Shared;

FUNCTION void cross_entropy(Thread t, Params p, GROUP Shared& shared, DEVICE bf16* logits,
                            DEVICE const int* labels, DEVICE const float* gradient_scales,
                            DEVICE float* losses) {
  logits += t.group_x * p.stride;
  const int label = labels[t.group_x];
  const float label_logit = load_one(logits + label);

  // The thread's own highest logit, and its sum of exponentials relative to that.
  float highest = VERY_NEGATIVE;
  float total = 0.0F;
  for (int col = 8 * t.index; col < p.vocabulary; col += 8 * THREADS) {
    const int count = p.vocabulary - col;
    const Run x = load_run(logits + col, count);
    float next = highest;
    UNROLL for (int i = 0; i < 8; ++i) next = i < count ? maximum(next, x.value[i]) : next;
    total *= exponential(highest - next);
    highest = next;
    UNROLL for (int i = 0; i < 8; ++i) total += i < count ? exponential(x.value[i] - highest) : 0.0F;
  }
  const float row_highest = group_maximum(t, shared, highest);
  total = group_sum(t, shared, total * exponential(highest - row_highest));
  if (t.index == 0) losses[t.group_x] = logarithm(total) + (row_highest - label_logit);
  if (p.write_gradient == 0) return;

  const float inverse = 1.0F / total;
  const float scale = gradient_scales[t.group_x];
  for (int col = 8 * t.index; col < p.vocabulary; col += 8 * THREADS) {
    Run x = load_run(logits + col, p.vocabulary - col);
    UNROLL for (int i = 0; i < 8; ++i) {
      const float probability = exponential(x.value[i] - row_highest) * inverse;
      x.value[i] = scale * (col + i == label ? probability - 1.0F : probability);
    }
    store_run(logits + col, x, p.vocabulary - col);
  }
}
