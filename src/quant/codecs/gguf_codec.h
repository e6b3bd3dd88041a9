#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "base/error.h"
#include "quant/codec.h"
#include "quant/gguf_blocks.h"
#include "system/parallel_for.h"

// Makes the Codec of a GGUF type from functions on its blocks.
namespace temper {

// Encoders take values in tiles of this many, and their f16 scales reach weights of this magnitude.
constexpr int64_t kGgufTileValues = 512;
constexpr float kLargestGgufWeight = 65504;

inline QuantizedLayout gguf_layout(DType type, int64_t rows, int64_t cols) {
  const int64_t end = rows * gguf_row_bytes(type, cols);
  return {end, end, end, end};
}

// kEncodeTile fills the blocks of one tile, which start as zeros.
template <class Block, void (*kEncodeTile)(const float* values, Block* blocks)>
void encode_gguf(const HostTensor& matrix, int64_t threads, const QuantizedBuffer& to) {
  constexpr DType kType = Block::kType;
  constexpr int64_t kValues = block_of(kType).values;
  if (matrix.shape[1] % kValues != 0) {
    fail("cannot quantise to {}: expected rows of a multiple of {} values, found {}", name_of(kType), kValues,
         matrix.shape[1]);
  }
  // Rows are whole blocks, so a chunk may span them.
  parallel_for(ceil_div(matrix.count(), FloatChunk::kValues), threads, [&](int64_t index) {
    const int64_t first = index * FloatChunk::kValues;
    FloatChunk chunk(matrix, first, matrix.count());
    if (chunk.largest > kLargestGgufWeight) {
      fail("cannot quantise to {}: expected weights of at most {}, found {}", name_of(kType),
           kLargestGgufWeight, chunk.largest);
    }
    const int64_t count = std::min(FloatChunk::kValues, matrix.count() - first);
    std::fill(chunk.values.begin() + count, chunk.values.end(), 0.0F);
    std::array<Block, FloatChunk::kValues / kValues> blocks{};
    for (int64_t at = 0; at < count; at += kGgufTileValues)
      kEncodeTile(&chunk.values[at], &blocks[at / kValues]);
    std::memcpy(to.bytes + gguf_row_bytes(kType, first), blocks.data(), gguf_row_bytes(kType, count));
  });
}

template <class Block, void (*kDecodeBlock)(const Block& block, float* to)>
void decode_gguf(DType /*type*/, const uint8_t* bytes, int64_t /*rows*/, int64_t /*cols*/, int64_t first,
                 int64_t end, float* to) {
  constexpr BlockSize kSize = block_of(Block::kType);
  static_assert(sizeof(Block) == kSize.bytes);
  for (int64_t at = first; at < end; at += kSize.values) {
    kDecodeBlock(value_at<Block>(bytes, at / kSize.values), to + (at - first));
  }
}

}  // namespace temper
