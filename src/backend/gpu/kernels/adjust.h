#pragma once

// ops::ScaleBiasCap.

typedef ScaleBiasCapParams Params;
typedef Reduction Shared;

template <typename Value>
FUNCTION void adjust(Thread t, Params p, GROUP Shared& /*shared*/, DEVICE Value* x,
                     DEVICE const float* bias) {
  const Place at = place_of_vec(t, p.cols);
  if (at.row >= p.rows) return;
  const long count = p.cols - at.col;
  x += at.row * p.stride + at.col;
  Vec8 vec = load_vec(x, count);
  const Vec8 shift = p.has_bias != 0 ? load_vec(bias + at.col, count) : zero_vec();
  UNROLL for (int i = 0; i < 8; ++i) vec.value[i] = p.scale * vec.value[i] + shift.value[i];
  if (p.soft_cap > 0.0F) {
    const float inverse = 1.0F / p.soft_cap;
    UNROLL for (int i = 0; i < 8; ++i) vec.value[i] = p.soft_cap * hyperbolic_tangent(vec.value[i] * inverse);
  }
  store_vec(x, vec, count);
}
