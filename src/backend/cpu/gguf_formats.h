// Vector code for each of GGUF's types. The guard toggles as in simd.h.
#if defined(TEMPER_CPU_GGUF_FORMATS_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TEMPER_CPU_GGUF_FORMATS_H
#undef TEMPER_CPU_GGUF_FORMATS_H
#else
#define TEMPER_CPU_GGUF_FORMATS_H
#endif

#include <cstddef>
#include <type_traits>

#include "backend/cpu/integer_stripe.h"
#include "quant/gguf_blocks.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {

// A type's specialisation has two functions, for which a block is groups of 32 values:
//   decode(block, group, i)  a vector's worth of the group's values, from the i-th on
//   multiply(block, stripe)  unpacks this block of each row of the stripe, and adds its groups in order
// Where either is missing, the type's Codec does the work: see decode.cpp and integer_product.cpp.
template <DType kType>
struct GgufFormat;

HWY_INLINE float half_at(const char* from) {
  return hn::GetLane(load_widened<DType::kF16>(hn::CappedTag<float, 1>(), from));
}

template <class Byte = uint8_t>
HWY_INLINE Ints load_bytes(const char* from) {
  return hn::PromoteTo(kIntTag, hn::LoadU(hn::Rebind<Byte, Tag>(), reinterpret_cast<const Byte*>(from)));
}

// The bits under `mask` of a vector's worth of bytes, after a shift to the right.
HWY_INLINE Ints load_field(const char* from, int shift, int mask) {
  return hn::And(hn::ShiftRightSame(load_bytes(from), shift), hn::Set(kIntTag, mask));
}

HWY_INLINE Vec scaled_codes(Ints codes, int zero, float scale) {
  return hn::Mul(hn::ConvertTo(kTag, hn::Sub(codes, hn::Set(kIntTag, zero))), splat(scale));
}

// In every byte, the bits under `mask` after a shift to the right, or to the left if it is negative.
HWY_INLINE Words field(Words words, int shift, uint32_t mask) {
  const Words moved = shift < 0 ? hn::ShiftLeftSame(words, -shift) : hn::ShiftRightSame(words, shift);
  return hn::And(moved, hn::Set(kWordTag, mask * 0x01010101U));
}

template <>
struct GgufFormat<DType::kQ80> {
  static HWY_INLINE Vec decode(const char* block, int /*group*/, int i) {
    return scaled_codes(load_bytes<int8_t>(block + offsetof(BlockQ80, codes) + i), 0, half_at(block));
  }

  static HWY_INLINE void multiply(const char* block, IntegerStripe& stripe) {
    Words head[4], codes[kGroupWords];
    stripe.prefetch<BlockQ80>();
    stripe.read<4>(block, head);
    const Factors factors = centred(widen_low_halves(head[0]), 128);
    stripe.read(block + offsetof(BlockQ80, codes), codes);
    TEMPER_UNROLL for (Words& word : codes) word =
        hn::Xor(word, hn::Set(kWordTag, kUnsignedBytes ? 0x80808080U : 0));
    stripe.add_group<8>(codes, &factors);
  }
};

template <class Block, int kBits>
struct SingleScaleFormat {
  static HWY_INLINE Vec decode(const char* block, int /*group*/, int i) {
    Ints codes = load_field(block + offsetof(Block, low) + i % 16, i / 16 * 4, 15);
    if constexpr (kBits == 5) {
      const Words fifths = hn::Shr(hn::Set(kWordTag, value_at<uint32_t>(block + offsetof(Block, high))),
                                   hn::Iota(kWordTag, i));
      codes = hn::Or(codes, hn::And(hn::BitCast(kIntTag, hn::ShiftLeft<4>(fifths)), hn::Set(kIntTag, 16)));
    }
    return scaled_codes(codes, 1 << (kBits - 1), half_at(block));
  }

  static HWY_INLINE void multiply(const char* block, IntegerStripe& stripe) {
    Words head[4], low[4], codes[kGroupWords];
    stripe.prefetch<Block>();
    stripe.read<4>(block, head);
    const Factors factors = centred(widen_low_halves(head[0]), 1 << (kBits - 1));
    stripe.read<4>(block + offsetof(Block, low), low);
    const Words high = hn::Or(hn::ShiftRight<16>(head[0]), hn::ShiftLeft<16>(head[1]));
    TEMPER_UNROLL for (int i = 0; i < kGroupWords; ++i) {
      codes[i] = field(low[i % 4], i / 4 * 4, 15);
      if constexpr (kBits == 5) {
        // The product has the four bits at 4, 12, 20 and 28, among others.
        const Words four = hn::And(hn::ShiftRightSame(high, 4 * i), hn::Set(kWordTag, 15));
        codes[i] = hn::Or(codes[i], field(hn::Mul(four, hn::Set(kWordTag, 0x02040810U)), 0, 16));
      }
    }
    stripe.add_group<kBits>(codes, &factors);
  }
};

template <>
struct GgufFormat<DType::kQ40> : SingleScaleFormat<BlockQ40, 4> {};
template <>
struct GgufFormat<DType::kQ50> : SingleScaleFormat<BlockQ50, 5> {};

template <class Block, int kBits>
struct FormatWithMins {
  static HWY_INLINE Vec decode(const char* block, int group, int i) {
    Ints codes = load_field(block + offsetof(Block, low) + 32 * (group / 2) + i, group % 2 * 4, 15);
    if constexpr (kBits == 5)
      codes = hn::Or(codes, hn::ShiftLeft<4>(load_field(block + offsetof(Block, high) + i, group, 1)));
    const char* const parts = block + offsetof(Block, parts);
    return hn::Sub(scaled_codes(codes, 0, half_at(block) * part_factor(parts, group, 0)),
                   splat(half_at(block + offsetof(Block, min_scale)) * part_factor(parts, group, 1)));
  }

  static HWY_INLINE void multiply(const char* block, IntegerStripe& stripe) {
    Words head[4], low[kGroupWords], codes[kGroupWords];
    [[maybe_unused]] Words high[kGroupWords];
    stripe.read<4>(block, head);
    if constexpr (kBits == 5) stripe.read(block + offsetof(Block, high), high);
    const Vec scale = widen_low_halves(head[0]), min_scale = widen_low_halves(hn::ShiftRight<16>(head[0]));
    const Words scales[2]{field(head[1], 0, 63), hn::Or(field(head[3], 0, 15), field(head[1], 2, 48))};
    const Words mins[2]{field(head[2], 0, 63), hn::Or(field(head[3], 4, 15), field(head[2], 2, 48))};
    for (int pair = 0; pair < 4; ++pair) {
      stripe.read(block + offsetof(Block, low) + 32 * pair, low);
      TEMPER_UNROLL for (int half = 0; half < 2; ++half) {
        const int part = 2 * pair + half;
        stripe.prefetch<Block, 8>();
        TEMPER_UNROLL for (int i = 0; i < kGroupWords; ++i) {
          codes[i] = field(low[i], 4 * half, 15);
          if constexpr (kBits == 5) codes[i] = hn::Or(codes[i], hn::ShiftLeft<4>(field(high[i], part, 1)));
        }
        const Factors factors{hn::Mul(scale, widen_signed_bytes(scales[part / 4], part % 4)),
                              hn::Mul(min_scale, widen_signed_bytes(mins[part / 4], part % 4))};
        stripe.add_group<kBits>(codes, &factors);
      }
    }
  }
};

template <>
struct GgufFormat<DType::kQ4K> : FormatWithMins<BlockQ4K, 4> {};
template <>
struct GgufFormat<DType::kQ5K> : FormatWithMins<BlockQ5K, 5> {};

template <>
struct GgufFormat<DType::kQ6K> {
  static HWY_INLINE Vec decode(const char* block, int group, int i) {
    const int half = group / 4, within = group % 4;
    const Ints codes =
        hn::Or(load_field(block + 64 * half + 32 * (within % 2) + i, within / 2 * 4, 15),
               hn::ShiftLeft<4>(load_field(block + offsetof(BlockQ6K, high) + 32 * half + i, 2 * within, 3)));
    const float part = value_at<int8_t>(block + offsetof(BlockQ6K, parts), 2 * group + i / 16);
    return scaled_codes(codes, 32, half_at(block + offsetof(BlockQ6K, scale)) * part);
  }

  static HWY_INLINE void multiply(const char* block, IntegerStripe& stripe) {
    Words parts[4], tail[4], low[2 * kGroupWords], high[kGroupWords], codes[kGroupWords];
    stripe.read<4>(block + offsetof(BlockQ6K, parts), parts);
    stripe.read<4>(block + sizeof(BlockQ6K) - 16, tail);
    const Vec scale = widen_low_halves(hn::ShiftRight<16>(tail[3]));
    for (int half = 0; half < 2; ++half) {
      stripe.read(block + offsetof(BlockQ6K, high) + 32 * half, high);
      TEMPER_UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
        stripe.prefetch<BlockQ6K, 8>();
        Words* const own = low + quarter % 2 * kGroupWords;
        if (quarter < 2) stripe.read(block + 64 * half + 32 * quarter, own);
        TEMPER_UNROLL for (int i = 0; i < kGroupWords; ++i) codes[i] =
            hn::Or(field(own[i], quarter / 2 * 4, 15), field(high[i], 2 * quarter - 4, 48));
        const Words four_parts = parts[2 * half + quarter / 2];
        const Factors factors[2]{
            centred(hn::Mul(scale, widen_signed_bytes(four_parts, quarter % 2 * 2)), 32),
            centred(hn::Mul(scale, widen_signed_bytes(four_parts, quarter % 2 * 2 + 1)), 32)};
        stripe.add_group<6, 2>(codes, factors);
      }
    }
  }
};

// In every byte, the entry of kTable that its code of four bits selects, plus kZero, modulo 256.
template <const std::array<int8_t, 16>& kTable, int kZero>
HWY_INLINE Words look_up_bytes(Words codes) {
  alignas(16) static constexpr auto kEntries = [] {
    std::array<uint8_t, 16> entries{};
    for (int i = 0; i < 16; ++i) entries[i] = static_cast<uint8_t>(kTable[i] + kZero);
    return entries;
  }();
#if HWY_TARGET == HWY_SCALAR
  uint32_t word = 0;
  for (int bit = 0; bit < 32; bit += 8) word |= uint32_t{kEntries[hn::GetLane(codes) >> bit & 15]} << bit;
  return hn::Set(kWordTag, word);
#else
  const hn::Repartition<uint8_t, Tag> bytes;
  return hn::BitCast(kWordTag,
                     hn::TableLookupBytes(hn::LoadDup128(bytes, kEntries.data()), hn::BitCast(bytes, codes)));
#endif
}

// Adds the group whose 16 bytes at `low` are as in Q4_0, but select from kTable. Its entries plus kZero have
// kBits bits.
template <const std::array<int8_t, 16>& kTable, int kZero, int kBits>
HWY_INLINE void add_table_group(const char* low, Vec scale, IntegerStripe& stripe) {
  Words words[4], codes[kGroupWords];
  stripe.read<4>(low, words);
  TEMPER_UNROLL for (int i = 0; i < kGroupWords; ++i) codes[i] =
      look_up_bytes<kTable, kZero>(field(words[i % 4], i / 4 * 4, 15));
  const Factors factors = centred(scale, kZero);
  stripe.add_group<kBits>(codes, &factors);
}

template <>
struct GgufFormat<DType::kMxfp4> {
  static HWY_INLINE Vec decode(const char* block, int /*group*/, int i) {
    const Ints codes = load_field(block + offsetof(BlockMxfp4, low) + i % 16, i / 16 * 4, 15);
    const Ints entries = hn::BitCast(kIntTag, look_up_bytes<kMxfp4Values, 12>(hn::BitCast(kWordTag, codes)));
    return scaled_codes(hn::And(entries, hn::Set(kIntTag, 255)), 12, mxfp4_scale(value_at<uint8_t>(block)));
  }

  static HWY_INLINE void multiply(const char* block, IntegerStripe& stripe) {
    Words head[4];
    stripe.prefetch<BlockMxfp4>();
    stripe.read<4>(block, head);
    const Vec power = hn::BitCast(kTag, hn::ShiftRight<1>(hn::ShiftLeft<24>(head[0])));
    add_table_group<kMxfp4Values, 12, 5>(block + offsetof(BlockMxfp4, low), hn::Mul(power, splat(0.5F)),
                                         stripe);
  }
};

constexpr int kIq4Zero = kUnsignedBytes ? 128 : 0;

template <>
struct GgufFormat<DType::kIq4Nl> {
  static HWY_INLINE void multiply(const char* block, IntegerStripe& stripe) {
    Words head[4];
    stripe.prefetch<BlockIq4Nl>();
    stripe.read<4>(block, head);
    add_table_group<kIq4Values, kIq4Zero, 8>(block + offsetof(BlockIq4Nl, low), widen_low_halves(head[0]),
                                             stripe);
  }
};

// In each lane, `bits` bits of the word, from `shift` on.
HWY_INLINE Words bits_at(Words words, int shift, int bits) {
  return hn::And(hn::ShiftRightSame(words, shift), hn::Set(kWordTag, (1U << bits) - 1));
}

// `scale` times a number of six bits, less 32.
HWY_INLINE Vec times_six_bits(Vec scale, Words low_four, Words high_two) {
  const Ints part = hn::BitCast(kIntTag, hn::Or(low_four, hn::ShiftLeft<4>(high_two)));
  return hn::Mul(scale, hn::ConvertTo(kTag, hn::Sub(part, hn::Set(kIntTag, 32))));
}

template <>
struct GgufFormat<DType::kIq4Xs> {
  static HWY_INLINE void multiply(const char* block, IntegerStripe& stripe) {
    Words head[4];
    stripe.read<4>(block, head);
    const Vec scale = widen_low_halves(head[0]);
    for (int group = 0; group < 8; ++group) {
      stripe.prefetch<BlockIq4Xs, 8>();
      add_table_group<kIq4Values, kIq4Zero, 8>(
          block + offsetof(BlockIq4Xs, low) + 16 * group,
          times_six_bits(scale, bits_at(head[1], 4 * group, 4), bits_at(head[0], 16 + 2 * group, 2)), stripe);
    }
  }
};

template <>
struct GgufFormat<DType::kQ2K> {
  static HWY_INLINE void multiply(const char* block, IntegerStripe& stripe) {
    Words parts[4], tail[4], low[kGroupWords], codes[kGroupWords];
    stripe.read<4>(block + offsetof(BlockQ2K, parts), parts);
    stripe.read<4>(block + sizeof(BlockQ2K) - 16, tail);
    const Vec scale = widen_low_halves(tail[3]), min_scale = widen_low_halves(hn::ShiftRight<16>(tail[3]));
    for (int half = 0; half < 2; ++half) {
      stripe.read(block + offsetof(BlockQ2K, low) + 32 * half, low);
      TEMPER_UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
        const int group = 4 * half + quarter;
        stripe.prefetch<BlockQ2K, 8>();
        TEMPER_UNROLL for (int i = 0; i < kGroupWords; ++i) codes[i] = field(low[i], 2 * quarter, 3);
        const auto times = [&](Vec unit, int nibble) TEMPER_SIMD_LAMBDA {
          const Words part = bits_at(parts[group / 2], quarter % 2 * 16 + 4 * nibble, 4);
          return hn::Mul(unit, hn::ConvertTo(kTag, hn::BitCast(kIntTag, part)));
        };
        const Factors factors[2]{{times(scale, 0), times(min_scale, 1)},
                                 {times(scale, 2), times(min_scale, 3)}};
        stripe.add_group<2, 2>(codes, factors);
      }
    }
  }
};

template <>
struct GgufFormat<DType::kQ3K> {
  static HWY_INLINE void multiply(const char* block, IntegerStripe& stripe) {
    Words parts[4], tail[4], low[kGroupWords], high[kGroupWords], codes[kGroupWords];
    stripe.read(block + offsetof(BlockQ3K, high), high);
    stripe.read<4>(block + offsetof(BlockQ3K, parts) - 4, parts);
    stripe.read<4>(block + sizeof(BlockQ3K) - 16, tail);
    const Vec scale = widen_low_halves(hn::ShiftRight<16>(tail[3]));
    const auto factors_of = [&](int p) TEMPER_SIMD_LAMBDA {
      return centred(times_six_bits(scale, bits_at(parts[1 + p / 4 % 2], p % 4 * 8 + p / 8 * 4, 4),
                                    bits_at(parts[3], p % 4 * 8 + p / 4 * 2, 2)),
                     4);
    };
    for (int half = 0; half < 2; ++half) {
      stripe.read(block + offsetof(BlockQ3K, low) + 32 * half, low);
      TEMPER_UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
        const int group = 4 * half + quarter;
        stripe.prefetch<BlockQ3K, 8>();
        TEMPER_UNROLL for (int i = 0; i < kGroupWords; ++i) codes[i] =
            hn::Or(field(low[i], 2 * quarter, 3), hn::ShiftLeft<2>(field(high[i], group, 1)));
        const Factors factors[2]{factors_of(2 * group), factors_of(2 * group + 1)};
        stripe.add_group<3, 2>(codes, factors);
      }
    }
  }
};

// As GgufFormat::multiply, for every AffineFormat of four bits.
HWY_INLINE void multiply_affine_block(AffineFormat format, const char* block, IntegerStripe& stripe) {
  Words head[4], low[4], codes[kGroupWords];
  stripe.prefetch(4 + format.group / 2);
  stripe.read<4>(block, head);
  const auto widen = [&](Words halves) TEMPER_SIMD_LAMBDA {
    return format.scale_type == DType::kF16 ? widen_low_halves(halves)
                                            : hn::BitCast(kTag, hn::ShiftLeft<16>(halves));
  };
  const Factors factors{widen(head[0]), hn::Neg(widen(hn::ShiftRight<16>(head[0])))};
  for (int at = 0; at < format.group / 2; at += 16) {
    stripe.read<4>(block + 4 + at, low);
    TEMPER_UNROLL for (int i = 0; i < kGroupWords; ++i) codes[i] = field(low[i % 4], i / 4 * 4, 15);
    stripe.add_group<4>(codes, &factors);
  }
}

// pick(std::integral_constant<DType, type>()) if the type has a GgufFormat, and otherwise `fallback`.
template <size_t kRow = 0, class Result, class Pick>
Result pick_for_format(DType type, Result fallback, Pick pick) {
  if constexpr (kRow < kTypeTraits.size()) {
    constexpr DType kType = kTypeTraits[kRow].type;
    if constexpr (requires { sizeof(GgufFormat<kType>); }) {
      if (type == kType) return pick(std::integral_constant<DType, kType>());
    }
    return pick_for_format<kRow + 1>(type, fallback, pick);
  }
  return fallback;
}

}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
