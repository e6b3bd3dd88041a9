#pragma once

#include <cstdint>
#include <span>

#include "quant/dtype.h"

// A GPU holds a matrix of one of GGUF's types in the same number of bytes as the file, but with each of the
// BlockFields in a plane of its own, so that loads are aligned. A field that packs b bits of each value is
// put in one order for all types: a word for each 32 / b values, with value i in byte i % 4, at bit b * (i /
// 4). Other fields keep the file's bytes.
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
