#pragma once

#include <array>
#include <cstdint>

#include "quant/bit_fields.h"
#include "quant/quantize.h"

// What each file of quant/codecs provides, and what they share. All are compiled with -ffp-contract=off:
// every product is rounded before it is added to anything, so that every processor gives the same bytes.
namespace temper {

// A field of a GGUF block. If `span` is not 0, the field packs `bits` bits of each value: each `span` bytes
// hold that many values in their lowest bits, the next `span` values above those, and so on.
struct BlockField {
  int at = 0, bytes = 0;
  int bits = 0, span = 0;
};

// All the bytes of a GGUF block, by their role. A type leaves out the fields that it lacks.
struct BlockFields {
  BlockField codes;        // whole, or their low bits
  BlockField high;         // the codes' other bits
  BlockField scale_codes;  // the small integers that scale parts of the block
  BlockField scales;
  // Values for the 16-bit scales that start `scales`, or 0, with which random codes give weights of about 1.
  std::array<float, 2> unit_scales{};
};

// 32 values of a block, in a form that all types can share. Value i is
// scales[i / 16] * (code i + code_offset(type)) - minima[i / 16], and the product is exact.
struct UnpackedGroup {
  CodeBytes codes;  // signed
  std::array<float, 2> scales, minima;
};

// 128 for unsigned codes of 8 bits, and otherwise 0.
int code_offset(DType type);

struct Codec {
  QuantizedLayout (*layout)(DType type, int64_t rows, int64_t cols);
  // Fills `to` from a matrix of floats. Null for a type that is only read.
  void (*encode)(const HostTensor& matrix, int64_t threads, const QuantizedBuffer& to);
  // Writes the values [first, end) of the [rows, cols] matrix at `bytes`, counted row by row. Each bound is
  // at the start of a row or, in a GGUF type, of a block.
  void (*decode)(DType type, const uint8_t* bytes, int64_t rows, int64_t cols, int64_t first, int64_t end,
                 float* to);
  BlockFields fields{};  // of a GGUF type, unless it is affine: see fields_of()
  // Unpacks `count` adjacent blocks. A type that has this needs no vector code of its own to be fairly fast.
  void (*unpack)(DType type, const uint8_t* blocks, int64_t count, UnpackedGroup* to) = nullptr;
};

BlockFields fields_of(DType type);

// Consecutive values of a matrix as f32, few enough to stay in the L1 cache.
struct FloatChunk {
  static constexpr int64_t kValues = 32 * kQuantizedBlock;

  // Starts at `first`, and has zeros in place of the values from `end` on. A value that is not finite is an
  // Error.
  FloatChunk(const HostTensor& matrix, int64_t first, int64_t end);

  alignas(64) std::array<float, kValues> values;
  int64_t blocks;  // of kQuantizedBlock values
  float largest;   // magnitude
};

[[gnu::always_inline]] inline float nf4_scale(DType type, const void* matrix, const QuantizedLayout& layout,
                                              int64_t block) {
  const auto* bytes = static_cast<const uint8_t*>(matrix);
  if (type == DType::kNF4Single) return value_at<float>(bytes + layout.scales, block);
  const uint8_t* tables = bytes + layout.tables;
  return value_at<float>(tables, kScaleValuesAt + bytes[layout.scales + block]) *
             value_at<float>(bytes + layout.group_scales, block / kBlocksPerGroup) +
         value_at<float>(tables, kScaleOffsetAt);
}

}  // namespace temper
