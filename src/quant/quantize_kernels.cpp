#include "quant/quantize_kernels.h"

#include <utility>

#include "quant/quantized.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/quantize_kernels.cpp"
#include <hwy/foreach_target.h>
// Only after the line above, which includes this file again for each target.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace temper::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, 16>;
using Integers = hn::RebindToSigned<Floats>;
constexpr Floats kFloats;
constexpr Integers kIntegers;

HWY_INLINE hn::Vec<Floats> load(DType type, const void* from, size_t index) {
  if (type == DType::kF32) return hn::LoadU(kFloats, static_cast<const float*>(from) + index);
  const auto bits = hn::LoadU(hn::Rebind<uint16_t, Floats>(), static_cast<const uint16_t*>(from) + index);
  if (type == DType::kF16)
    return hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::PromoteTo(kIntegers, bits)));
}

float widen(DType type, const void* from, int64_t blocks, float* to) {
  // Magnitudes are ordered as their bits are, which puts infinity and NaN above all others.
  auto largest = hn::Zero(kIntegers);
  for (size_t i = 0; i < static_cast<size_t>(blocks * kQuantizedBlock); i += hn::Lanes(kFloats)) {
    const auto values = load(type, from, i);
    hn::StoreU(values, kFloats, to + i);
    largest = hn::Max(largest, hn::BitCast(kIntegers, hn::Abs(values)));
  }
  return std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(kIntegers, largest)));
}

// How many midpoints lie below each value. A true comparison is -1.
template <size_t... kIndex>
HWY_INLINE hn::Vec<Integers> nf4_codes(hn::Vec<Floats> values, std::index_sequence<kIndex...> /*midpoints*/) {
  static constexpr auto kMidpoints = midpoints_of(kNF4Values);
  auto codes = hn::Zero(kIntegers);
  ((codes = hn::Sub(
        codes, hn::BitCast(kIntegers,
                           hn::VecFromMask(kFloats, hn::Gt(values, hn::Set(kFloats, kMidpoints[kIndex])))))),
   ...);
  return codes;
}

void nf4(const float* values, int64_t blocks, uint8_t* codes, float* scales) {
  // A pass of its own, so that no block waits for its maximum and a division.
  for (int64_t block = 0; block < blocks; ++block) {
    auto largest = hn::Zero(kFloats);
    for (size_t i = 0; i < kQuantizedBlock; i += hn::Lanes(kFloats))
      largest = hn::Max(largest, hn::Abs(hn::LoadU(kFloats, values + block * kQuantizedBlock + i)));
    scales[block] = hn::GetLane(hn::MaxOfLanes(kFloats, largest));
  }
  const hn::Rebind<uint8_t, Floats> bytes;
  for (int64_t block = 0; block < blocks; ++block) {
    const auto factor = hn::Set(kFloats, reciprocal_of_scale(scales[block]));
    uint8_t single[kQuantizedBlock];
    for (size_t i = 0; i < kQuantizedBlock; i += hn::Lanes(kFloats)) {
      const auto scaled = hn::Mul(hn::LoadU(kFloats, values + block * kQuantizedBlock + i), factor);
      hn::StoreU(hn::DemoteTo(bytes, nf4_codes(scaled, std::make_index_sequence<15>())), bytes, single + i);
    }
    for (int64_t i = 0; i < kQuantizedBlock / 2; ++i)
      codes[block * kQuantizedBlock / 2 + i] = static_cast<uint8_t>(single[2 * i] << 4 | single[2 * i + 1]);
  }
}

void int8(const float* values, int64_t blocks, float factor, int8_t* codes) {
  const hn::Rebind<int8_t, Floats> bytes;
  for (size_t i = 0; i < static_cast<size_t>(blocks * kQuantizedBlock); i += hn::Lanes(kFloats)) {
    const auto scaled = hn::Mul(hn::LoadU(kFloats, values + i), hn::Set(kFloats, factor));
    hn::StoreU(hn::DemoteTo(bytes, hn::NearestInt(scaled)), bytes, codes + i);
  }
}

// No multiplication is fused with an addition, so that every processor gives the same sums.
CodeSums round_lanes(const SearchLanes* values, int count, const CodeRule& rule, SearchLanes* codes) {
  CodeSums sums;
  const auto low = hn::Set(kFloats, rule.low);
  const auto high = hn::Set(kFloats, rule.high);
  for (size_t lane = 0; lane < kSearchLanes; lane += hn::Lanes(kFloats)) {
    const auto offset = hn::LoadU(kFloats, &rule.offset[lane]);
    const auto factor = hn::LoadU(kFloats, &rule.factor[lane]);
    auto total = hn::Zero(kFloats);
    auto squares = total;
    auto products = total;
    for (int i = 0; i < count; ++i) {
      const auto value = hn::LoadU(kFloats, &values[i][lane]);
      const auto code = hn::Round(hn::Min(hn::Max(hn::Mul(hn::Add(value, offset), factor), low), high));
      hn::StoreU(code, kFloats, &codes[i][lane]);
      total = hn::Add(total, code);
      squares = hn::MulAdd(code, code, squares);  // exact either way
      products = hn::Add(products, hn::Mul(code, value));
    }
    hn::StoreU(total, kFloats, &sums.codes[lane]);
    hn::StoreU(squares, kFloats, &sums.squares[lane]);
    hn::StoreU(products, kFloats, &sums.products[lane]);
  }
  return sums;
}

}  // namespace

const QuantizeKernels* target_quantize_kernels() {
  static constexpr QuantizeKernels kKernels{
      .widen = widen, .nf4 = nf4, .int8 = int8, .round_lanes = round_lanes};
  return &kKernels;
}

}  // namespace temper::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace temper {

HWY_EXPORT(target_quantize_kernels);

const QuantizeKernels& quantize_kernels() { return *HWY_DYNAMIC_DISPATCH(target_quantize_kernels)(); }

}  // namespace temper
#endif
