#pragma once

// Functions of one value that several kernels share: the MLP's activations and the soft cap. Metal has no
// erf, and its tanh overflows, so all are made of power_of_two and reciprocal.

enum { kSilu = 0, kGelu = 1, kGeluTanh = 2, kSigmoid = 3, kClampedSilu = 4 };  // as ops::Activation

struct Activated {
  float value;
  float slope, slope_factor;  // the derivative is their product
};

FUNCTION float magnitude(float x) { return as_float(as_bits(x) & 0x7fffffffU); }

// g * s with s = sigmoid(z), where dz/dg = `rate`. Its derivative is s * (1 + g * (1 - s) * rate).
FUNCTION Activated times_sigmoid(float g, float z, float rate) {
  const float odds = power_of_two(-maximum(z * LOG2_E, -124.0F));  // (1 - s) / s
  const float s = reciprocal(1.0F + odds);
  const float value = g * s;
  return {value, s, 1.0F + value * odds * rate};
}

// g * Phi(g), whose derivative is Phi(g) + g * phi(g). With t = 1 / (1 + 0.3 |g|), the normal distribution's
// tail Phi(-|g|) is exp(-g^2 / 2) * t * P(t). P is a minimax fit, with a relative error of 3e-7 for |g| up to
// 13, where the tail leaves f32's range.
FUNCTION Activated exact_gelu(float g) {
  const float distance = -maximum(-magnitude(g), -16.0F);
  const float t = reciprocal(1.0F + 0.3F * distance);
  const float terms[8] = {0.0361977145F, -0.159390613F, 0.210140124F, -0.0571877137F,
                          0.130427331F,  0.099343814F,  0.120846063F, 0.119623229F};
  float polynomial = 0.0F;
  UNROLL for (int i = 0; i < 8; ++i) polynomial = (polynomial + terms[i]) * t;
  const float bell = power_of_two(-0.5F * LOG2_E * distance * distance);
  const float tail = bell * polynomial;
  const float below = g < 0.0F ? tail : 1.0F - tail;
  return {g * below, below + 0.3989422804F * bell * g, 1.0F};
}

template <int kKind>
FUNCTION Activated activated(float g) {
  if (kKind == kSilu) return times_sigmoid(g, g, 1.0F);
  if (kKind == kGelu) return exact_gelu(g);
  if (kKind == kSigmoid) {
    const float odds = power_of_two(-maximum(g * LOG2_E, -124.0F));
    const float s = reciprocal(1.0F + odds);
    return {s, s, s * odds};
  }
  if (kKind == kClampedSilu) {
    const float capped = g > 7.0F ? 7.0F : g;
    const Activated below = times_sigmoid(capped, 1.702F * capped, 1.702F);
    return {below.value, g > 7.0F ? 0.0F : below.slope, below.slope_factor};
  }
  // (1 + tanh(y)) / 2 is sigmoid(2y), and 2y = sqrt(8 / pi) * (g + 0.044715 g^3). Beyond 16 the sigmoid is
  // flat.
  const float square = -maximum(-g * g, -256.0F);
  return times_sigmoid(g, g * (1.5957691216F + 0.0713548163F * square),
                       1.5957691216F + 0.2140644488F * square);
}

FUNCTION bool is_clamped(int kind, float up) { return kind == kClampedSilu && magnitude(up) > 7.0F; }

// What a gate's activation multiplies.
FUNCTION float gated_factor(int kind, float up) {
  if (kind != kClampedSilu) return up;
  return (is_clamped(kind, up) ? (up < 0.0F ? -7.0F : 7.0F) : up) + 1.0F;
}

// ops::SwiGlu's result and its two gradients.
struct GatedVecs {
  Vec8 out, grad_gate, grad_up;
};

template <int kKind>
FUNCTION GatedVecs gated(Chunk gate, Chunk up, Chunk grad_out) {
  const Vec8 g = to_vec(gate);
  const Vec8 u = to_vec(up);
  const Vec8 d = to_vec(grad_out);
  GatedVecs vecs;
  UNROLL for (int i = 0; i < 8; ++i) {
    const Activated a = activated<kKind>(g.value[i]);
    const float factor = gated_factor(kKind, u.value[i]);
    vecs.out.value[i] = factor * a.value;
    vecs.grad_gate.value[i] = d.value[i] * factor * a.slope * a.slope_factor;
    vecs.grad_up.value[i] = is_clamped(kKind, u.value[i]) ? 0.0F : d.value[i] * a.value;
  }
  return vecs;
}

// One more of Newton's steps leaves only f32's rounding.
FUNCTION float exact_reciprocal(float x) {
  const float y = reciprocal(x);
  return y + y * (1.0F - x * y);
}

// (1 - e) / (1 + e) with e = exp(-2 |y|). That difference loses digits near zero, where the series is used:
// at 0.2, its first missing term is 6e-8 of the result.
FUNCTION float hyperbolic_tangent(float y) {
  const float e = power_of_two(-2.0F * LOG2_E * magnitude(y));
  const float inverse = exact_reciprocal(1.0F + e);
  const float far = as_float(as_bits((1.0F - e) * inverse) | (as_bits(y) & 0x80000000U));
  const float square = y * y;
  const float near = y + y * square * (-1.0F / 3 + square * (2.0F / 15 - square * (17.0F / 315)));
  return square < 0.04F ? near : far;
}

// The derivative of c tanh(z / c), from that value over c. Masked values, far below -1, give zero.
FUNCTION float slope_of_cap(float tangent) {
  tangent = maximum(tangent, -1.0F);
  return 1.0F - tangent * tangent;
}
