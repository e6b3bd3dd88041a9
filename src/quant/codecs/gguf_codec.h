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

// Calls encode(chunk, first, count) from several threads, for the matrix's `count` values from `first` on.
// An Error unless `type` can hold them.
template <class Encode>
void for_each_chunk(DType type, const HostTensor& matrix, int64_t threads, const Encode& encode) {
  if (matrix.shape[1] % block_of(type).values != 0) {
    fail("cannot quantise to {}: expected rows of a multiple of {} values, found {}", name_of(type),
         block_of(type).values, matrix.shape[1]);
  }
  // Rows are whole blocks, so a chunk may span them.
  parallel_for(ceil_div(matrix.count(), FloatChunk::kValues), threads, [&](int64_t index) {
    const int64_t first = index * FloatChunk::kValues;
    FloatChunk chunk(matrix, first, matrix.count());
    if (chunk.largest > kLargestGgufWeight) {
      fail("cannot quantise to {}: expected weights of at most {}, found {}", name_of(type),
           kLargestGgufWeight, chunk.largest);
    }
    encode(chunk, first, std::min(FloatChunk::kValues, matrix.count() - first));
  });
}

// kEncodeTile fills the blocks of one tile, which start as zeros.
template <class Block, void (*kEncodeTile)(const float* values, Block* blocks)>
void encode_gguf(const HostTensor& matrix, int64_t threads, const QuantizedBuffer& to) {
  constexpr DType kType = Block::kType;
  constexpr int64_t kValues = block_of(kType).values;
  for_each_chunk(kType, matrix, threads, [&](FloatChunk& chunk, int64_t first, int64_t count) {
    std::fill(chunk.values.begin() + count, chunk.values.end(), 0.0F);
    std::array<Block, FloatChunk::kValues / kValues> blocks{};
    for (int64_t at = 0; at < count; at += kGgufTileValues)
      kEncodeTile(&chunk.values[at], &blocks[at / kValues]);
    std::memcpy(to.bytes + gguf_row_bytes(kType, first), blocks.data(), gguf_row_bytes(kType, count));
  });
}

// Fills a tile a block at a time.
template <class Block, Block (*kEncodeBlock)(const float* values)>
void encode_each(const float* values, Block* blocks) {
  constexpr int64_t kValues = block_of(Block::kType).values;
  for (int64_t i = 0; i < kGgufTileValues / kValues; ++i) blocks[i] = kEncodeBlock(values + kValues * i);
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

// The `decode` of every Codec that has `unpack`.
inline void decode_unpacked(DType type, const uint8_t* bytes, int64_t /*rows*/, int64_t /*cols*/,
                            int64_t first, int64_t end, float* to) {
  const BlockSize block = block_of(type);
  const int offset = code_offset(type);
  std::array<UnpackedGroup, 8> groups;
  for (int64_t at = first; at < end; at += 256) {
    const int64_t count = std::min<int64_t>(256, end - at);
    traits_of(type).codec->unpack(type, bytes + at / block.values * block.bytes, count / block.values,
                                  groups.data());
    for (int64_t part = 0; part < count / 16; ++part, to += 16) {
      const UnpackedGroup& group = groups[part / 2];
      const auto codes = value_at<std::array<int8_t, 16>>(group.codes.data(), part % 2);
      const float scale = group.scales[part % 2], minimum = group.minima[part % 2];
      for (int i = 0; i < 16; ++i) to[i] = scale * static_cast<float>(codes[i] + offset) - minimum;
    }
  }
}

// A word at a time. Copied whole, a group goes through the stack, and wide loads wait for narrow stores.
[[gnu::always_inline]] inline void store_group(const UnpackedGroup& group, UnpackedGroup& to) {
  to.codes[0] = group.codes[0];
  to.codes[1] = group.codes[1];
  to.codes[2] = group.codes[2];
  to.codes[3] = group.codes[3];
  to.scales = group.scales;
  to.minima = group.minima;
}

// kUnpackGroup is also given the value of the block's `scale`, and the group's number.
template <class Block, UnpackedGroup (*kUnpackGroup)(const Block& block, float scale, int group)>
[[gnu::flatten]] void unpack_gguf(DType /*type*/, const uint8_t* blocks, int64_t count, UnpackedGroup* to) {
  constexpr BlockSize kSize = block_of(Block::kType);
  static_assert(sizeof(Block) == kSize.bytes);
  for (int64_t i = 0; i < count; ++i) {
    const auto block = value_at<Block>(blocks, i);
    const float scale = f16_to_float(scale_of(block));
    for (int group = 0; group < kSize.values / 32; ++group)
      store_group(kUnpackGroup(block, scale, group), *to++);
  }
}

// The words eight(0) to eight(3).
template <class Eight>
CodeBytes by_eights(Eight eight) {
  return {eight(0), eight(1), eight(2), eight(3)};
}

}  // namespace temper
