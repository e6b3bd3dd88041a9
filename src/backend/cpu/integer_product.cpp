#include "backend/cpu/integer_product.h"

#include <algorithm>

#include "quant/quantized.h"

// AVX-512 is of use here only with its dot products.
#define HWY_WANT_AVX3_DL
#define TEMPER_AVX512_TARGET HWY_AVX3_DL
#include "backend/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/integer_product.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/gguf_formats.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {
namespace {

template <DType kType>
void multiply(const RoundedRows& x, const Matrix& weight, const Matrix& out) {
  constexpr BlockSize kBlock = block_of(kType);
  const int64_t row_bytes = gguf_row_bytes(kType, weight.cols);
  const char* const start = weight.data + weight.whole.first / kBlock.values * kBlock.bytes;
  HWY_ALIGN float sums[RoundedRows::kMostRows * kLanes];
  for (int64_t col = 0; col < out.cols;) {
    // Rows too few for a stripe each fill all its lanes.
    const int64_t count = col + kLanes <= out.cols ? kLanes : 1, step = count == kLanes ? row_bytes : 0;
    const char* const first = start + col * row_bytes;
    std::fill_n(sums, x.rows * kLanes, 0.0F);
    IntegerStripe stripe{x.groups, x.rows, sums, step, first + kLanes * row_bytes};
    for (const char* block = first; block < first + row_bytes; block += kBlock.bytes)
      GgufFormat<kType>::multiply(block, stripe);
    for (int64_t row = 0; row < x.rows; ++row) store(load(sums + row * kLanes), out.floats(row, col), count);
    col += count;
  }
}

}  // namespace

void target_round_row(const float* x, int64_t count, const RoundedRows& to, int64_t row) {
  constexpr int64_t kValues = RoundedGroup::kValues;
  for (int64_t first = 0; first < count; first += kValues) {
    RoundedGroup& group = to.groups[first / kValues * to.rows + row];
    Vec largest = splat(0), zero_if_finite = splat(0);
    TEMPER_UNROLL for (int64_t i = first; i < first + kValues; i += kLanes) {
      largest = hn::Max(largest, hn::Abs(load(x + i)));
      zero_if_finite = hn::MulAdd(load(x + i), splat(0), zero_if_finite);
    }
    const float scale = hn::GetLane(hn::MaxOfLanes(kTag, largest)) / 127;
    const Vec inverse = splat(scale >= 0x1p-126F ? 1 / scale : 0);
    Ints sums[2]{hn::Zero(kIntTag), hn::Zero(kIntTag)};
    TEMPER_UNROLL for (int64_t i = 0; i < kValues; i += kLanes) {
      const Ints codes = hn::NearestInt(hn::Mul(load(x + first + i), inverse));
      const hn::Rebind<int8_t, Tag> bytes;
      hn::StoreU(hn::DemoteTo(bytes, codes), bytes, group.codes.data() + i);
      sums[i / 16] = hn::Add(sums[i / 16], codes);
    }
    const auto total = [](Ints sum) TEMPER_SIMD_LAMBDA { return sum_of_lanes(hn::ConvertTo(kTag, sum)); };
    const float low = total(sums[0]), high = total(sums[1]);
    group.scale = scale + sum_of_lanes(zero_if_finite);
    group.sum = (low + high) * scale;
    group.half_sums = {low * scale, high * scale};
  }
}

IntegerProduct target_integer_product(DType type) {
  return pick_for_format(type, IntegerProduct(),
                         [](auto known) { return &multiply<decltype(known)::value>; });
}

}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace temper::cpu {

HWY_EXPORT(target_round_row);
HWY_EXPORT(target_integer_product);

void round_row(const float* x, int64_t count, const RoundedRows& to, int64_t row) {
  HWY_DYNAMIC_DISPATCH(target_round_row)(x, count, to, row);
}

IntegerProduct integer_product(DType type) { return HWY_DYNAMIC_DISPATCH(target_integer_product)(type); }

}  // namespace temper::cpu
#endif
