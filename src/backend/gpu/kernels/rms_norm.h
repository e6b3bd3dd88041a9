#pragma once

// ops::RmsNorm and its backward pass: a group for each row, which it reads twice, the second time from the
// cache.

typedef NormParams Params;
typedef Reduction Shared;

FUNCTION float inverse_rms(Thread t, Params p, GROUP Shared& shared, float squares) {
  return 1.0F / square_root(group_sum(t, shared, squares) / float(p.width) + p.epsilon);
}

FUNCTION void rms_norm(Thread t, Params p, GROUP Shared& shared, DEVICE const bf16* x,
                       DEVICE const bf16* residual, DEVICE const float* weight, DEVICE bf16* sum,
                       DEVICE bf16* out) {
  x += t.group_x * p.x_stride;
  residual += t.group_x * p.addend_stride;
  sum += t.group_x * p.sum_stride;
  out += t.group_x * p.out_stride;

  float squares = 0.0F;
  for (int col = 8 * t.index; col < p.width; col += 8 * THREADS) {
    Vec8 s = load_vec(x + col, p.width - col);
    if (p.has_addend != 0) {
      s = add_vecs(s, load_vec(residual + col, p.width - col));
      UNROLL for (int i = 0; i < 8; ++i) s.value[i] = low_half(pack_bf16(s.value[i], 0.0F));
      store_vec(sum + col, s, p.width - col);
    }
    UNROLL for (int i = 0; i < 8; ++i) squares += s.value[i] * s.value[i];
  }
  const float factor = inverse_rms(t, p, shared, squares);

  if (p.has_addend != 0) x = sum;
  for (int col = 8 * t.index; col < p.width; col += 8 * THREADS) {
    Vec8 s = load_vec(x + col, p.width - col);
    const Vec8 w = load_vec(weight + col, p.width - col);
    UNROLL for (int i = 0; i < 8; ++i) s.value[i] *= factor * w.value[i];
    store_vec(out + col, s, p.width - col);
  }
}

// With r the inverse RMS and g = grad_out * weight: ds = r * g - r^3 * mean(g * s) * s.
FUNCTION void rms_norm_backward(Thread t, Params p, GROUP Shared& shared, DEVICE const bf16* sum,
                                DEVICE const float* weight, DEVICE const bf16* grad_out,
                                DEVICE const bf16* grad_sum, DEVICE bf16* grad_x) {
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

  for (int col = 8 * t.index; col < p.width; col += 8 * THREADS) {
    const Vec8 s = load_vec(sum + col, p.width - col);
    const Vec8 g = load_vec(grad_out + col, p.width - col);
    const Vec8 w = load_vec(weight + col, p.width - col);
    Vec8 result = p.has_addend != 0 ? load_vec(grad_sum + col, p.width - col) : zero_vec();
    UNROLL for (int i = 0; i < 8; ++i) result.value[i] +=
        factor * (g.value[i] * w.value[i] - along * s.value[i]);
    store_vec(grad_x + col, result, p.width - col);
  }
}
