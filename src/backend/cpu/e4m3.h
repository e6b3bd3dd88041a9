// Vector code for FP8's codes. The guard toggles as in simd.h.
#if defined(TEMPER_CPU_E4M3_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TEMPER_CPU_E4M3_H
#undef TEMPER_CPU_E4M3_H
#else
#define TEMPER_CPU_E4M3_H
#endif

#include "backend/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {

// The value of one byte of each word, with no subnormal f32 on the way, as those are slow. Read as if it were
// normal, a subnormal code is n = 2^-7 + half its value. For any other code, 2n - 2^-6 is no less than n.
HWY_INLINE Vec widen_e4m3(Words words, int byte) {
  const Words top = hn::ShiftLeftSame(words, 24 - 8 * byte);
  const Words fields = hn::And(hn::ShiftRight<4>(top), hn::Set(kWordTag, 0x07f00000U));
  const Vec normal = hn::BitCast(kTag, hn::Add(fields, hn::Set(kWordTag, 120U << 23)));
  const Vec size = hn::Min(normal, hn::MulAdd(normal, splat(2), splat(-0x1p-6F)));
  return hn::Or(size, hn::BitCast(kTag, hn::And(top, hn::Set(kWordTag, 0x80000000U))));
}

}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
