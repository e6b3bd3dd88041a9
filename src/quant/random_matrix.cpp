#include "quant/random_matrix.h"

#include <cstring>

#include "quant/affine.h"
#include "quant/codec.h"

namespace temper {
namespace {

// Scales are of either sign and keep the values near 1, but one in eight is far smaller, which for the finest
// types is subnormal.
void store_random_scales(DType type, const BlockFields& fields, Random& random, uint8_t* to) {
  if (type == DType::kMxfp4) {
    *to = static_cast<uint8_t>(125 - random.below(random.below(8) == 0 ? 8 : 2));
    return;
  }
  const bool in_bf16 = affine_format(type).value_or(AffineFormat()).scale_type == DType::kBF16;
  const auto narrow = in_bf16 ? float_to_bf16 : float_to_f16;
  const auto [scale, min_scale] = fields.unit_scales;
  const float size = (random.below(8) == 0 ? 0x1p-5F : 1) * (random.below(2) == 0 ? 1 : -1);
  const std::array halves{narrow(scale * size * (0.5F + random.uniform())),
                          narrow(min_scale * size * (0.5F + random.uniform()))};
  if (type == DType::kIq1M) {
    for (int i = 0; i < 4; ++i) to[2 * i + 1] = (to[2 * i + 1] & 15) | (halves[0] >> 4 * i & 15) << 4;
    return;
  }
  std::memcpy(to, halves.data(), min_scale != 0 ? 4 : 2);
}

// Random bytes reach every bit of a block.
HostTensor random_codes(DType type, int64_t rows, int64_t cols, Random& random) {
  const QuantizedBuffer matrix(type, rows, cols);
  const int64_t end = matrix.layout.scales;
  for (int64_t i = 0; i < end; ++i) matrix.bytes[i] = static_cast<uint8_t>(random.next());
  if (type == DType::kFp8) {
    std::replace_if(matrix.bytes, matrix.bytes + end, is_e4m3_nan, 0);
    std::generate_n(matrix.floats_at(end), end / kFp8Block, [&] { return (0.25F + random.uniform()) / 128; });
    return matrix.tensor;
  }
  const BlockFields fields = fields_of(type);
  for (int64_t at = fields.scales.at; at < end; at += block_of(type).bytes)
    store_random_scales(type, fields, random, matrix.bytes + at);
  return matrix.tensor;
}

HostTensor quantized_noise(DType type, int64_t rows, int64_t cols, Random& random) {
  std::vector<float> values(rows * cols);
  float bound = 1;
  for (int64_t i = 0; i < rows * cols; ++i) {
    if (i % (type == DType::kInt8 ? cols : kQuantizedBlock) == 0) bound = 0.25F + random.uniform();
    const int64_t group = i / (kQuantizedBlock * kBlocksPerGroup);
    values[i] = random.symmetric(bound * (group % 2 == 0 ? 1.0F : 0.5F));
  }
  return quantize(HostTensor::from_floats(std::move(values), {rows, cols}), type, 1);
}

}  // namespace

HostTensor random_quantized(DType type, int64_t rows, int64_t cols, Random& random) {
  return is_gguf_type(type) || type == DType::kFp8 ? random_codes(type, rows, cols, random)
                                                   : quantized_noise(type, rows, cols, random);
}

}  // namespace temper
