// Compiled with -ffp-contract=off, since a block's scale is a rounded product plus an offset.
#include "backend/cpu/matrix.h"

#include <algorithm>
#include <vector>

#include "backend/cpu/simd_targets.h"
#include "quant/codec.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/decode.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/e4m3.h"
#include "backend/cpu/gguf_formats.h"
#include "backend/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kCodesPerWord = 8;

// A vector's worth of a block's codes, from the one at `first`.
HWY_INLINE Words load_codes(const char* block, int64_t first) {
  // The place of each code in a little-endian word.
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
  load_table(from.data + layout.tables + kValuesAt * sizeof(float),
             nf4_scale(from.type, from.data, layout, block), table);
  const char* const codes = from.data + block * (kQuantizedBlock / 2);
  TEMPER_UNROLL for (int64_t i = 0; i < kQuantizedBlock; i += kLanes)
      store(look_up(table, load_codes(codes, i)), to + i);
}

// The decoders take the elements [first, end) of the whole matrix.
void decode_nf4(const Matrix from, const QuantizedLayout layout, int64_t first, int64_t end, float* to) {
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

void decode_int8(const Matrix from, const QuantizedLayout layout, int64_t first, int64_t end, float* to) {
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

void decode_fp8(const Matrix from, const QuantizedLayout layout, int64_t first, int64_t end, float* to) {
  const int64_t width = from.whole.cols;
  while (first < end) {
    const int64_t col = first % width, at = first / width * fp8_row_bytes(width) + col;
    const int64_t length = std::min({kFp8Block - col % kFp8Block, width - col, end - first});
    const Vec scale = splat(value_at<float>(from.data + layout.scales, at / kFp8Block));
    // As in decode_int8, a last vector may reach into the scales.
    for_each_vector(length, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
      const Words codes = hn::BitCast(kWordTag, load_bytes(from.data + at + i));
      store(hn::Mul(widen_e4m3(codes, 0), scale), to + i, count);
    });
    first += length;
    to += length;
  }
}

template <DType kType>
void decode_gguf(const Matrix from, const QuantizedLayout /*layout*/, int64_t first, int64_t end, float* to) {
  constexpr BlockSize kBlock = block_of(kType);
  constexpr int64_t kGroup = RoundedGroup::kValues;
  while (first < end) {
    const char* const block = from.data + first / kBlock.values * kBlock.bytes;
    Vec values[kGroup / kLanes];
    TEMPER_UNROLL for (int i = 0; i < kGroup; i += kLanes) values[i / kLanes] =
        GgufFormat<kType>::decode(block, first % kBlock.values / kGroup, i);
    HWY_ALIGN float spare[kGroup];
    const int64_t skipped = first % kGroup, count = std::min(kGroup - skipped, end - first);
    TEMPER_UNROLL for (int i = 0; i < kGroup; i += kLanes)
        store(values[i / kLanes], (count == kGroup ? to : spare) + i);
    if (count < kGroup) std::copy_n(spare + skipped, count, to);
    first += count;
    to += count;
  }
}

// For a type with no vector code. Its Codec decodes only whole blocks, or whole rows.
void decode_by_codec(const Matrix from, const QuantizedLayout /*layout*/, int64_t first, int64_t end,
                     float* to) {
  const int64_t unit = is_gguf_type(from.type) ? block_of(from.type).values : from.whole.cols;
  const int64_t start = first - first % unit;
  const bool is_whole = start == first && end % unit == 0;
  thread_local std::vector<float> values;
  if (!is_whole) values.resize(round_up(end, unit) - start);
  traits_of(from.type).codec->decode(from.type, reinterpret_cast<const uint8_t*>(from.data), from.whole.rows,
                                     from.whole.cols, start, round_up(end, unit),
                                     is_whole ? to : values.data());
  if (!is_whole) std::copy_n(&values[first - start], end - first, to);
}

auto decoder_of(DType type) {
  if (type == DType::kInt8) return &decode_int8;
  if (type == DType::kFp8) return &decode_fp8;
  if (type == DType::kNF4 || type == DType::kNF4Single) return &decode_nf4;
  return pick_for_format(type, &decode_by_codec, [](auto known) {
    constexpr DType kType = decltype(known)::value;
    if constexpr (requires { GgufFormat<kType>::decode(nullptr, 0, 0); }) return &decode_gguf<kType>;
    return &decode_by_codec;
  });
}

template <DType kType>
void widen(const Matrix& from, float* to) {
  for (int64_t row = 0; row < from.rows; ++row, to += from.cols) {
    const char* const values = from.address(row);
    for_each_vector(from.cols, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
      store(load<kType>(values + i * size_of(kType), count), to + i, count);
    });
  }
}

}  // namespace

void target_decode(const Matrix& from, float* to) {
  if (from.type == DType::kBF16) return widen<DType::kBF16>(from, to);
  if (from.type == DType::kF16) return widen<DType::kF16>(from, to);
  if (from.type == DType::kF32) return widen<DType::kF32>(from, to);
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
