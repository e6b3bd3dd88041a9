#pragma once

#include <array>
#include <cstdint>

#include "base/integers.h"
#include "quant/dtype.h"

// Quantised matrices, with bitsandbytes' or GGUF's values. A matrix is one run of bytes, and cannot be
// sliced. Values are found in f32, with each product and sum rounded.
//
// kNF4: the matrix is flattened row by row and cut into blocks of 64, which therefore may span rows.
//   value[i] = values[code of i] * scale[i / 64], where an even i has its byte's high four bits, and
//   scale[b] = scale_values[scale code of b] * group_scales[b / 256] + scale_offset.
// kNF4Single: the same, but `scales` holds each block's scale as f32.
// kInt8: value[row, col] = code * scales[row] (f32), and rows of codes start on multiples of 16 bytes.
// GGUF's types: each row is a whole number of blocks, as in the file, and blocks hold their own scales.
namespace temper {

constexpr int64_t kQuantizedBlock = 64;
constexpr int64_t kBlocksPerGroup = 256;

// The places of a 4-bit matrix's constants among the f32 values at QuantizedLayout::tables.
constexpr int64_t kValuesAt = 0;        // 16 of them
constexpr int64_t kScaleValuesAt = 16;  // 256 of them
constexpr int64_t kScaleOffsetAt = 272;

// Offsets in bytes, which for bitsandbytes' types are multiples of 16. The codes come first.
struct QuantizedLayout {
  int64_t scales;
  int64_t group_scales;
  int64_t tables;
  int64_t bytes;
};

constexpr int64_t int8_row_bytes(int64_t cols) { return round_up(cols, 16); }

struct GgufBlock {
  int64_t values;
  int64_t bytes;
};

constexpr GgufBlock gguf_block(DType type) {
  constexpr std::array<GgufBlock, 6> kBlocks{
      {{32, 34}, {32, 18}, {32, 22}, {256, 144}, {256, 176}, {256, 210}}};
  return kBlocks.at(static_cast<size_t>(type) - static_cast<size_t>(DType::kQ80));
}

constexpr int64_t gguf_row_bytes(DType type, int64_t cols) {
  return cols / gguf_block(type).values * gguf_block(type).bytes;
}

constexpr QuantizedLayout quantized_layout(DType type, int64_t rows, int64_t cols) {
  if (is_gguf_type(type)) {
    const int64_t end = rows * gguf_row_bytes(type, cols);
    return {end, end, end, end};
  }
  if (type == DType::kInt8) {
    const int64_t scales = rows * int8_row_bytes(cols);
    const int64_t end = scales + round_up(4 * rows, 16);
    return {scales, end, end, end};
  }
  const bool nested = type == DType::kNF4;
  const int64_t blocks = ceil_div(rows * cols, kQuantizedBlock);
  const int64_t scales = blocks * kQuantizedBlock / 2;
  const int64_t group_scales = scales + round_up(nested ? blocks : 4 * blocks, 16);
  const int64_t tables = group_scales + (nested ? round_up(4 * ceil_div(blocks, kBlocksPerGroup), 16) : 0);
  return {scales, group_scales, tables, tables + round_up(4 * (kScaleOffsetAt + 1), 16)};
}

}  // namespace temper
