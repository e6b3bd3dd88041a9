// Vector helpers for the kernels. Highway includes this once for each target, so the guard toggles.
#if defined(TEMPER_CPU_SIMD_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TEMPER_CPU_SIMD_H
#undef TEMPER_CPU_SIMD_H
#else
#define TEMPER_CPU_SIMD_H
#endif

#include <hwy/highway.h>

#include <cstdint>
#include <cstring>

#include "quant/dtype.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Tag = hn::ScalableTag<float>;
using Vec = hn::Vec<Tag>;
constexpr Tag kTag;
constexpr int64_t kLanes = hn::MaxLanes(kTag);

// The same lanes as integers.
constexpr hn::RebindToSigned<Tag> kIntTag;
constexpr hn::RebindToUnsigned<Tag> kWordTag;
using Ints = hn::Vec<hn::RebindToSigned<Tag>>;
using Words = hn::Vec<hn::RebindToUnsigned<Tag>>;

// From an array at any address.
template <class Value>
HWY_INLINE Value value_at(const void* values, int64_t index = 0) {
  Value value;
  std::memcpy(&value, static_cast<const char*>(values) + index * sizeof(Value), sizeof(Value));
  return value;
}

HWY_INLINE Vec splat(float value) { return hn::Set(kTag, value); }
HWY_INLINE float sum_of_lanes(Vec v) { return hn::GetLane(hn::SumOfLanes(kTag, v)); }

// A vector's worth of stored numbers, from any address, as f32.
template <DType kType, class D>
HWY_INLINE hn::Vec<D> load_widened(D d, const void* from) {
  if constexpr (kType == DType::kF32) {
    return hn::LoadU(d, static_cast<const float*>(from));
  } else {
    const auto bits = hn::LoadU(hn::Rebind<uint16_t, D>(), static_cast<const uint16_t*>(from));
    if constexpr (kType == DType::kF16) {
      return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, D>(), bits));
    } else {
      return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<D>(), bits)));
    }
  }
}

// The first `count` lanes; the others are zero, and their memory is not touched.
template <DType kType = DType::kF32>
HWY_INLINE Vec load(const void* from, int64_t count = kLanes) {
  if (HWY_LIKELY(count >= kLanes)) return load_widened<kType>(kTag, from);
  HWY_ALIGN char padded[kLanes * sizeof(float)] = {};
  std::memcpy(padded, from, count * size_of(kType));
  return load_widened<kType>(kTag, padded);
}

HWY_INLINE void store(Vec v, float* to, int64_t count = kLanes) {
  if (HWY_LIKELY(count >= kLanes)) return hn::StoreU(v, kTag, to);
  HWY_ALIGN float lanes[kLanes];
  hn::Store(v, kTag, lanes);
  std::memcpy(to, lanes, count * sizeof(float));
}

// Calls step(first, count) for each whole vector of `length` elements, then for what is left.
template <class Step>
HWY_INLINE void for_each_vector(int64_t length, const Step& step) {
  int64_t first = 0;
  for (; first + kLanes <= length; first += kLanes) step(first, kLanes);
  if (first < length) step(first, length - first);
}

}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

// Arrays of vectors live in registers only if every loop over them is unrolled.
#undef TEMPER_UNROLL
#define TEMPER_UNROLL _Pragma("GCC unroll 8")

// For lambdas that use vectors: they do not inherit the target, and must be inlined to be fast.
#undef TEMPER_SIMD_LAMBDA
#define TEMPER_SIMD_LAMBDA HWY_ATTR __attribute__((always_inline))

#endif
