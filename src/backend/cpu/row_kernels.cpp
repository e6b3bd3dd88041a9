#include "backend/cpu/row_kernels.h"

#include <cmath>

#include "backend/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/row_kernels.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {
namespace {

// The coefficients go from the highest power down.
template <class... Lower>
HWY_INLINE Vec polynomial(Vec x, float highest, Lower... lower) {
  Vec sum = splat(highest);
  ((sum = hn::MulAdd(sum, x, splat(lower))), ...);
  return sum;
}

// e^x for x below 88, within about one unit in the last place. Highway's own Exp turns NaN into 0, which
// would hide a broken model behind a finite loss.
HWY_INLINE Vec exponential(Vec x) {
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds n to an integer, and leaves 2^n's biased exponent in the low
  // bits.
  const Vec magic = splat(0x1.8p23F + 127);
  const Vec biased = hn::MulAdd(x, splat(1.44269504F), magic);
  const Vec n = hn::Sub(biased, magic);
  // ln 2 is split so that the first product is exact.
  const Vec r = hn::NegMulAdd(n, splat(-2.12194440e-4F), hn::NegMulAdd(n, splat(0.693359375F), x));
  // Taylor's, whose next term is below 2^-27.
  const Vec series =
      polynomial(r, 1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F);
  const Vec power = hn::BitCast(kTag, hn::ShiftLeft<23>(hn::BitCast(kWordTag, biased)));
  return hn::IfThenZeroElse(hn::Lt(x, splat(-87)), hn::Mul(series, power));
}

HWY_INLINE Vec sigmoid(Vec x) {
  const Vec small = exponential(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, splat(0)), small, splat(1)), hn::Add(splat(1), small));
}

HWY_INLINE Vec hyperbolic_tangent(Vec x) {
  // Taylor's series near zero, where the other form cancels.
  const Vec near =
      polynomial(hn::Mul(x, x), -1382.0F / 155925, 62.0F / 2835, -17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F);
  const Vec small = exponential(hn::Mul(hn::Abs(x), splat(-2)));
  const Vec far = hn::Div(hn::Sub(splat(1), small), hn::Add(splat(1), small));
  return hn::IfThenElse(hn::Lt(hn::Abs(x), splat(0.4F)), hn::Mul(near, x), hn::CopySignToAbs(far, x));
}

// Each activation is x * share(x).
struct Gate {
  Vec share;
  Vec slope;  // of the share
};

HWY_INLINE Gate gate_of(ops::Activation activation, Vec x) {
  if (activation == ops::Activation::kSilu) {
    const Vec share = sigmoid(x);
    return {share, hn::Mul(share, hn::Sub(splat(1), share))};
  }
  const Vec square = hn::Mul(x, x);
  if (activation == ops::Activation::kGeluTanh) {
    // (1 + tanh(u)) / 2 = sigmoid(2u), where u = sqrt(2 / pi) (x + 0.044715 x^3).
    constexpr float kLinear = 1.59576912F, kCubic = kLinear * 0.044715F;
    const Vec share = sigmoid(hn::Mul(x, hn::MulAdd(square, splat(kCubic), splat(kLinear))));
    const Vec inner_slope = hn::MulAdd(square, splat(3 * kCubic), splat(kLinear));
    return {share, hn::Mul(hn::Mul(share, hn::Sub(splat(1), share)), inner_slope)};
  }
  // The normal distribution's tail is exp(-x^2 / 2) t P(t), where t = 1 / (1 + 0.3 |x|). P is a least-squares
  // fit for |x| up to 13, where the exponential ends, with a relative error below 2e-7.
  const Vec bell = exponential(hn::Mul(square, splat(-0.5F)));
  const Vec t = hn::Div(splat(1), hn::MulAdd(hn::Abs(x), splat(0.3F), splat(1)));
  const Vec fit = polynomial(t, 0.0036154869F, 0.0195963681F, -0.127109632F, 0.175508842F, -0.0348230489F,
                             0.121544339F, 0.101459116F, 0.120570272F, 0.119638294F);
  const Vec tail = hn::Mul(hn::Mul(bell, t), fit);
  return {hn::IfThenElse(hn::Lt(x, splat(0)), tail, hn::Sub(splat(1), tail)),
          hn::Mul(bell, splat(0.398942280F))};
}

// The two factors of SwiGlu's result, and their slopes.
struct Factors {
  Vec gate, gate_slope, up, up_slope;
};

HWY_INLINE Factors factors_of(ops::Activation activation, Vec gate, Vec up) {
  if (activation == ops::Activation::kSigmoid) {
    const Gate at = gate_of(ops::Activation::kSilu, gate);
    return {at.share, at.slope, up, splat(1)};
  }
  if (activation != ops::Activation::kClampedSilu) {
    const Gate at = gate_of(activation, gate);
    return {hn::Mul(gate, at.share), hn::MulAdd(gate, at.slope, at.share), up, splat(1)};
  }
  const Vec limit = splat(ops::kClampedSiluLimit);
  const auto above = hn::Gt(gate, limit), outside = hn::Gt(hn::Abs(up), limit);
  const Vec capped = hn::IfThenElse(above, limit, gate);
  const Vec sharp = hn::Mul(capped, splat(ops::kClampedSiluSharpness));
  const Gate at = gate_of(ops::Activation::kSilu, sharp);
  return {hn::Mul(capped, at.share), hn::IfThenZeroElse(above, hn::MulAdd(sharp, at.slope, at.share)),
          hn::Add(hn::IfThenElse(outside, hn::CopySignToAbs(limit, up), up), splat(1)),
          hn::IfThenZeroElse(outside, splat(1))};
}

void add_scaled(const float* x, float factor, float* out, int64_t n) {
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    store(hn::MulAdd(load(x + i, count), splat(factor), load(out + i, count)), out + i, count);
  });
}

void add(const float* a, const float* b, float* out, int64_t n) {
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    store(hn::Add(load(a + i, count), load(b + i, count)), out + i, count);
  });
}

void multiply(const float* a, const float* b, float* out, int64_t n) {
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    store(hn::Mul(load(a + i, count), load(b + i, count)), out + i, count);
  });
}

void soft_cap(const float* x, float cap, float* out, float* slopes, int64_t n) {
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    const Vec tangent = hyperbolic_tangent(hn::Div(load(x + i, count), splat(cap)));
    store(hn::Mul(tangent, splat(cap)), out + i, count);
    if (slopes != nullptr) store(hn::NegMulAdd(tangent, tangent, splat(1)), slopes + i, count);
  });
}

bool all_finite(const float* x, int64_t n) {
  Vec sum = splat(0);
  for_each_vector(n, [&](int64_t i, int64_t count)
                         TEMPER_SIMD_LAMBDA { sum = hn::MulAdd(load(x + i, count), splat(0), sum); });
  return sum_of_lanes(sum) == 0;
}

void scale(float* x, float factor, int64_t n) {
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    store(hn::Mul(load(x + i, count), splat(factor)), x + i, count);
  });
}

float dot(const float* a, const float* b, int64_t n) {
  Vec sum = splat(0);
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    sum = hn::MulAdd(load(a + i, count), load(b + i, count), sum);
  });
  return sum_of_lanes(sum);
}

float max(const float* x, int64_t n) {
  Vec largest = splat(x[0]);
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    largest = hn::IfThenElse(hn::FirstN(kTag, count), hn::Max(largest, load(x + i, count)), largest);
  });
  return hn::GetLane(hn::MaxOfLanes(kTag, largest));
}

float exp(const float* x, float shift, float* out, int64_t n) {
  Vec sum = splat(0);
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    const Vec terms = exponential(hn::Sub(load(x + i, count), splat(shift)));
    sum = hn::Add(sum, hn::IfThenElseZero(hn::FirstN(kTag, count), terms));
    if (out != nullptr) store(terms, out + i, count);
  });
  return sum_of_lanes(sum);
}

void softmax_backward(const float* p, float mean, float* grad, int64_t n) {
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    store(hn::Mul(load(p + i, count), hn::Sub(load(grad + i, count), splat(mean))), grad + i, count);
  });
}

float inverse_rms(const float* x, float epsilon, int64_t n) {
  return 1 / std::sqrt(dot(x, x, n) / static_cast<float>(n) + epsilon);
}

void rms_norm(const float* x, const float* weight, float epsilon, float* out, int64_t n) {
  const Vec inverse = splat(inverse_rms(x, epsilon, n));
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    store(hn::Mul(hn::Mul(load(x + i, count), inverse), load(weight + i, count)), out + i, count);
  });
}

// With g = weight * grad_out and r = 1 / rms, the gradient is r * (g - x * r^2 * mean(g * x)).
void rms_norm_backward(const float* x, const float* weight, const float* grad_out, float epsilon,
                       float* grad_x, int64_t n) {
  const auto weighted = [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    return hn::Mul(load(weight + i, count), load(grad_out + i, count));
  };
  Vec sum = splat(0);
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    sum = hn::MulAdd(weighted(i, count), load(x + i, count), sum);
  });
  const float inverse = inverse_rms(x, epsilon, n);
  const Vec along = splat(sum_of_lanes(sum) / static_cast<float>(n) * inverse * inverse);
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    const Vec across = hn::NegMulAdd(load(x + i, count), along, weighted(i, count));
    store(hn::Mul(across, splat(inverse)), grad_x + i, count);
  });
}

void rope(const ops::Rope& op, const float* angles, float* x) {
  const int64_t pairs = op.table.cols / 2;
  const bool adjacent = op.pairing == ops::Pairing::kAdjacent;
  for_each_vector(pairs, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    const Vec cos = load(angles + i, count);
    const Vec sin = hn::Mul(load(angles + pairs + i, count), splat(op.inverse ? -1 : 1));
    HWY_ALIGN float interleaved[2 * kLanes] = {};
    for (float* head = x; head < x + op.x.cols; head += op.head_size) {
      Vec u, v;
      if (adjacent) {
        std::memcpy(interleaved, head + 2 * i, 2 * count * sizeof(float));
        hn::LoadInterleaved2(kTag, interleaved, u, v);
      } else {
        u = load(head + i, count);
        v = load(head + pairs + i, count);
      }
      const Vec new_u = hn::NegMulAdd(v, sin, hn::Mul(u, cos));
      const Vec new_v = hn::MulAdd(u, sin, hn::Mul(v, cos));
      if (adjacent) {
        hn::StoreInterleaved2(new_u, new_v, kTag, interleaved);
        std::memcpy(head + 2 * i, interleaved, 2 * count * sizeof(float));
      } else {
        store(new_u, head + i, count);
        store(new_v, head + pairs + i, count);
      }
    }
  });
}

void swiglu(ops::Activation activation, const float* gate, const float* up, float* out, int64_t n) {
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    const Factors at = factors_of(activation, load(gate + i, count), load(up + i, count));
    store(hn::Mul(at.gate, at.up), out + i, count);
  });
}

void swiglu_backward(ops::Activation activation, const float* gate, const float* up, const float* grad_out,
                     float* grad_gate, float* grad_up, float* out, int64_t n) {
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    const Vec grad = load(grad_out + i, count);
    const Factors at = factors_of(activation, load(gate + i, count), load(up + i, count));
    store(hn::Mul(hn::Mul(grad, at.up), at.gate_slope), grad_gate + i, count);
    store(hn::Mul(hn::Mul(grad, at.gate), at.up_slope), grad_up + i, count);
    if (out != nullptr) store(hn::Mul(at.gate, at.up), out + i, count);
  });
}

void adamw(const AdamWStep& step, const float* grads, float* first_moment, float* second_moment,
           float* values, int64_t n) {
  const auto blend = [](Vec moment, Vec sample, float beta) TEMPER_SIMD_LAMBDA {
    return hn::MulAdd(moment, splat(beta), hn::Mul(sample, splat(1 - beta)));
  };
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    const Vec grad = hn::Mul(load(grads + i, count), splat(step.clip));
    const Vec first = blend(load(first_moment + i, count), grad, step.beta1);
    const Vec second = blend(load(second_moment + i, count), hn::Mul(grad, grad), step.beta2);
    const Vec denominator = hn::MulAdd(hn::Sqrt(second), splat(step.root_correction), splat(step.epsilon));
    const Vec decayed = hn::Mul(load(values + i, count), splat(step.decay));
    store(first, first_moment + i, count);
    store(second, second_moment + i, count);
    store(hn::NegMulAdd(splat(step.step_size), hn::Div(first, denominator), decayed), values + i, count);
  });
}

void activate(ops::Activation activation, float sharpness, const float* x, float* out, int64_t n) {
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    const Vec value = load(x + i, count);
    store(hn::Mul(value, gate_of(activation, hn::Mul(value, splat(sharpness))).share), out + i, count);
  });
}

void activate_backward(ops::Activation activation, const float* x, const float* grad_out, float* grad_x,
                       int64_t n) {
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    const Vec value = load(x + i, count);
    const Gate at = gate_of(activation, value);
    store(hn::Mul(load(grad_out + i, count), hn::MulAdd(value, at.slope, at.share)), grad_x + i, count);
  });
}

RowNorm find_norm(ops::Norm kind, const float* x, float epsilon, int64_t n) {
  if (kind == ops::Norm::kNone) return {};
  if (kind == ops::Norm::kRms) return {0, inverse_rms(x, epsilon, n)};
  Vec sum = splat(0), squares = splat(0);
  for_each_vector(
      n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA { sum = hn::Add(sum, load(x + i, count)); });
  const float mean = sum_of_lanes(sum) / static_cast<float>(n);
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    const Vec centred = hn::IfThenElseZero(hn::FirstN(kTag, count), hn::Sub(load(x + i, count), splat(mean)));
    squares = hn::MulAdd(centred, centred, squares);
  });
  return {mean, 1 / std::sqrt(sum_of_lanes(squares) / static_cast<float>(n) + epsilon)};
}

HWY_INLINE Vec load_normed(const float* x, RowNorm norm, int64_t count) {
  return hn::Mul(hn::Sub(load(x, count), splat(norm.mean)), splat(norm.inverse));
}

void modulate(const float* x, RowNorm norm, const float* gain, const float* offset, float* out, int64_t n) {
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    store(hn::MulAdd(load_normed(x + i, norm, count), load(gain + i, count), load(offset + i, count)),
          out + i, count);
  });
}

// With g = gain * grad_out and y = norm(x), the gradient is inverse * (g - y * mean(g * y) - mean(g)). The
// last term is LayerNorm's alone.
void modulate_backward(ops::Norm kind, const float* x, RowNorm norm, const float* gain, const float* grad_out,
                       float* grad_x, int64_t n) {
  multiply(gain, grad_out, grad_x, n);
  if (kind == ops::Norm::kNone) return;
  Vec sum = splat(0), products = splat(0);
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    const Vec g = load(grad_x + i, count);
    sum = hn::Add(sum, g);
    products = hn::MulAdd(g, load_normed(x + i, norm, count), products);
  });
  const Vec mean = splat(kind == ops::Norm::kLayer ? sum_of_lanes(sum) / static_cast<float>(n) : 0);
  const Vec along = splat(sum_of_lanes(products) / static_cast<float>(n));
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    const Vec across = hn::NegMulAdd(load_normed(x + i, norm, count), along, load(grad_x + i, count));
    store(hn::Mul(hn::Sub(across, mean), splat(norm.inverse)), grad_x + i, count);
  });
}

}  // namespace

const RowKernels* target_row_kernels() {
  static constexpr RowKernels kKernels{.add = add,
                                       .add_scaled = add_scaled,
                                       .multiply = multiply,
                                       .scale = scale,
                                       .soft_cap = soft_cap,
                                       .all_finite = all_finite,
                                       .max = max,
                                       .exp = exp,
                                       .dot = dot,
                                       .softmax_backward = softmax_backward,
                                       .rms_norm = rms_norm,
                                       .rms_norm_backward = rms_norm_backward,
                                       .rope = rope,
                                       .swiglu = swiglu,
                                       .swiglu_backward = swiglu_backward,
                                       .adamw = adamw,
                                       .activate = activate,
                                       .activate_backward = activate_backward,
                                       .find_norm = find_norm,
                                       .modulate = modulate,
                                       .modulate_backward = modulate_backward};
  return &kKernels;
}

}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace temper::cpu {

HWY_EXPORT(target_row_kernels);

const RowKernels& row_kernels() { return *HWY_DYNAMIC_DISPATCH(target_row_kernels)(); }

}  // namespace temper::cpu
#endif
