// Compiled with -ffp-contract=off, since a block's scale is a rounded product plus an offset.
#include "backend/cpu/decode.h"

#include <algorithm>

#include "backend/cpu/simd_targets.h"
#include "base/quantized.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/decode.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {
namespace {

using Bits = hn::RebindToUnsigned<Tag>;
using Codes = hn::Vec<Bits>;

constexpr int64_t kTableVectors = 16 / kLanes;  // that hold the 16 values of a 4-bit code
constexpr int64_t kCodesPerWord = 8;

template <class Value>
HWY_INLINE Value value_at(const char* values, int64_t index) {
  Value value;
  std::memcpy(&value, values + index * sizeof(Value), sizeof(Value));
  return value;
}

// A vector's worth of a block's codes, from the one at `first`.
HWY_INLINE Codes load_codes(const char* block, int64_t first) {
  // Of each code in a little-endian word.
  alignas(64) static constexpr uint32_t kShifts[]{4, 0, 12, 8, 20, 16, 28, 24, 4, 0, 12, 8, 20, 16, 28, 24};
  const Bits bits;
  Codes words = hn::Set(bits, value_at<uint32_t>(block, first / kCodesPerWord));
  if constexpr (kLanes > kCodesPerWord) {
    const Codes next = hn::Set(bits, value_at<uint32_t>(block, first / kCodesPerWord + 1));
    words = hn::IfThenElse(hn::FirstN(bits, kCodesPerWord), words, next);
  }
  return hn::Shr(words, hn::Load(bits, kShifts + first % kCodesPerWord));  // with other codes above it
}

template <int64_t kVectors = kTableVectors>
HWY_INLINE Vec look_up(const Vec* table, Codes codes) {
  const Bits bits;
  if constexpr (kVectors == 1) {
    return hn::TableLookupLanes(*table, hn::IndicesFromVec(kTag, hn::And(codes, hn::Set(bits, kLanes - 1))));
  } else {
    const auto is_upper = hn::RebindMask(kTag, hn::TestBit(codes, hn::Set(bits, kVectors / 2 * kLanes)));
    return hn::IfThenElse(is_upper, look_up<kVectors / 2>(table + kVectors / 2, codes),
                          look_up<kVectors / 2>(table, codes));
  }
}

HWY_INLINE void decode_block(const Matrix& from, const QuantizedLayout& layout, int64_t block, float* to) {
  const char* const tables = from.data + layout.tables;
  const char* const scales = from.data + layout.scales;
  const float scale =
      from.type == DType::kNF4Single
          ? value_at<float>(scales, block)
          : value_at<float>(tables, kScaleValuesAt + value_at<uint8_t>(scales, block)) *
                    value_at<float>(from.data + layout.group_scales, block / kBlocksPerGroup) +
                value_at<float>(tables, kScaleOffsetAt);
  Vec table[kTableVectors];
  TEMPER_UNROLL for (int64_t i = 0; i < kTableVectors; ++i) {
    table[i] = hn::Mul(load(tables + (kValuesAt + i * kLanes) * sizeof(float)), splat(scale));
  }
  const char* const codes = from.data + block * (kQuantizedBlock / 2);
  TEMPER_UNROLL for (int64_t i = 0; i < kQuantizedBlock; i += kLanes)
      store(look_up(table, load_codes(codes, i)), to + i);
}

// These two take the elements [first, end) of the whole matrix.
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
      const auto wide =
          hn::PromoteTo(hn::RebindToSigned<Tag>(), hn::LoadU(hn::Rebind<int8_t, Tag>(), codes + i));
      store(hn::Mul(hn::ConvertTo(kTag, wide), scale), to + i, count);
    });
    first += length;
    to += length;
  }
}

}  // namespace

void target_decode(const Matrix& from, float* to) {
  const QuantizedLayout layout = quantized_layout(from.type, from.whole.rows, from.whole.cols);
  const auto decode_run = from.type == DType::kInt8 ? decode_8_bits : decode_4_bits;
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
