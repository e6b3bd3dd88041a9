#pragma once

// ops::ScaleBiasCap.

typedef ScaleBiasCapParams Params;
typedef Reduction Shared;

template <typename Value>
FUNCTION void adjust(Thread t, Params p, GROUP Shared& /*shared*/, DEVICE Value* x,
                     DEVICE const float* bias) {
  const Place at = place_of_run(t, p.cols);
  if (at.row >= p.rows) return;
  const long count = p.cols - at.col;
  x += at.row * p.stride + at.col;
  Run run = load_run(x, count);
  const Run shift = p.has_bias != 0 ? load_run(bias + at.col, count) : zero_run();
  UNROLL for (int i = 0; i < 8; ++i) run.value[i] = p.scale * run.value[i] + shift.value[i];
  if (p.soft_cap > 0.0F) {
    const float inverse = 1.0F / p.soft_cap;
    UNROLL for (int i = 0; i < 8; ++i) run.value[i] = p.soft_cap * hyperbolic_tangent(run.value[i] * inverse);
  }
  store_run(x, run, count);
}
