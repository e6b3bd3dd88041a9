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

// Arrays of vectors live in registers only if every loop over them is unrolled.
#undef TEMPER_UNROLL
#define TEMPER_UNROLL _Pragma("GCC unroll 8")

// For lambdas that use vectors: they do not inherit the target, and must be inlined to be fast.
#undef TEMPER_SIMD_LAMBDA
#define TEMPER_SIMD_LAMBDA HWY_ATTR __attribute__((always_inline))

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

constexpr int64_t kCacheLine = 64;

// A tile of kGemmRows x kTileVectors sums, a row of b and an element of a fill the 32 or 16 vector registers.
constexpr int64_t kTileVectors = HWY_ARCH_ARM_A64 || kLanes == 16 ? 4 : 2;
constexpr int64_t kPanelCols = kTileVectors * kLanes;

#if HWY_TARGET != HWY_SCALAR
// Each 128-bit block of the result holds four numbers, read `step` bytes after those of the block before.
template <DType kType, class D>
HWY_INLINE hn::Vec<D> load_blocks(D d, const char* from, int64_t step) {
  constexpr int64_t kBlocks = hn::MaxLanes(D()) / 4;
  if constexpr (kBlocks == 1) {
    return load_widened<kType>(d, from);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, load_blocks<kType>(half, from + kBlocks / 2 * step, step),
                       load_blocks<kType>(half, from, step));
  }
}
#endif

// Reads four numbers from each of kLanes lines, `step` bytes apart: to[k] holds the k-th of every line.
// With a stored row of a weight in each lane, no sum has to cross lanes.
template <DType kType>
HWY_INLINE void load_transposed(const char* from, [[maybe_unused]] int64_t step, Vec* to) {
#if HWY_TARGET == HWY_SCALAR
  for (int64_t k = 0; k < 4; ++k) to[k] = load<kType>(from + k * size_of(kType));
#else
  Vec lines[4];
  TEMPER_UNROLL for (int i = 0; i < 4; ++i) lines[i] = load_blocks<kType>(kTag, from + i * step, 4 * step);
  const Vec even_low = hn::InterleaveLower(kTag, lines[0], lines[2]);
  const Vec odd_low = hn::InterleaveLower(kTag, lines[1], lines[3]);
  const Vec even_high = hn::InterleaveUpper(kTag, lines[0], lines[2]);
  const Vec odd_high = hn::InterleaveUpper(kTag, lines[1], lines[3]);
  to[0] = hn::InterleaveLower(kTag, even_low, odd_low);
  to[1] = hn::InterleaveUpper(kTag, even_low, odd_low);
  to[2] = hn::InterleaveLower(kTag, even_high, odd_high);
  to[3] = hn::InterleaveUpper(kTag, even_high, odd_high);
#endif
}

// The same for 16 bytes of any meaning.
HWY_INLINE void load_words(const char* from, int64_t step, Words* to) {
  Vec words[4];
  load_transposed<DType::kF32>(from, step, words);
  TEMPER_UNROLL for (int i = 0; i < 4; ++i) to[i] = hn::BitCast(kWordTag, words[i]);
}

// The value of the f16 in the low half of each word.
HWY_INLINE Vec widen_low_halves(Words words) {
  const auto halves = hn::TruncateTo(hn::Rebind<uint16_t, Tag>(), words);
  return hn::PromoteTo(kTag, hn::BitCast(hn::Rebind<hwy::float16_t, Tag>(), halves));
}

HWY_INLINE Vec widen_signed_bytes(Words words, int byte) {
  const Ints top = hn::BitCast(kIntTag, hn::ShiftLeftSame(words, 24 - 8 * byte));
  return hn::ConvertTo(kTag, hn::ShiftRight<24>(top));
}

HWY_INLINE void prefetch_to_l2(const char* address) { __builtin_prefetch(address, 0, 2); }

constexpr int64_t kTableVectors = 16 / kLanes;  // that hold the 16 values of a 4-bit code

HWY_INLINE void load_table(const char* values, float scale, Vec* table) {
  TEMPER_UNROLL for (int64_t i = 0; i < kTableVectors; ++i) {
    table[i] = hn::Mul(load(values + i * kLanes * sizeof(float)), splat(scale));
  }
}

// The entries of `table` that the low four bits of each word select.
template <int64_t kVectors = kTableVectors>
HWY_INLINE Vec look_up(const Vec* table, Words codes) {
  if constexpr (kVectors == 1) {
    return hn::TableLookupLanes(*table,
                                hn::IndicesFromVec(kTag, hn::And(codes, hn::Set(kWordTag, kLanes - 1))));
  } else {
    const auto is_upper = hn::RebindMask(kTag, hn::TestBit(codes, hn::Set(kWordTag, kVectors / 2 * kLanes)));
    return hn::IfThenElse(is_upper, look_up<kVectors / 2>(table + kVectors / 2, codes),
                          look_up<kVectors / 2>(table, codes));
  }
}

}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
