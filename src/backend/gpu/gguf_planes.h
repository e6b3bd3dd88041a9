#pragma once

#include <cstdint>
#include <span>

#include "quant/dtype.h"

// A GPU holds a matrix of one of GGUF's types in the same number of bytes as the file, but with each field of
// the blocks in a plane of its own. Loads are then aligned, and kernels/codes.h decodes all six types alike.
//
//   codes        Q8_0: a byte for each value. Otherwise a word for each 8 values, with the low four bits of
//                value i in byte i % 4, at bit 4 * (i / 4).
//   high         Q5_0: the file's word. Q5_K: a word for each 32 values, with value i's fifth bit in byte i %
//   4,
//                at bit i / 4. Q6_K: a word for each 16, with two bits at bit 2 * (i / 4).
//   scale codes  Q6_K: the file's byte for each 16 values.
//   scales       Q4_K and Q5_K: the file's first 16 bytes of each block. Otherwise each block's f16.
namespace temper::gpu {

// Where the planes start, in bytes. The codes come first.
struct GgufPlanes {
  int64_t high, scale_codes, scales;
};

// `count` is the number of values in the matrix.
GgufPlanes gguf_planes(DType type, int64_t count);

// Makes the bytes of the planes from `first` on.
void blocks_to_planes(DType type, int64_t count, const void* blocks, int64_t first, std::span<char> part);
void planes_to_blocks(DType type, int64_t count, const void* planes, void* blocks);

}  // namespace temper::gpu
