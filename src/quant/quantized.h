#pragma once

#include <cstdint>

#include "base/integers.h"
#include "quant/dtype.h"

// Quantised matrices, with the values that their checkpoints mean. A matrix is one run of bytes, and cannot
// be sliced. Values are found in f32, with each product and sum rounded.
//
// kNF4: the matrix is flattened row by row and cut into blocks of 64, which therefore may span rows.
//   value[i] = values[code of i] * scale[i / 64], where an even i has its byte's high four bits, and
//   scale[b] = scale_values[scale code of b] * group_scales[b / 256] + scale_offset.
// kNF4Single: the same, but `scales` holds each block's scale as f32.
// kInt8: value[row, col] = code * scales[row] (f32), and rows of codes start on multiples of 16 bytes.
// kFp8: value[row, col] = its E4M3 code, which is not NaN, * scales[row, col / 128] (f32). Rows of codes are
//   padded to whole blocks of 128.
// GGUF's types: each row is a whole number of blocks, as in the file, and blocks hold their own scales.
namespace temper {

constexpr int64_t kQuantizedBlock = 64;
constexpr int64_t kBlocksPerGroup = 256;

// The places of a 4-bit matrix's constants among the f32 values at QuantizedLayout::tables.
constexpr int64_t kValuesAt = 0;        // 16 of them
constexpr int64_t kScaleValuesAt = 16;  // 256 of them
constexpr int64_t kScaleOffsetAt = 272;

// Offsets in bytes, which for planar types are multiples of 16. The codes come first.
struct QuantizedLayout {
  int64_t scales;
  int64_t group_scales;
  int64_t tables;
  int64_t bytes;
};

constexpr int64_t int8_row_bytes(int64_t cols) { return round_up(cols, 16); }

constexpr int64_t kFp8Block = 128;
constexpr int64_t fp8_row_bytes(int64_t cols) { return round_up(cols, kFp8Block); }

constexpr int64_t gguf_row_bytes(DType type, int64_t cols) {
  return cols / block_of(type).values * block_of(type).bytes;
}

QuantizedLayout quantized_layout(DType type, int64_t rows, int64_t cols);

}  // namespace temper
