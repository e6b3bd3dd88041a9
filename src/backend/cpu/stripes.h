// Reads weights with a stored row in each lane, so that no sum has to cross lanes. The guard toggles as in
// simd.h.
#if defined(TEMPER_CPU_STRIPES_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TEMPER_CPU_STRIPES_H
#undef TEMPER_CPU_STRIPES_H
#else
#define TEMPER_CPU_STRIPES_H
#endif

#include "backend/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {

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

}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
