#include "checkpoints/mlx_weights.h"

#include <fmt/ranges.h>

#include <cstring>

#include "base/error.h"
#include "base/json.h"
#include "checkpoints/mxfp4.h"
#include "checkpoints/parts.h"
#include "quant/affine.h"
#include "quant/gguf_blocks.h"
#include "system/parallel_for.h"

namespace temper {
namespace {

// Nothing unless the parts' last extents are those of one of MLX's formats.
std::optional<AffineFormat> mlx_format_of(const HostTensor& codes, const HostTensor& scales) {
  if (codes.shape.size() < 2 || scales.shape.empty() || scales.shape.back() == 0) return std::nullopt;
  const int64_t bits = codes.shape.back(), group_words = codes.shape.end()[-2] / scales.shape.back();
  if (bits > 8 || group_words > 4) return std::nullopt;
  const AffineFormat format{static_cast<int>(bits), 32 * static_cast<int>(group_words), scales.type};
  return mlx_type_for({format.bits, format.group}) ? std::optional(format) : std::nullopt;
}

constexpr AffineFormat kMxfp4InMlx{4, 32, DType::kU8};

DType type_for_mlx_format(const AffineFormat& format) {
  return format == kMxfp4InMlx ? DType::kMxfp4 : mlx_type_for(format).value_or(DType::kF32);
}

AffineFormat mlx_format_for(DType type) {
  return type == DType::kMxfp4 ? kMxfp4InMlx : affine_format(type).value();
}

// A block's codes, one in each byte.
std::array<uint8_t, 128> codes_of_block(DType type, const uint8_t* block) {
  std::array<uint8_t, 128> codes{};
  if (type == DType::kMxfp4) {
    for (int i = 0; i < 32; ++i) codes[i] = block[offsetof(BlockMxfp4, low) + i % 16] >> (i / 16 * 4) & 15;
    return codes;
  }
  std::array<UnpackedGroup, 4> groups{};
  traits_of(type).codec->unpack(type, block, 1, groups.data());
  const int offset = code_offset(type);
  for (int i = 0; i < block_of(type).values; ++i)
    codes[i] = static_cast<uint8_t>(value_at<int8_t>(groups[i / 32].codes.data(), i % 32) + offset);
  return codes;
}

// As one run of bits, with the lowest first.
void pack_mlx_codes(const uint8_t* codes, const AffineFormat& format, char* to) {
  for (int first = 0; first < format.group; first += 8, to += format.bits) {
    uint64_t eight = 0;
    for (int i = 0; i < 8; ++i) eight |= uint64_t{codes[first + i]} << (i * format.bits);
    std::memcpy(to, &eight, format.bits);
  }
}

// Calls use(group, codes) for each group of the matrix, from several threads.
template <class Use>
void for_each_mlx_group(const HostTensor& codes, const HostTensor& scales, const AffineFormat& format,
                        const Use& use) {
  const int64_t row_groups = scales.shape.back(), group_bytes = format.group / 8 * format.bits;
  parallel_for(scales.rows(), threads_for(scales.count() * format.group), [&](int64_t row) {
    std::array<uint8_t, 128 + 8> packed{};  // with room to read a whole word at any code
    std::array<CodeBytes, 4> spread{};
    for (int64_t group = row * row_groups; group < (row + 1) * row_groups; ++group) {
      std::memcpy(packed.data(), static_cast<const char*>(codes.data) + group * group_bytes, group_bytes);
      for (int i = 0; i < format.group / 8; ++i)
        spread[i / 4][i % 4] = spread_to_bytes(value_at<uint64_t>(&packed[i * format.bits]), format.bits);
      use(group, spread.data());
    }
  });
  release_pages(codes);
}

}  // namespace

std::optional<DType> mlx_type(const TensorMap& tensors, const std::string& name) {
  const auto codes = tensors.find(name);
  if (codes == tensors.end() || codes->second.type != DType::kU32) return std::nullopt;
  const auto scales = tensors.find(sibling(name, "scales"));
  const auto format = scales == tensors.end() ? std::nullopt : mlx_format_of(codes->second, scales->second);
  return format ? type_for_mlx_format(*format) : DType::kF32;
}

HostTensor take_mlx(TensorMap& tensors, const std::string& name, const std::vector<int64_t>& shape) {
  const std::string scales_name = sibling(name, "scales"), biases_name = sibling(name, "biases");
  const HostTensor codes = take_part(tensors, name), scales = take_part(tensors, scales_name);
  const std::optional<AffineFormat> format = mlx_format_of(codes, scales);
  const int64_t cols = shape.back();
  if (!format || cols % format->group != 0 || codes.shape != with_last(shape, {cols / 32, format->bits}) ||
      scales.shape != with_last(shape, {cols / format->group})) {
    fail(
        "the tensors {} and {} have the shapes {} and {}, but the configuration calls for weights of shape "
        "{}",
        name, scales_name, codes.shape, scales.shape, shape);
  }
  const DType type = type_for_mlx_format(*format);
  if (type == DType::kMxfp4) return join_mxfp4(codes, scales, scales_name);
  if (!is_float(scales.type)) reject_part(scales_name, scales, "floats");
  const HostTensor biases = take_part(tensors, biases_name, scales.type, scales.shape);
  const std::vector<float> scale = finite_values(scales_name, scales),
                           bias = finite_values(biases_name, biases);

  HostTensor matrix{type, is_float(type) ? shape : std::vector{scales.rows(), cols}};
  auto* const to = reinterpret_cast<uint8_t*>(matrix.allocate());
  for_each_mlx_group(codes, scales, *format, [&](int64_t group, const CodeBytes* spread) {
    if (is_quantized(type)) {
      return pack_affine(*format, value_at<uint16_t>(scales.data, group),
                         value_at<uint16_t>(biases.data, group), spread, to + group * block_of(type).bytes);
    }
    float* const values = reinterpret_cast<float*>(to) + group * format->group;
    for (int i = 0; i < format->group; ++i) {
      const auto product = static_cast<float>(double{scale[group]} * value_at<uint8_t>(spread, i));
      values[i] = product + bias[group];
    }
  });
  release_pages(scales);
  release_pages(biases);
  return matrix;
}

TensorMap mlx_parts(const std::string& name, const HostTensor& weight) {
  const DType type = weight.type;
  const AffineFormat format = mlx_format_for(type);
  const int64_t cols = weight.shape.back(), row_groups = cols / format.group;
  HostTensor codes{DType::kU32, with_last(weight.shape, {cols / 32 * format.bits})};
  // A block starts with its scale, and then has its bias, if any.
  std::vector<HostTensor> heads(type == DType::kMxfp4 ? 1 : 2,
                                {format.scale_type, with_last(weight.shape, {row_groups})});
  if (weight.data != nullptr) {
    char* const to = codes.allocate();
    std::vector<char*> to_heads(heads.size());
    std::ranges::transform(heads, to_heads.begin(), &HostTensor::allocate);
    const int64_t head_bytes = size_of(format.scale_type);
    parallel_for(weight.rows(), threads_for(weight.count()), [&](int64_t row) {
      for (int64_t group = row * row_groups; group < (row + 1) * row_groups; ++group) {
        const uint8_t* block = static_cast<const uint8_t*>(weight.data) + group * block_of(type).bytes;
        pack_mlx_codes(codes_of_block(type, block).data(), format,
                       to + group * format.group / 8 * format.bits);
        for (int64_t i = 0; i < std::ssize(heads); ++i)
          std::memcpy(to_heads[i] + group * head_bytes, block + i * head_bytes, head_bytes);
      }
    });
  }
  TensorMap parts{{name, codes}, {sibling(name, "scales"), heads.front()}};
  if (heads.size() > 1) parts[sibling(name, "biases")] = heads.back();
  return parts;
}

Json mlx_quantization_of(DType type) {
  const AffineFormat format = mlx_format_for(type);
  return {{"group_size", format.group},
          {"bits", format.bits},
          {"mode", type == DType::kMxfp4 ? "mxfp4" : "affine"}};
}

}  // namespace temper
