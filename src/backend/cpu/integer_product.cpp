#include "backend/cpu/integer_product.h"

#include <algorithm>

#include "quant/affine.h"
#include "quant/codec.h"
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

// add_rows(first, end, stripe) adds the products of the stripe whose first row lies from `first` to `end`.
template <class AddRows>
HWY_INLINE void multiply_stripes(const RoundedRows& x, const Matrix& weight, const Matrix& out,
                                 const AddRows& add_rows) {
  const int64_t row_bytes = gguf_row_bytes(weight.type, weight.cols);
  const char* const start = weight.data + gguf_row_bytes(weight.type, weight.whole.first);
  HWY_ALIGN float sums[RoundedRows::kMostRows * kLanes];
  for (int64_t col = 0; col < out.cols;) {
    // Rows too few for a stripe each fill all its lanes.
    const int64_t count = col + kLanes <= out.cols ? kLanes : 1, step = count == kLanes ? row_bytes : 0;
    const char* const first = start + col * row_bytes;
    std::fill_n(sums, x.rows * kLanes, 0.0F);
    IntegerStripe stripe{x.groups, x.rows, sums, step, first + kLanes * row_bytes};
    add_rows(first, first + row_bytes, stripe);
    for (int64_t row = 0; row < x.rows; ++row) store(load(sums + row * kLanes), out.floats(row, col), count);
    col += count;
  }
}

template <DType kType>
void multiply(const RoundedRows& x, const Matrix& weight, const Matrix& out) {
  multiply_stripes(x, weight, out,
                   [](const char* block, const char* end, IntegerStripe& stripe) TEMPER_SIMD_LAMBDA {
                     for (; block < end; block += block_of(kType).bytes)
                       GgufFormat<kType>::multiply(block, stripe);
                   });
}

void multiply_affine(const RoundedRows& x, const Matrix& weight, const Matrix& out) {
  const AffineFormat format = affine_format(weight.type).value();
  const int64_t block_bytes = block_of(weight.type).bytes;
  multiply_stripes(x, weight, out,
                   [&](const char* block, const char* end, IntegerStripe& stripe) TEMPER_SIMD_LAMBDA {
                     for (; block < end; block += block_bytes) multiply_affine_block(format, block, stripe);
                   });
}

// `group` is in the first of the lines that the stripe reads.
HWY_INLINE void add_unpacked_group(const UnpackedGroup& group, float zero, IntegerStripe& stripe) {
  Words codes[kGroupWords], numbers[4];
  stripe.read(reinterpret_cast<const char*>(group.codes.data()), codes);
  stripe.read<4>(reinterpret_cast<const char*>(&group) + offsetof(UnpackedGroup, scales), numbers);
  TEMPER_UNROLL for (Words& word : codes) word =
      hn::Xor(word, hn::Set(kWordTag, kUnsignedBytes ? 0x80808080U : 0));
  Factors factors[2];
  TEMPER_UNROLL for (int half = 0; half < 2; ++half) {
    const Vec scale = hn::BitCast(kTag, numbers[half]);
    factors[half] = {scale, hn::MulAdd(scale, splat(zero), hn::BitCast(kTag, numbers[2 + half]))};
  }
  stripe.add_group<8, 2, true>(codes, factors);
}

// For a type with no vector code: its Codec unpacks 256 values of each row at a time.
void multiply_unpacked(const RoundedRows& x, const Matrix& weight, const Matrix& out) {
  const BlockSize size = block_of(weight.type);
  const auto unpack = traits_of(weight.type).codec->unpack;
  const auto zero = static_cast<float>((kUnsignedBytes ? 128 : 0) - code_offset(weight.type));
  const int64_t most_bytes = 256 / size.values * size.bytes;
  UnpackedGroup lines[kLanes][8];
  multiply_stripes(
      x, weight, out, [&](const char* from, const char* end, IntegerStripe& stripe) TEMPER_SIMD_LAMBDA {
        const int64_t step = stripe.row_step;
        stripe.row_step = step == 0 ? 0 : sizeof(lines[0]);
        for (; from < end; from += most_bytes) {
          const int64_t blocks = std::min<int64_t>(most_bytes, end - from) / size.bytes;
          stripe.prefetch(blocks * size.bytes);
          for (int64_t lane = 0; lane < (step == 0 ? 1 : kLanes); ++lane)
            unpack(weight.type, reinterpret_cast<const uint8_t*>(from + lane * step), blocks, lines[lane]);
          for (int64_t group = 0; group < blocks * size.values / 32; ++group)
            add_unpacked_group(lines[0][group], zero, stripe);
        }
      });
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
  if (!is_gguf_type(type)) return nullptr;
  if (affine_format(type).value_or(AffineFormat()).bits == 4) return &multiply_affine;
  return pick_for_format(type, traits_of(type).codec->unpack != nullptr ? &multiply_unpacked : nullptr,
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
