#pragma once

// ops::AdamW.

typedef AdamWParams Params;
typedef Reduction Shared;

FUNCTION bool is_finite(float x) { return (as_bits(x) & 0x7f800000U) != 0x7f800000U; }

FUNCTION void adamw(Thread t, Params p, GROUP Shared& /*shared*/, DEVICE float* values, DEVICE float* grads,
                    DEVICE float* first_moment, DEVICE float* second_moment, DEVICE bf16* working,
                    DEVICE const float* norm_squared) {
  const long at = 8 * index_in_grid(t);
  const long count = p.count - at;
  if (count <= 0) return;
  const Run g = load_run(grads + at, count);
  store_run(grads + at, zero_run(), count);
  if (!is_finite(*norm_squared)) return;

  const float ratio = p.max_norm / (square_root(*norm_squared) + 1e-6F);
  const float clip = p.max_norm > 0.0F && ratio < 1.0F ? ratio : 1.0F;
  Run x = load_run(values + at, count);
  Run m = load_run(first_moment + at, count);
  Run v = load_run(second_moment + at, count);
  UNROLL for (int i = 0; i < 8; ++i) {
    const float grad = g.value[i] * clip;
    m.value[i] = p.beta1 * m.value[i] + (1.0F - p.beta1) * grad;
    v.value[i] = p.beta2 * v.value[i] + (1.0F - p.beta2) * grad * grad;
    const float denominator = square_root(v.value[i]) * p.second_correction + p.epsilon;
    x.value[i] = p.decay * x.value[i] - p.step_size * m.value[i] / denominator;
  }
  store_run(values + at, x, count);
  store_run(first_moment + at, m, count);
  store_run(second_moment + at, v, count);
  if (p.has_working != 0) store_run(working + at, x, count);
}
