#pragma once

#include <optional>

#include "quant/codec.h"

// Blocks of one group of an AffineFormat: value = scale * code + bias. GGUF's Q4_1 and Q5_1 are such blocks,
// and MLX's weights are repacked as them. A block has, in order:
//   the scale and the bias, of 16 bits each;
//   for 3, 5 and 6 bits, the codes' high bits;
//   their low 2, 4 or 8 bits.
// Each 32 codes take 4b bytes for a field of b bits. Code j is bit j of these if b is 1, and otherwise at bit
// b * (j / 4b) of byte j % 4b.
namespace temper {

constexpr std::optional<AffineFormat> affine_format(DType type) {
  if (type == DType::kQ41 || type == DType::kQ51)
    return AffineFormat{type == DType::kQ41 ? 4 : 5, 32, DType::kF16};
  if (type < DType::kFirstMlx) return std::nullopt;
  return kMlxFormats.at(static_cast<size_t>(type) - static_cast<size_t>(DType::kFirstMlx)).format;
}

// Nothing for a format that MLX lacks.
constexpr std::optional<DType> mlx_type_for(const AffineFormat& format) {
  for (size_t i = 0; i < kMlxFormats.size(); ++i) {
    if (kMlxFormats[i].format == format) return mlx_type_at(i);
  }
  return std::nullopt;
}

BlockFields affine_fields(const AffineFormat& format);

// Fills a block from one CodeBytes for each 32 of its values.
void pack_affine(const AffineFormat& format, uint16_t scale, uint16_t bias, const CodeBytes* codes,
                 uint8_t* block);

}  // namespace temper
