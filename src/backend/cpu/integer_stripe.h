// The inner loop of products with activations rounded to 8 bits. The guard toggles as in simd.h.
#if defined(TEMPER_CPU_INTEGER_STRIPE_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TEMPER_CPU_INTEGER_STRIPE_H
#undef TEMPER_CPU_INTEGER_STRIPE_H
#else
#define TEMPER_CPU_INTEGER_STRIPE_H
#endif

#include <algorithm>

#include "backend/cpu/integer_product.h"
#include "backend/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {

// Whether codes of 8 bits are unsigned. Those of fewer always are.
constexpr bool kUnsignedBytes = HWY_TARGET == HWY_AVX3_DL;

// In each lane, the exact sum of byte j of codes[i] times x[4i + j], for i below kWords. No x is -128.
// Highway 1.0 lacks dot products of bytes, so these are the only intrinsics for vectors.
template <int kBits, int kWords>
HWY_INLINE Ints dot_bytes(const Words* codes, const int8_t* x) {
  Ints sum = hn::Zero(kIntTag);
#if HWY_TARGET == HWY_AVX3_DL
  TEMPER_UNROLL for (int i = 0; i < kWords; ++i) {
    // Highway 1.0 checks that the processor has this instruction, but does not let the compiler use it.
    const __m512i four = _mm512_set1_epi32(value_at<int32_t>(x, i));
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(codes[i].raw), "v"(four));
  }
#elif HWY_TARGET == HWY_AVX2
  // Pairs of products are added in 16 bits for as long as they must fit.
  constexpr int kRun = kBits == 8 ? 1 : std::min(128 >> kBits, kWords);
  TEMPER_UNROLL for (int first = 0; first < kWords; first += kRun) {
    __m256i pairs = _mm256_setzero_si256();
    TEMPER_UNROLL for (int i = first; i < first + kRun; ++i) {
      const __m256i code = codes[i].raw, four = _mm256_set1_epi32(value_at<int32_t>(x, i));
      pairs = _mm256_add_epi16(
          pairs, kBits == 8 ? _mm256_maddubs_epi16(_mm256_abs_epi8(code), _mm256_sign_epi8(four, code))
                            : _mm256_maddubs_epi16(code, four));
    }
    sum.raw = _mm256_add_epi32(sum.raw, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  }
#elif HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
  TEMPER_UNROLL for (int i = 0; i < kWords; ++i) {
    const int8x16_t code = vreinterpretq_s8_u32(codes[i].raw);
    const int8x16_t four =
        vreinterpretq_s8_s32(vdupq_n_s32(vld1q_s32(reinterpret_cast<const int32_t*>(x) + i / 4 * 4)[i % 4]));
#ifdef __ARM_FEATURE_DOTPROD
    sum.raw = vdotq_s32(sum.raw, code, four);
#else
    sum.raw = vpadalq_s16(
        sum.raw, vpaddq_s16(vmull_s8(vget_low_s8(code), vget_low_s8(four)), vmull_high_s8(code, four)));
#endif
  }
#else
  for (int i = 0; i < 4 * kWords; ++i) {
    const Ints top = hn::BitCast(kIntTag, hn::ShiftLeftSame(codes[i / 4], 24 - i % 4 * 8));
    sum = hn::Add(sum, hn::Mul(hn::ShiftRight<24>(top), hn::Set(kIntTag, x[i])));
  }
#endif
  return sum;
}

constexpr int kGroupWords = RoundedGroup::kValues / 4;

// Weights of scale * code - offset.
struct Factors {
  Vec scale;
  Vec offset;
};

HWY_INLINE Factors centred(Vec scale, float zero) { return {scale, hn::Mul(scale, splat(zero))}; }

// The products of kLanes rows of a weight with all the rows of x. One group of the weight at a time is
// unpacked into registers and meets every row of x, so a prompt pays for the unpacking once and a single
// token takes the same path.
struct IntegerStripe {
  // kWords words of each row, one row in each lane. `from` is in the first row.
  template <int kWords = kGroupWords>
  HWY_INLINE void read(const char* from, Words* to) const {
    TEMPER_UNROLL for (int i = 0; i < kWords; i += 4) load_words(from + 4 * i, row_step, to + i);
  }

  // The hardware's prefetcher does not follow so many rows at once. Called kCalls times for each block, this
  // asks for a block's worth of the next stripe, in the order of memory.
  template <class Block, int kCalls = 1>
  HWY_INLINE void prefetch() {
    constexpr int64_t kBytes = kLanes * sizeof(Block) / kCalls;
    _Pragma("GCC unroll 32") for (int64_t at = 0; at < kBytes; at += kCacheLine)
        __builtin_prefetch(ahead + at);
    ahead += kBytes;
  }

  // The same for so many bytes of each row.
  HWY_INLINE void prefetch(int64_t row_bytes) {
    for (int64_t at = 0; at < kLanes * row_bytes; at += kCacheLine) __builtin_prefetch(ahead + at);
    ahead += kLanes * row_bytes;
  }

  // Adds the products of the next group, in kParts parts with factors of their own.
  template <int kBits, int kParts = 1, bool kHasOffset = (kBits < 8 || kUnsignedBytes)>
  HWY_INLINE void add_group(const Words* codes, const Factors* factors) {
    constexpr int kWords = kGroupWords / kParts;
    const RoundedGroup* x = groups;
    groups += x_rows;
    float* to = sums;
    do {
      Vec sum = load(to);
      TEMPER_UNROLL for (int part = 0; part < kParts; ++part) {
        const Ints dot = dot_bytes<kBits, kWords>(codes + part * kWords, x->codes.data() + 4 * part * kWords);
        if (kHasOffset)
          sum = hn::NegMulAdd(factors[part].offset, splat(kParts == 1 ? x->sum : x->half_sums[part]), sum);
        sum = hn::MulAdd(hn::ConvertTo(kTag, dot), hn::Mul(factors[part].scale, splat(x->scale)), sum);
      }
      store(sum, to);
      to += kLanes;
    } while (++x != groups);
  }

  const RoundedGroup* groups;  // the next of each row of x
  int64_t x_rows;
  float* sums;       // [x_rows, kLanes]
  int64_t row_step;  // of the weight, in bytes
  const char* ahead;
};

}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
