// Compiled with -ffp-contract=off, since a block's scale is a rounded product plus an offset.
#include "backend/cpu/decode.h"

#include <algorithm>
#include <cstddef>

#include "backend/cpu/simd_targets.h"
#include "quant/gguf_blocks.h"
#include "quant/quantized.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/decode.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/nf4.h"
#include "backend/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kCodesPerWord = 8;

// A vector's worth of a block's codes, from the one at `first`.
HWY_INLINE Words load_codes(const char* block, int64_t first) {
  // Of each code in a little-endian word.
  alignas(64) static constexpr uint32_t kShifts[]{4, 0, 12, 8, 20, 16, 28, 24, 4, 0, 12, 8, 20, 16, 28, 24};
  Words words = hn::Set(kWordTag, value_at<uint32_t>(block, first / kCodesPerWord));
  if constexpr (kLanes > kCodesPerWord) {
    const Words next = hn::Set(kWordTag, value_at<uint32_t>(block, first / kCodesPerWord + 1));
    words = hn::IfThenElse(hn::FirstN(kWordTag, kCodesPerWord), words, next);
  }
  return hn::Shr(words, hn::Load(kWordTag, kShifts + first % kCodesPerWord));  // with other codes above it
}

HWY_INLINE void decode_block(const Matrix& from, const QuantizedLayout& layout, int64_t block, float* to) {
  Vec table[kTableVectors];
  load_nf4_table(from, layout, nf4_scale(from, layout, block), table);
  const char* const codes = from.data + block * (kQuantizedBlock / 2);
  TEMPER_UNROLL for (int64_t i = 0; i < kQuantizedBlock; i += kLanes)
      store(look_up(table, load_codes(codes, i)), to + i);
}

// The decoders take the elements [first, end) of the whole matrix.
void decode_4_bits(const Matrix from, const QuantizedLayout layout, int64_t first, int64_t end, float* to) {
  while (first < end) {
    const int64_t block = first / kQuantizedBlock, skipped = first % kQuantizedBlock;
    const int64_t whole_blocks = skipped == 0 ? (end - first) / kQuantizedBlock : 0;
    for (int64_t i = 0; i < whole_blocks; ++i)
      decode_block(from, layout, block + i, to + i * kQuantizedBlock);
    int64_t count = whole_blocks * kQuantizedBlock;
    if (count == 0) {
      HWY_ALIGN float spare[kQuantizedBlock];
      decode_block(from, layout, block, spare);
      count = std::min(kQuantizedBlock - skipped, end - first);
      std::copy_n(spare + skipped, count, to);
    }
    first += count;
    to += count;
  }
}

void decode_8_bits(const Matrix from, const QuantizedLayout layout, int64_t first, int64_t end, float* to) {
  const int64_t width = from.whole.cols;
  while (first < end) {
    const int64_t row = first / width, col = first % width, length = std::min(width - col, end - first);
    const auto* const codes = reinterpret_cast<const int8_t*>(from.data) + row * int8_row_bytes(width) + col;
    const Vec scale = splat(value_at<float>(from.data + layout.scales, row));
    // A last vector may reach into the scales, of which there are 16 bytes at least.
    for_each_vector(length, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
      const auto wide = hn::PromoteTo(kIntTag, hn::LoadU(hn::Rebind<int8_t, Tag>(), codes + i));
      store(hn::Mul(hn::ConvertTo(kTag, wide), scale), to + i, count);
    });
    first += length;
    to += length;
  }
}

// GGUF's blocks are decoded in groups of this many values.
constexpr int64_t kGroup = 32;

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

// The 6-bit scale (0) or minimum (1) of a group of Q4_K or Q5_K, from the 12 bytes that hold all eight.
HWY_INLINE float group_factor(const char* packed, int group, int which) {
  const int own = value_at<uint8_t>(packed, group % 4 + 4 * which);
  if (group < 4) return static_cast<float>(own & 63);
  return static_cast<float>((value_at<uint8_t>(packed, group + 4) >> 4 * which & 15) | own >> 6 << 4);
}

template <DType kType>
HWY_INLINE void decode_group(const char* block, [[maybe_unused]] int group, float* to) {
  const float scale = half_at(kType == DType::kQ6K ? block + offsetof(BlockQ6K, scale) : block);
  TEMPER_UNROLL for (int i = 0; i < kGroup; i += kLanes) {
    Vec values;
    if constexpr (kType == DType::kQ80) {
      values = hn::Mul(hn::ConvertTo(kTag, load_bytes<int8_t>(block + offsetof(BlockQ80, codes) + i)),
                       splat(scale));
    } else if constexpr (kType == DType::kQ40 || kType == DType::kQ50) {
      constexpr bool kHasFifth = kType == DType::kQ50;
      Ints codes = load_field(
          block + (kHasFifth ? offsetof(BlockQ50, low) : offsetof(BlockQ40, low)) + i % 16, i / 16 * 4, 15);
      if constexpr (kHasFifth) {
        const Words fifths = hn::Shr(hn::Set(kWordTag, value_at<uint32_t>(block + offsetof(BlockQ50, high))),
                                     hn::Iota(kWordTag, i));
        codes = hn::Or(codes, hn::And(hn::BitCast(kIntTag, hn::ShiftLeft<4>(fifths)), hn::Set(kIntTag, 16)));
      }
      values =
          hn::Mul(hn::ConvertTo(kTag, hn::Sub(codes, hn::Set(kIntTag, kHasFifth ? 16 : 8))), splat(scale));
    } else if constexpr (kType == DType::kQ6K) {
      const int half = group / 4, within = group % 4;
      const Ints codes = hn::Or(
          load_field(block + 64 * half + 32 * (within % 2) + i, within / 2 * 4, 15),
          hn::ShiftLeft<4>(load_field(block + offsetof(BlockQ6K, high) + 32 * half + i, 2 * within, 3)));
      values =
          hn::Mul(hn::ConvertTo(kTag, hn::Sub(codes, hn::Set(kIntTag, 32))),
                  splat(scale * value_at<int8_t>(block + offsetof(BlockQ6K, parts), 2 * group + i / 16)));
    } else {
      constexpr bool kHasFifth = kType == DType::kQ5K;
      Ints codes = load_field(
          block + (kHasFifth ? offsetof(BlockQ5K, low) : offsetof(BlockQ4K, low)) + 32 * (group / 2) + i,
          group % 2 * 4, 15);
      if constexpr (kHasFifth)
        codes = hn::Or(codes, hn::ShiftLeft<4>(load_field(block + offsetof(BlockQ5K, high) + i, group, 1)));
      const char* const parts = block + offsetof(BlockQ4K, parts);
      values = hn::Sub(hn::Mul(hn::ConvertTo(kTag, codes), splat(scale * group_factor(parts, group, 0))),
                       splat(half_at(block + offsetof(BlockQ4K, min_scale)) * group_factor(parts, group, 1)));
    }
    store(values, to + i);
  }
}

template <DType kType>
void decode_gguf(const Matrix from, const QuantizedLayout /*layout*/, int64_t first, int64_t end, float* to) {
  constexpr BlockSize kBlock = block_of(kType);
  while (first < end) {
    HWY_ALIGN float spare[kGroup];
    const int64_t skipped = first % kGroup, count = std::min(kGroup - skipped, end - first);
    decode_group<kType>(from.data + first / kBlock.values * kBlock.bytes, first % kBlock.values / kGroup,
                        count == kGroup ? to : spare);
    if (count < kGroup) std::copy_n(spare + skipped, count, to);
    first += count;
    to += count;
  }
}

auto decoder_of(DType type) {
  switch (type) {
    case DType::kQ80:
      return decode_gguf<DType::kQ80>;
    case DType::kQ40:
      return decode_gguf<DType::kQ40>;
    case DType::kQ50:
      return decode_gguf<DType::kQ50>;
    case DType::kQ4K:
      return decode_gguf<DType::kQ4K>;
    case DType::kQ5K:
      return decode_gguf<DType::kQ5K>;
    case DType::kQ6K:
      return decode_gguf<DType::kQ6K>;
    case DType::kInt8:
      return decode_8_bits;
    default:
      return decode_4_bits;
  }
}

}  // namespace

void target_decode(const Matrix& from, float* to) {
  const QuantizedLayout layout = quantized_layout(from.type, from.whole.rows, from.whole.cols);
  const auto decode_run = decoder_of(from.type);
  for (int64_t row = 0; row < from.rows; ++row) {
    const int64_t first = from.whole.first + row * from.row_step;
    decode_run(from, layout, first, first + from.cols, to + row * from.cols);
  }
}

}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace temper::cpu {

HWY_EXPORT(target_decode);

Matrix decode(const Matrix& from, float* to) {
  if (from.col_step != 1) return decode(from.transposed(), to).transposed();
  HWY_DYNAMIC_DISPATCH(target_decode)(from, to);
  return Matrix::of(to, from.rows, from.cols, from.cols);
}

}  // namespace temper::cpu
#endif
