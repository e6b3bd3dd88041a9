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
  Vec series = splat(1.0F / 5040);  // Taylor's, whose next term is below 2^-27
  series = hn::MulAdd(series, r, splat(1.0F / 720));
  series = hn::MulAdd(series, r, splat(1.0F / 120));
  series = hn::MulAdd(series, r, splat(1.0F / 24));
  series = hn::MulAdd(series, r, splat(1.0F / 6));
  series = hn::MulAdd(series, r, splat(0.5F));
  series = hn::MulAdd(series, r, splat(1));
  series = hn::MulAdd(series, r, splat(1));
  const Vec power = hn::BitCast(kTag, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Tag>(), biased)));
  return hn::IfThenZeroElse(hn::Lt(x, splat(-87)), hn::Mul(series, power));
}

HWY_INLINE Vec sigmoid(Vec x) {
  const Vec small = exponential(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, splat(0)), small, splat(1)), hn::Add(splat(1), small));
}

template <DType kType>
void widen_from(const void* from, float* to, int64_t n) {
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    store(load<kType>(static_cast<const char*>(from) + i * size_of(kType), count), to + i, count);
  });
}

void widen(DType type, const void* from, float* to, int64_t n) {
  if (type == DType::kBF16) return widen_from<DType::kBF16>(from, to, n);
  if (type == DType::kF16) return widen_from<DType::kF16>(from, to, n);
  std::memmove(to, from, n * sizeof(float));
}

void add(const float* a, const float* b, float* out, int64_t n) {
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    store(hn::Add(load(a + i, count), load(b + i, count)), out + i, count);
  });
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

void swiglu(const float* gate, const float* up, float* out, int64_t n) {
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    const Vec g = load(gate + i, count);
    store(hn::Mul(hn::Mul(g, sigmoid(g)), load(up + i, count)), out + i, count);
  });
}

void swiglu_backward(const float* gate, const float* up, const float* grad_out, float* grad_gate,
                     float* grad_up, float* out, int64_t n) {
  for_each_vector(n, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    const Vec g = load(gate + i, count), u = load(up + i, count), grad = load(grad_out + i, count);
    const Vec s = sigmoid(g);
    const Vec silu = hn::Mul(g, s);
    const Vec slope = hn::MulAdd(silu, hn::Sub(splat(1), s), s);
    store(hn::Mul(hn::Mul(grad, u), slope), grad_gate + i, count);
    store(hn::Mul(grad, silu), grad_up + i, count);
    if (out != nullptr) store(hn::Mul(silu, u), out + i, count);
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

}  // namespace

const RowKernels* target_row_kernels() {
  static constexpr RowKernels kKernels{.widen = widen,
                                       .add = add,
                                       .scale = scale,
                                       .max = max,
                                       .exp = exp,
                                       .dot = dot,
                                       .softmax_backward = softmax_backward,
                                       .rms_norm = rms_norm,
                                       .rms_norm_backward = rms_norm_backward,
                                       .rope = rope,
                                       .swiglu = swiglu,
                                       .swiglu_backward = swiglu_backward,
                                       .adamw = adamw};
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
