#pragma once

// The ops of ops/routing.h.

enum { kMostExperts = 1024 };  // as ops::kMaxExperts

// For Route and its backward pass, in which a group takes a token.
struct RouteParams {
  long logits_stride, choices_stride, weights_stride, by_expert_stride, grad_stride;
  int experts, used;
  int renormalize, has_scales, has_by_expert, unused;
};

struct SortRoutesParams {
  long choices_stride, rows_stride;
  int tokens, used, experts, unused;
};

struct CombineParams {
  long rows, cols;
  long outputs_stride, rows_stride, weights_stride, shared_stride, logits_stride, addend_stride, out_stride;
  int used;
  int has_rows, has_weights, has_shared, has_addend, unused;
};

struct SharedExpertParams {
  long cols, shared_stride, logits_stride, grad_out_stride, grad_shared_stride, grad_logits_stride;
};

#ifdef ON_GPU
#include "backend/gpu/kernels/activations.h"

struct alignas(16) RouteShared {
  int keys[kMostExperts + 4];
  int places[kMostExperts];  // of the experts among the choices; `used` or more for the others
  Reduction reduction;
};

// Orders all floats as numbers are ordered, with NaN at the ends.
FUNCTION int key_of(float logit) {
  const int size = int(as_bits(logit) & 0x7fffffffU);
  return (as_bits(logit) >> 31) != 0 ? -size : size;
}

FUNCTION bool is_in_softmax(RouteParams p, int place) { return p.renormalize == 0 || place < p.used; }

struct Softmax {
  float highest, inverse_total;
};

// Each thread reads the places of its own experts alone.
FUNCTION Softmax find_softmax(Thread t, RouteParams p, GROUP RouteShared& shared,
                              DEVICE const float* logits) {
  float highest = VERY_NEGATIVE;
  NO_UNROLL for (int e = t.index; e < p.experts; e += THREADS) highest = maximum(highest, logits[e]);
  highest = group_maximum(t, shared.reduction, highest);
  float total = 0.0F;
  NO_UNROLL for (int e = t.index; e < p.experts; e += THREADS) {
    if (is_in_softmax(p, shared.places[e])) total += exponential(logits[e] - highest);
  }
  return {highest, 1.0F / group_sum(t, shared.reduction, total)};
}

FUNCTION float share_of(Softmax softmax, float logit) {
  return exponential(logit - softmax.highest) * softmax.inverse_total;
}

// An expert's place is the number of those that come before it.
FUNCTION void route(Thread t, RouteParams p, GROUP RouteShared& shared, DEVICE const float* logits,
                    DEVICE const float* scales, DEVICE int* choices, DEVICE float* weights) {
  logits += t.group_x * p.logits_stride;
  NO_UNROLL for (int e = t.index; e < p.experts + 4; e += THREADS) {
    shared.keys[e] = e < p.experts ? key_of(logits[e]) : -0x7fffffff;
  }
  barrier();
  NO_UNROLL for (int e = t.index; e < p.experts; e += THREADS) {
    const int own = shared.keys[e];
    int place = 0;
    for (int first = 0; first < p.experts; first += 4) {
      UNROLL for (int i = 0; i < 4; ++i) {
        const int other = shared.keys[first + i];
        place += int(other > own || (other == own && first + i < e));
      }
    }
    shared.places[e] = place;
  }
  const Softmax softmax = find_softmax(t, p, shared, logits);
  NO_UNROLL for (int e = t.index; e < p.experts; e += THREADS) {
    const int place = shared.places[e];
    if (place >= p.used) continue;
    choices[t.group_x * p.choices_stride + place] = e;
    weights[t.group_x * p.weights_stride + place] =
        share_of(softmax, logits[e]) * (p.has_scales != 0 ? scales[e] : 1.0F);
  }
}

// The gradient of an expert's share of the softmax.
FUNCTION float grad_of_share(RouteParams p, DEVICE const float* scales, DEVICE const float* grad_weights,
                             DEVICE const float* grad_by_expert, int expert, int place) {
  if (place >= p.used) return 0.0F;
  return (grad_weights[place] + (p.has_by_expert != 0 ? grad_by_expert[expert] : 0.0F)) *
         (p.has_scales != 0 ? scales[expert] : 1.0F);
}

FUNCTION void route_backward(Thread t, RouteParams p, GROUP RouteShared& shared, DEVICE const float* logits,
                             DEVICE const float* scales, DEVICE const int* choices,
                             DEVICE const float* grad_weights, DEVICE const float* grad_by_expert,
                             DEVICE bf16* grad_logits) {
  logits += t.group_x * p.logits_stride;
  choices += t.group_x * p.choices_stride;
  grad_weights += t.group_x * p.weights_stride;
  grad_by_expert += t.group_x * p.by_expert_stride;
  NO_UNROLL for (int e = t.index; e < p.experts; e += THREADS) {
    int place = p.used;
    for (int j = 0; j < p.used; ++j) place = choices[j] == e ? j : place;
    shared.places[e] = place;
  }
  const Softmax softmax = find_softmax(t, p, shared, logits);
  float mean = 0.0F;
  NO_UNROLL for (int e = t.index; e < p.experts; e += THREADS) {
    mean += share_of(softmax, logits[e]) *
            grad_of_share(p, scales, grad_weights, grad_by_expert, e, shared.places[e]);
  }
  mean = group_sum(t, shared.reduction, mean);
  NO_UNROLL for (int e = t.index; e < p.experts; e += THREADS) {
    const int place = shared.places[e];
    const float grad = grad_of_share(p, scales, grad_weights, grad_by_expert, e, place) - mean;
    store_one(grad_logits + t.group_x * p.grad_stride + e,
              is_in_softmax(p, place) ? share_of(softmax, logits[e]) * grad : 0.0F);
  }
}

struct SortShared {
  int below[THREADS], own[THREADS];
};

// A counting sort with no atomics. A group takes an expert, and each of its threads a run of tokens.
FUNCTION void sort_routes(Thread t, SortRoutesParams p, GROUP SortShared& shared, DEVICE const int* choices,
                          DEVICE int* starts, DEVICE int* tokens, DEVICE int* rows) {
  const int expert = t.group_x;
  const int run = ceil_div(p.tokens, THREADS);
  const int end = smaller(p.tokens, (t.index + 1) * run);
  int below = 0;
  int own = 0;
  for (int token = t.index * run; token < end; ++token) {
    for (int j = 0; j < p.used; ++j) {
      const int choice = choices[token * p.choices_stride + j];
      below += int(choice < expert);
      own += int(choice == expert);
    }
  }
  shared.below[t.index] = below;
  shared.own[t.index] = own;
  barrier();
  int row = 0;
  for (int i = 0; i < THREADS; ++i) row += shared.below[i] + (i < t.index ? shared.own[i] : 0);
  if (t.index == 0) starts[expert] = row;
  if (t.index == 0 && expert == 0) starts[p.experts] = p.tokens * p.used;
  for (int token = t.index * run; own > 0; ++token) {
    for (int j = 0; j < p.used; ++j) {
      if (choices[token * p.choices_stride + j] != expert) continue;
      tokens[row] = token;
      rows[token * p.rows_stride + j] = row++;
      --own;
    }
  }
}

FUNCTION void add_scaled(LOCAL Vec8& sum, Chunk values, float factor) {
  const Vec8 vec = to_vec(values);
  UNROLL for (int i = 0; i < 8; ++i) sum.value[i] += factor * vec.value[i];
}

FUNCTION void combine_experts(Thread t, CombineParams p, GROUP Reduction& /*reduction*/,
                              DEVICE const bf16* outputs, DEVICE const int* rows, DEVICE const float* weights,
                              DEVICE const bf16* shared, DEVICE const float* shared_logits,
                              DEVICE const bf16* addend, DEVICE bf16* out) {
  enum { kAtOnce = 8 };  // loads that start together
  const Place at = place_of_vec(t, p.cols);
  if (at.row >= p.rows) return;
  const Chunk added = fetch_vec(addend + at.row * p.addend_stride + at.col, p.has_addend != 0 ? at.count : 0);
  Vec8 sum = zero_vec();
  NO_UNROLL for (int first = 0; first < p.used; first += kAtOnce) {
    Chunk values[kAtOnce];
    float factors[kAtOnce];
    UNROLL for (int i = 0; i < kAtOnce; ++i) {
      const int j = smaller(first + i, p.used - 1);
      const long row = p.has_rows != 0 ? rows[at.row * p.rows_stride + j] : at.row * p.used + j;
      values[i] = fetch_vec(outputs + row * p.outputs_stride + at.col, at.count);
      factors[i] = p.has_weights != 0 ? weights[at.row * p.weights_stride + j] : 1.0F;
    }
    UNROLL for (int i = 0; i < kAtOnce; ++i) {
      if (first + i < p.used) add_scaled(sum, values[i], factors[i]);
    }
  }
  if (p.has_shared != 0) {
    add_scaled(sum, fetch_vec(shared + at.row * p.shared_stride + at.col, at.count),
               activated<kSigmoid>(shared_logits[at.row * p.logits_stride]).value);
  }
  add_scaled(sum, added, 1.0F);
  store_vec(out + at.row * p.out_stride + at.col, sum, at.count);
}

FUNCTION void shared_expert_backward(Thread t, SharedExpertParams p, GROUP Reduction& reduction,
                                     DEVICE const bf16* shared, DEVICE const float* logits,
                                     DEVICE const bf16* grad_out, DEVICE bf16* grad_shared,
                                     DEVICE bf16* grad_logits) {
  const long row = t.group_x;
  const Activated gate = activated<kSigmoid>(logits[row * p.logits_stride]);
  float dot = 0.0F;
  NO_UNROLL for (long col = 8L * t.index; col < p.cols; col += 8L * THREADS) {
    const Vec8 grad = load_vec(grad_out + row * p.grad_out_stride + col, p.cols - col);
    const Vec8 value = load_vec(shared + row * p.shared_stride + col, p.cols - col);
    UNROLL for (int i = 0; i < 8; ++i) dot += grad.value[i] * value.value[i];
    store_scaled_vec(grad_shared + row * p.grad_shared_stride + col, grad, p.cols - col, gate.value, 0);
  }
  dot = group_sum(t, reduction, dot);
  if (t.index == 0) store_one(grad_logits + row * p.grad_logits_stride, dot * gate.slope * gate.slope_factor);
}

#endif
