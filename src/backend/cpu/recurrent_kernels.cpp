#include "backend/cpu/recurrent_kernels.h"

#include "backend/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/recurrent_kernels.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kTogether = 4;  // rows of the state, whose sums hide each other's latency
constexpr int64_t kStepsAhead = 2;

void sum_products(const float* start, const float* const* a, const float* const* b, int64_t count, float* out,
                  int64_t n) {
  for_each_vector(n, [&](int64_t i, int64_t lanes) TEMPER_SIMD_LAMBDA {
    Vec sum = start != nullptr ? load(start + i, lanes) : splat(0);
    for (int64_t j = 0; j < count; ++j) sum = hn::MulAdd(load(a[j] + i, lanes), load(b[j] + i, lanes), sum);
    store(sum, out + i, lanes);
  });
}

void advance(const DeltaToken& token, const float* from, float* to, float* out, float* errors) {
  const int64_t size = token.key_size;
  const float *const q = token.q, *const k = token.k;
  const Vec decay = splat(token.decay);
  for (int64_t first = 0; first < token.rows;
       first += kTogether, from += kTogether * size, to += kTogether * size) {
    Vec sums[kTogether], updates[kTogether];
    TEMPER_UNROLL for (Vec& sum : sums) sum = splat(0);
    for_each_vector(size, [&](int64_t i, int64_t lanes) TEMPER_SIMD_LAMBDA {
      const Vec key = load(k + i, lanes);
      TEMPER_UNROLL for (int64_t r = 0; r < kTogether; ++r) {
        sums[r] = hn::MulAdd(load(from + r * size + i, lanes), key, sums[r]);
      }
    });
    TEMPER_UNROLL for (int64_t r = 0; r < kTogether; ++r) {
      errors[first + r] = token.v[first + r] - token.decay * sum_of_lanes(sums[r]);
      updates[r] = splat(token.beta * errors[first + r]);
      sums[r] = splat(0);
    }
    for_each_vector(size, [&](int64_t i, int64_t lanes) TEMPER_SIMD_LAMBDA {
      // In decoding the state comes from memory, and processors foresee interleaved rows badly.
      const char* const ahead = reinterpret_cast<const char*>(from + kTogether * (kStepsAhead * size + i));
      TEMPER_UNROLL for (int64_t byte = 0; byte < kTogether * kLanes * 4; byte += kCacheLine) {
        __builtin_prefetch(ahead + byte);
      }
      const Vec key = load(k + i, lanes), query = load(q + i, lanes);
      TEMPER_UNROLL for (int64_t r = 0; r < kTogether; ++r) {
        const Vec row = hn::MulAdd(updates[r], key, hn::Mul(load(from + r * size + i, lanes), decay));
        store(row, to + r * size + i, lanes);
        sums[r] = hn::MulAdd(row, query, sums[r]);
      }
    });
    TEMPER_UNROLL for (int64_t r = 0; r < kTogether; ++r) out[first + r] = sum_of_lanes(sums[r]);
  }
}

// With u = beta * error, and dS the gradient of the state after the token, the result's share included:
// du = dS k and dv = beta * du. What is left of dS for decay * S is dS - dv k^T.
void retreat(const DeltaToken& token, const float* state, const float* errors, const float* grad_out,
             float* grad_state, DeltaTokenGradients& grads) {
  const int64_t size = token.key_size;
  const float *const q = token.q, *const k = token.k;
  const Vec decay = splat(token.decay);
  Vec of_decay = splat(0);
  for (int64_t first = 0; first < token.rows; first += kTogether) {
    const float* const before = state + first * size;
    float* const grad = grad_state + first * size;
    Vec sums[kTogether], of_out[kTogether], updates[kTogether], of_v[kTogether];
    TEMPER_UNROLL for (int64_t r = 0; r < kTogether; ++r) {
      sums[r] = splat(0);
      of_out[r] = splat(grad_out[first + r]);
    }
    for_each_vector(size, [&](int64_t i, int64_t lanes) TEMPER_SIMD_LAMBDA {
      const Vec key = load(k + i, lanes), query = load(q + i, lanes);
      TEMPER_UNROLL for (int64_t r = 0; r < kTogether; ++r) {
        const Vec row = hn::MulAdd(of_out[r], query, load(grad + r * size + i, lanes));
        store(row, grad + r * size + i, lanes);
        sums[r] = hn::MulAdd(row, key, sums[r]);
      }
    });
    TEMPER_UNROLL for (int64_t r = 0; r < kTogether; ++r) {
      const float of_update = sum_of_lanes(sums[r]);
      grads.beta += of_update * errors[first + r];
      grads.v[first + r] = token.beta * of_update;
      of_v[r] = splat(token.beta * of_update);
      updates[r] = splat(token.beta * errors[first + r]);
    }
    for_each_vector(size, [&](int64_t i, int64_t lanes) TEMPER_SIMD_LAMBDA {
      const Vec key = load(k + i, lanes);
      Vec of_q = load(grads.q + i, lanes), of_k = load(grads.k + i, lanes), crossing = splat(0);
      TEMPER_UNROLL for (int64_t r = 0; r < kTogether; ++r) {
        const Vec old = load(before + r * size + i, lanes), decayed = hn::Mul(old, decay);
        const Vec row = load(grad + r * size + i, lanes), left = hn::NegMulAdd(of_v[r], key, row);
        of_q = hn::MulAdd(of_out[r], hn::MulAdd(updates[r], key, decayed), of_q);
        of_k = hn::NegMulAdd(of_v[r], decayed, hn::MulAdd(updates[r], row, of_k));
        crossing = hn::MulAdd(left, old, crossing);
        store(hn::Mul(left, decay), grad + r * size + i, lanes);
      }
      of_decay = hn::Add(of_decay, crossing);
      store(of_q, grads.q + i, lanes);
      store(of_k, grads.k + i, lanes);
    });
  }
  grads.decay += sum_of_lanes(of_decay);
}

}  // namespace

const RecurrentKernels* target_recurrent_kernels() {
  static constexpr RecurrentKernels kKernels{sum_products, advance, retreat};
  return &kKernels;
}

}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace temper::cpu {

HWY_EXPORT(target_recurrent_kernels);

const RecurrentKernels& recurrent_kernels() { return *HWY_DYNAMIC_DISPATCH(target_recurrent_kernels)(); }

}  // namespace temper::cpu
#endif
