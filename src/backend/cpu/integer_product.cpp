#include "backend/cpu/integer_product.h"

#include <algorithm>
#include <cstddef>

#include "quant/gguf_blocks.h"
#include "quant/quantized.h"

// AVX-512 is of use here only with its dot products.
#define HWY_WANT_AVX3_DL
#define TEMPER_AVX512_TARGET HWY_AVX3_DL
#include "backend/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/integer_product.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/byte_dots.h"
#include "backend/cpu/simd.h"
#include "backend/cpu/stripes.h"

// A stripe is kLanes rows of the weight. One group of it at a time is unpacked into registers and meets every
// row of x, so a prompt pays for the unpacking once and a single token takes the same path.
HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {
namespace {

constexpr int kGroupWords = RoundedGroup::kValues / 4;

// Weights of scale * code - offset.
struct Factors {
  Vec scale;
  Vec offset;
};

HWY_INLINE Factors centred(Vec scale, float zero) { return {scale, hn::Mul(scale, splat(zero))}; }

// In every byte, the bits under `mask` after a shift to the right, or to the left if it is negative.
HWY_INLINE Words field(Words words, int shift, uint32_t mask) {
  const Words moved = shift < 0 ? hn::ShiftLeftSame(words, -shift) : hn::ShiftRightSame(words, shift);
  return hn::And(moved, hn::Set(kWordTag, mask * 0x01010101U));
}

// The hardware does not follow so many rows at once. While a stripe is read, this asks for the next, in
// order.
class Lookahead {
 public:
  explicit Lookahead(const char* next) : next_(next) {}

  template <int64_t kBytes>
  HWY_INLINE void advance() {
    _Pragma("GCC unroll 32") for (int64_t at = 0; at < kBytes; at += kCacheLine)
        __builtin_prefetch(next_ + at);
    next_ += kBytes;
  }

 private:
  const char* next_;
};

// One stripe's product with all the rows, a block after another.
class Stripe {
 public:
  Stripe(const RoundedRows& x, float* sums) : x_(x.groups), rows_(x.rows), sums_(sums) {}

  // The first row's block is at `block`, and each other row's `step` bytes further.
  template <DType kType>
  HWY_INLINE void add_block(const char* block, int64_t step, Lookahead& ahead) {
    constexpr BlockSize kBlock = block_of(kType);
    if constexpr (kBlock.values == RoundedGroup::kValues) {
      ahead.advance<kLanes * kBlock.bytes>();
      add_small_block<kType>(block, step);
    } else if constexpr (kType == DType::kQ6K) {
      add_q6k(block, step, ahead);
    } else {
      add_q4k_or_q5k<std::conditional_t<kType == DType::kQ4K, BlockQ4K, BlockQ5K>>(block, step, ahead);
    }
  }

 private:
  static HWY_INLINE void load_group(const char* from, int64_t step, Words* to) {
    load_words(from, step, to);
    load_words(from + 16, step, to + 4);
  }

  // The next group, in kParts parts with factors of their own.
  template <int kBits, int kParts = 1>
  HWY_INLINE void add_group(const Words* codes, const Factors* factors) {
    constexpr int kWords = kGroupWords / kParts;
    constexpr bool kHasOffset = kBits < 8 || kUnsignedBytes;
    const RoundedGroup* x = x_;
    x_ += rows_;
    float* sums = sums_;
    do {
      Vec sum = load(sums);
      TEMPER_UNROLL for (int part = 0; part < kParts; ++part) {
        const Ints dot = dot_bytes<kBits, kWords>(codes + part * kWords, x->codes.data() + 4 * part * kWords);
        if (kHasOffset)
          sum = hn::NegMulAdd(factors[part].offset, splat(kParts == 1 ? x->sum : x->half_sums[part]), sum);
        sum = hn::MulAdd(hn::ConvertTo(kTag, dot), hn::Mul(factors[part].scale, splat(x->scale)), sum);
      }
      store(sum, sums);
      sums += kLanes;
    } while (++x != x_);
  }

  template <DType kType>
  HWY_INLINE void add_small_block(const char* block, int64_t step) {
    Words head[4], codes[kGroupWords];
    load_words(block, step, head);
    const Vec scale = widen_low_halves(head[0]);
    if constexpr (kType == DType::kQ80) {
      load_group(block + offsetof(BlockQ80, codes), step, codes);
      TEMPER_UNROLL for (Words& word : codes) word =
          hn::Xor(word, hn::Set(kWordTag, kUnsignedBytes ? 0x80808080U : 0));
      const Factors factors = centred(scale, 128);
      add_group<8>(codes, &factors);
    } else {
      constexpr bool kHasFifth = kType == DType::kQ50;
      Words low[4];
      load_words(block + (kHasFifth ? offsetof(BlockQ50, low) : offsetof(BlockQ40, low)), step, low);
      const Words high = hn::Or(hn::ShiftRight<16>(head[0]), hn::ShiftLeft<16>(head[1]));
      TEMPER_UNROLL for (int i = 0; i < kGroupWords; ++i) {
        codes[i] = field(low[i % 4], i / 4 * 4, 15);
        if constexpr (kHasFifth) {
          // The product has the four bits at 4, 12, 20 and 28, among others.
          const Words four = hn::And(hn::ShiftRightSame(high, 4 * i), hn::Set(kWordTag, 15));
          codes[i] = hn::Or(codes[i], field(hn::Mul(four, hn::Set(kWordTag, 0x02040810U)), 0, 16));
        }
      }
      const Factors factors = centred(scale, kHasFifth ? 16 : 8);
      add_group<kHasFifth ? 5 : 4>(codes, &factors);
    }
  }

  template <class Block>
  HWY_INLINE void add_q4k_or_q5k(const char* block, int64_t step, Lookahead& ahead) {
    constexpr bool kHasFifth = std::is_same_v<Block, BlockQ5K>;
    Words head[4], low[kGroupWords], codes[kGroupWords];
    [[maybe_unused]] Words high[kGroupWords];
    load_words(block, step, head);
    if constexpr (kHasFifth) load_group(block + offsetof(Block, high), step, high);
    const Vec scale = widen_low_halves(head[0]), min_scale = widen_low_halves(hn::ShiftRight<16>(head[0]));
    const Words scales[2]{field(head[1], 0, 63), hn::Or(field(head[3], 0, 15), field(head[1], 2, 48))};
    const Words mins[2]{field(head[2], 0, 63), hn::Or(field(head[3], 4, 15), field(head[2], 2, 48))};
    for (int pair = 0; pair < 4; ++pair) {
      load_group(block + offsetof(Block, low) + 32 * pair, step, low);
      TEMPER_UNROLL for (int half = 0; half < 2; ++half) {
        const int part = 2 * pair + half;
        ahead.advance<kLanes * sizeof(Block) / 8>();
        TEMPER_UNROLL for (int i = 0; i < kGroupWords; ++i) {
          codes[i] = field(low[i], 4 * half, 15);
          if constexpr (kHasFifth) codes[i] = hn::Or(codes[i], hn::ShiftLeft<4>(field(high[i], part, 1)));
        }
        const Factors factors{hn::Mul(scale, widen_signed_bytes(scales[part / 4], part % 4)),
                              hn::Mul(min_scale, widen_signed_bytes(mins[part / 4], part % 4))};
        add_group<kHasFifth ? 5 : 4>(codes, &factors);
      }
    }
  }

  HWY_INLINE void add_q6k(const char* block, int64_t step, Lookahead& ahead) {
    Words parts[4], tail[4], low[2 * kGroupWords], high[kGroupWords], codes[kGroupWords];
    load_words(block + offsetof(BlockQ6K, parts), step, parts);
    load_words(block + sizeof(BlockQ6K) - 16, step, tail);
    const Vec scale = widen_low_halves(hn::ShiftRight<16>(tail[3]));
    for (int half = 0; half < 2; ++half) {
      load_group(block + offsetof(BlockQ6K, high) + 32 * half, step, high);
      TEMPER_UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
        ahead.advance<kLanes * sizeof(BlockQ6K) / 8>();
        Words* const own = low + quarter % 2 * kGroupWords;
        if (quarter < 2) load_group(block + 64 * half + 32 * quarter, step, own);
        TEMPER_UNROLL for (int i = 0; i < kGroupWords; ++i) codes[i] =
            hn::Or(field(own[i], quarter / 2 * 4, 15), field(high[i], 2 * quarter - 4, 48));
        const Words four_parts = parts[2 * half + quarter / 2];
        const Factors factors[2]{
            centred(hn::Mul(scale, widen_signed_bytes(four_parts, quarter % 2 * 2)), 32),
            centred(hn::Mul(scale, widen_signed_bytes(four_parts, quarter % 2 * 2 + 1)), 32)};
        add_group<6, 2>(codes, factors);
      }
    }
  }

  const RoundedGroup* x_;
  int64_t rows_;
  float* sums_;  // [rows, kLanes]
};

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
    Stripe stripe(x, sums);
    Lookahead ahead(first + kLanes * row_bytes);
    for (const char* block = first; block < first + row_bytes; block += kBlock.bytes)
      stripe.add_block<kType>(block, step, ahead);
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

void target_multiply_rounded(const RoundedRows& x, const Matrix& weight, const Matrix& out) {
  switch (weight.type) {
    case DType::kQ80:
      return multiply<DType::kQ80>(x, weight, out);
    case DType::kQ40:
      return multiply<DType::kQ40>(x, weight, out);
    case DType::kQ50:
      return multiply<DType::kQ50>(x, weight, out);
    case DType::kQ4K:
      return multiply<DType::kQ4K>(x, weight, out);
    case DType::kQ5K:
      return multiply<DType::kQ5K>(x, weight, out);
    default:
      return multiply<DType::kQ6K>(x, weight, out);
  }
}

}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace temper::cpu {

HWY_EXPORT(target_round_row);
HWY_EXPORT(target_multiply_rounded);

void round_row(const float* x, int64_t count, const RoundedRows& to, int64_t row) {
  HWY_DYNAMIC_DISPATCH(target_round_row)(x, count, to, row);
}

void multiply_rounded(const RoundedRows& x, const Matrix& weight, const Matrix& out) {
  HWY_DYNAMIC_DISPATCH(target_multiply_rounded)(x, weight, out);
}

}  // namespace temper::cpu
#endif
