#include "quant/quantize.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "quant/affine.h"
#include "quant/codec.h"
#include "quant/quantize_kernels.h"
#include "system/parallel_for.h"

namespace temper {
namespace {

// Seven decades. In each, [0.1, 1] is cut into twice as many parts as in the one below, and their centres
// are taken.
std::array<float, 256> make_dynamic_code(bool is_signed) {
  std::array<float, 256> values{0, 1};
  size_t count = 2;
  int parts = is_signed ? 1 : 2;
  for (const float decade : {1e-6F, 1e-5F, 1e-4F, 1e-3F, 1e-2F, 1e-1F, 1.0F}) {
    // torch.linspace counts from the nearer end, and rounds once.
    const float step = (1.0F - 0.1F) / static_cast<float>(parts);
    const auto edge = [&](int i) {
      return i < (parts + 1) / 2 ? std::fma(step, static_cast<float>(i), 0.1F)
                                 : std::fma(step, static_cast<float>(i - parts), 1.0F);
    };
    for (int i = 0; i < parts; ++i) {
      const float value = decade * ((edge(i) + edge(i + 1)) / 2);
      values.at(count++) = value;
      if (is_signed) values.at(count++) = -value;
    }
    parts *= 2;
  }
  std::sort(values.begin(), values.end());
  return values;
}

// An Error for the first weight from `first` on that is not finite, of which there must be one.
[[noreturn]] void refuse_weight(const HostTensor& matrix, int64_t first) {
  for (int64_t at = first;; ++at) {
    float value = 0;
    convert(matrix.type, static_cast<const char*>(matrix.data) + at * size_of(matrix.type), DType::kF32,
            &value, 1);
    if (std::isfinite(value)) continue;
    fail("cannot quantise: expected finite weights, found {} in row {}, column {}", value,
         at / matrix.shape[1], at % matrix.shape[1]);
  }
}

}  // namespace

FloatChunk::FloatChunk(const HostTensor& matrix, int64_t first, int64_t end) {
  const int64_t count = std::min(kValues, end - first);
  const int64_t whole = count / kQuantizedBlock * kQuantizedBlock;
  const char* from = static_cast<const char*>(matrix.data) + first * size_of(matrix.type);
  blocks = ceil_div(count, kQuantizedBlock);
  largest = quantize_kernels().widen(matrix.type, from, whole / kQuantizedBlock, values.data());
  convert(matrix.type, from + whole * size_of(matrix.type), DType::kF32, values.data() + whole,
          count - whole);
  std::fill(values.begin() + count, values.begin() + blocks * kQuantizedBlock, 0.0F);
  const float limit = matrix.type == DType::kF16 ? 65504 : std::numeric_limits<float>::max();
  bool finite = largest <= limit;
  for (int64_t i = whole; i < count; ++i) {
    finite = finite && std::isfinite(values[i]);
    largest = std::max(largest, std::abs(values[i]));
  }
  if (!finite) refuse_weight(matrix, first);
}

QuantizedLayout quantized_layout(DType type, int64_t rows, int64_t cols) {
  return traits_of(type).codec->layout(type, rows, cols);
}

BlockFields fields_of(DType type) {
  const std::optional<AffineFormat> affine = affine_format(type);
  return affine ? affine_fields(*affine) : traits_of(type).codec->fields;
}

int code_offset(DType type) { return affine_format(type).value_or(AffineFormat()).bits == 8 ? 128 : 0; }

QuantizedBuffer::QuantizedBuffer(DType type, int64_t rows, int64_t cols)
    : layout(quantized_layout(type, rows, cols)),
      tensor{type, {rows, cols}},
      bytes(reinterpret_cast<uint8_t*>(tensor.allocate())) {
  // The codes' pages are left for the threads that fill them to touch first.
  std::fill(bytes + layout.scales, bytes + layout.bytes, 0);
}

HostTensor quantize(const HostTensor& matrix, DType type, int threads) {
  TEMPER_ASSERT(is_float(matrix.type) && matrix.shape.size() == 2 && matrix.count() > 0);
  TEMPER_ASSERT(is_quantized(type) && threads >= 0);
  const auto encode = traits_of(type).codec->encode;
  if (encode == nullptr) fail("cannot quantise to {}, which Temper only reads", name_of(type));
  const QuantizedBuffer result(type, matrix.shape[0], matrix.shape[1]);
  encode(matrix, threads_for(matrix.count(), threads), result);
  return result.tensor;
}

void dequantize(DType type, const void* data, int64_t rows, int64_t cols, int64_t first_row,
                int64_t row_count, float* to) {
  TEMPER_ASSERT(is_quantized(type) && first_row >= 0 && row_count >= 0 && first_row + row_count <= rows);
  TEMPER_ASSERT(!is_gguf_type(type) || cols % block_of(type).values == 0);
  traits_of(type).codec->decode(type, static_cast<const uint8_t*>(data), rows, cols, first_row * cols,
                                (first_row + row_count) * cols, to);
}

const std::array<float, 256>& dynamic_code_values(bool is_signed) {
  static const std::array<float, 256> kSigned = make_dynamic_code(true);
  static const std::array<float, 256> kUnsigned = make_dynamic_code(false);
  return is_signed ? kSigned : kUnsigned;
}

}  // namespace temper
