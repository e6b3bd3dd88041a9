#include "checkpoints/mxfp4.h"

#include <cstring>

#include "base/error.h"
#include "checkpoints/parts.h"
#include "quant/bit_fields.h"
#include "quant/gguf_blocks.h"
#include "quant/quantize.h"
#include "system/parallel_for.h"

namespace temper {

std::optional<DType> mxfp4_type(const TensorMap& tensors, const std::string& name) {
  const bool stored = tensors.contains(name + "_blocks") || tensors.contains(name + "_scales");
  return stored && !tensors.contains(name) ? std::optional(DType::kMxfp4) : std::nullopt;
}

HostTensor take_mxfp4(TensorMap& tensors, const std::string& name, const std::vector<int64_t>& shape) {
  const int64_t cols = shape.back();
  if (cols % 32 != 0) fail("the tensor {}_blocks cannot hold rows of {} values, in blocks of 32", name, cols);
  const HostTensor codes =
      take_part(tensors, name + "_blocks", DType::kU8, with_last(shape, {cols / 32, 16}));
  return join_mxfp4(codes, take_part(tensors, name + "_scales", DType::kU8, with_last(shape, {cols / 32})),
                    name + "_scales");
}

HostTensor join_mxfp4(const HostTensor& codes, const HostTensor& scales, const std::string& scales_name) {
  if (scales.view().find('\xff') != std::string_view::npos)
    fail("the tensor {} should hold finite numbers, but has 255, which is NaN", scales_name);
  const int64_t rows = scales.rows(), row_blocks = scales.shape.back();
  const QuantizedBuffer matrix(DType::kMxfp4, rows, 32 * row_blocks);
  parallel_for(rows, threads_for(matrix.tensor.count()), [&](int64_t row) {
    for (int64_t block = row * row_blocks; block < (row + 1) * row_blocks; ++block) {
      uint8_t* const to = matrix.bytes + block * sizeof(BlockMxfp4);
      to[offsetof(BlockMxfp4, exponent)] = value_at<uint8_t>(scales.data, block);
      const auto eight = [&](int i) {
        return spread_to_bytes(value_at<uint32_t>(codes.data, 4 * block + i), 4);
      };
      const std::array low{eight(0) | eight(2) << 4, eight(1) | eight(3) << 4};
      std::memcpy(to + offsetof(BlockMxfp4, low), low.data(), sizeof(low));
    }
  });
  release_pages(codes);
  release_pages(scales);
  return matrix.tensor;
}

}  // namespace temper
