// Compiled with -ffp-contract=off, since every product is rounded before it is added to anything.
#include "quant/quantize.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "base/error.h"
#include "quant/gguf_blocks.h"
#include "quant/quantize_kernels.h"
#include "system/share_out.h"

namespace temper {
namespace {

constexpr int64_t kGroupValues = kQuantizedBlock * kBlocksPerGroup;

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

// A run of a matrix's values as f32, short enough to stay in the first cache.
struct Chunk {
  static constexpr int64_t kValues = 32 * kQuantizedBlock;

  // Starts at `first`, and has zeros in place of the values from `end` on.
  Chunk(const HostTensor& matrix, int64_t first, int64_t end) {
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

  alignas(64) std::array<float, kValues> values;
  int64_t blocks;
  float largest;  // magnitude
};

// The nearest entry of the signed dynamic code. A tie takes the even one, as bitsandbytes' GPU search does.
uint8_t scale_code(float value, const std::array<float, 255>& midpoints) {
  unsigned code = 0;
  for (unsigned step = 128; step > 0; step /= 2) code += step * unsigned{value > midpoints[code + step - 1]};
  if (code < 255 && value == midpoints[code]) code += code % 2;
  return static_cast<uint8_t>(code);
}

// Double quantisation: the blocks' scales, less their mean, become 8-bit codes with a scale for each group.
void store_scale_codes(const std::vector<float>& scales, float mean, int64_t threads,
                       const QuantizedBuffer& to) {
  const std::array<float, 256>& values = dynamic_code_values(true);
  const auto midpoints = midpoints_of(values);
  std::copy(values.begin(), values.end(), to.floats_at(to.layout.tables) + kScaleValuesAt);
  to.floats_at(to.layout.tables)[kScaleOffsetAt] = mean;
  share_out(ceil_div(std::ssize(scales), kBlocksPerGroup), threads, [&](int64_t group) {
    const int64_t first = group * kBlocksPerGroup;
    const int64_t end = std::min<int64_t>(first + kBlocksPerGroup, std::ssize(scales));
    float largest = 0;
    for (int64_t i = first; i < end; ++i) largest = std::max(largest, std::abs(scales[i] - mean));
    to.floats_at(to.layout.group_scales)[group] = largest;
    if (largest == 0) return;  // bitsandbytes leaves such a group's codes at 0 too
    const float factor = reciprocal_of_scale(largest);
    uint8_t* codes = to.bytes + to.layout.scales;
    for (int64_t i = first; i < end; ++i) codes[i] = scale_code((scales[i] - mean) * factor, midpoints);
  });
}

void quantize_nf4(const HostTensor& matrix, int64_t threads, const QuantizedBuffer& to) {
  const int64_t count = matrix.count();
  std::vector<float> scales(ceil_div(count, kQuantizedBlock));
  std::vector<double> sums(ceil_div(count, kGroupValues));  // by group, so that threads cannot reorder them
  share_out(std::ssize(sums), threads, [&](int64_t group) {
    const int64_t end = std::min((group + 1) * kGroupValues, count);
    for (int64_t first = group * kGroupValues; first < end; first += Chunk::kValues) {
      const Chunk chunk(matrix, first, end);
      quantize_kernels().nf4(chunk.values.data(), chunk.blocks, to.bytes + first / 2,
                             &scales[first / kQuantizedBlock]);
    }
    sums[group] = std::accumulate(scales.begin() + group * kBlocksPerGroup,
                                  scales.begin() + ceil_div(end, kQuantizedBlock), 0.0);
  });
  std::copy(kNF4Values.begin(), kNF4Values.end(), to.floats_at(to.layout.tables) + kValuesAt);
  if (to.tensor.type == DType::kNF4) {
    const double mean = std::accumulate(sums.begin(), sums.end(), 0.0) / static_cast<double>(scales.size());
    store_scale_codes(scales, static_cast<float>(mean), threads, to);
  } else {
    std::copy(scales.begin(), scales.end(), to.floats_at(to.layout.scales));
  }
}

void quantize_int8_row(const HostTensor& matrix, int64_t row, const QuantizedBuffer& to) {
  const int64_t cols = matrix.shape[1];
  const int64_t first = row * cols;
  float largest = 0;
  for (int64_t col = 0; col < cols; col += Chunk::kValues)
    largest = std::max(largest, Chunk(matrix, first + col, first + cols).largest);
  to.floats_at(to.layout.scales)[row] = largest / 127;

  // bitsandbytes divides by way of the reciprocal. Only a row that is all but zero needs the limit.
  const float factor = std::min(127 * reciprocal_of_scale(largest), std::numeric_limits<float>::max());
  const int64_t row_bytes = int8_row_bytes(cols);
  for (int64_t col = 0; col < cols; col += Chunk::kValues) {
    const Chunk chunk(matrix, first + col, first + cols);
    std::array<int8_t, Chunk::kValues> codes;
    quantize_kernels().int8(chunk.values.data(), chunk.blocks, factor, codes.data());
    std::memcpy(to.bytes + row * row_bytes + col, codes.data(), std::min(Chunk::kValues, row_bytes - col));
  }
}

// Rows are whole blocks, so a chunk may span them.
void quantize_gguf_chunk(const HostTensor& matrix, int64_t first, const QuantizedBuffer& to) {
  const DType type = to.tensor.type;
  Chunk chunk(matrix, first, matrix.count());
  if (chunk.largest > kLargestGgufWeight) {
    fail("cannot quantise to {}: expected weights of at most {}, found {}", name_of(type), kLargestGgufWeight,
         chunk.largest);
  }
  const int64_t count = std::min(Chunk::kValues, matrix.count() - first);
  std::fill(chunk.values.begin() + count, chunk.values.end(), 0.0F);
  std::array<uint8_t, gguf_row_bytes(DType::kQ80, Chunk::kValues)> blocks;  // the widest type
  for (int64_t at = 0; at < count; at += kGgufTileValues)
    quantize_gguf_tile(type, &chunk.values[at], &blocks[gguf_row_bytes(type, at)]);
  std::memcpy(to.bytes + gguf_row_bytes(type, first), blocks.data(), gguf_row_bytes(type, count));
}

float float_at(const uint8_t* floats, int64_t index) {
  float value = 0;
  std::memcpy(&value, floats + index * sizeof(float), sizeof(float));
  return value;
}

float block_scale(DType type, const uint8_t* bytes, const QuantizedLayout& layout, int64_t block) {
  if (type == DType::kNF4Single) return float_at(bytes + layout.scales, block);
  const uint8_t* tables = bytes + layout.tables;
  return float_at(tables, kScaleValuesAt + bytes[layout.scales + block]) *
             float_at(bytes + layout.group_scales, block / kBlocksPerGroup) +
         float_at(tables, kScaleOffsetAt);
}

}  // namespace

QuantizedBuffer::QuantizedBuffer(DType type, int64_t rows, int64_t cols)
    : layout(quantized_layout(type, rows, cols)) {
  // The codes' pages are left for the threads that fill them to touch first.
  const std::shared_ptr<void> memory(::operator new(layout.bytes),
                                     [](void* address) { ::operator delete(address); });
  tensor = {type, {rows, cols}, memory.get(), memory};
  bytes = static_cast<uint8_t*>(memory.get());
  std::fill(bytes + layout.scales, bytes + layout.bytes, 0);
}

HostTensor quantize(const HostTensor& matrix, DType type, int threads) {
  TEMPER_ASSERT(is_float(matrix.type) && matrix.shape.size() == 2 && matrix.count() > 0);
  TEMPER_ASSERT(is_quantized(type) && threads >= 0);
  const int64_t used = threads_for(matrix.count(), threads);
  const QuantizedBuffer result(type, matrix.shape[0], matrix.shape[1]);
  if (is_gguf_type(type)) {
    if (matrix.shape[1] % gguf_block(type).values != 0) {
      fail("cannot quantise to {}: expected rows of a multiple of {} values, found {}", name_of(type),
           gguf_block(type).values, matrix.shape[1]);
    }
    share_out(ceil_div(matrix.count(), Chunk::kValues), used,
              [&](int64_t chunk) { quantize_gguf_chunk(matrix, chunk * Chunk::kValues, result); });
  } else if (type == DType::kInt8) {
    share_out(matrix.shape[0], used, [&](int64_t row) { quantize_int8_row(matrix, row, result); });
  } else {
    quantize_nf4(matrix, used, result);
  }
  return result.tensor;
}

void dequantize(DType type, const void* data, int64_t rows, int64_t cols, int64_t first_row,
                int64_t row_count, float* to) {
  TEMPER_ASSERT(is_quantized(type) && first_row >= 0 && row_count >= 0 && first_row + row_count <= rows);
  const QuantizedLayout layout = quantized_layout(type, rows, cols);
  const auto* bytes = static_cast<const uint8_t*>(data);
  if (is_gguf_type(type)) {
    TEMPER_ASSERT(cols % gguf_block(type).values == 0);
    dequantize_gguf_blocks(type, bytes + first_row * gguf_row_bytes(type, cols),
                           row_count * cols / gguf_block(type).values, to);
    return;
  }
  if (type == DType::kInt8) {
    for (int64_t row = first_row; row < first_row + row_count; ++row) {
      const int8_t* codes = static_cast<const int8_t*>(data) + row * int8_row_bytes(cols);
      const float scale = float_at(bytes + layout.scales, row);
      for (int64_t col = 0; col < cols; ++col) *to++ = static_cast<float>(codes[col]) * scale;
    }
    return;
  }
  const int64_t end = (first_row + row_count) * cols;
  for (int64_t i = first_row * cols; i < end;) {
    const float scale = block_scale(type, bytes, layout, i / kQuantizedBlock);
    for (const int64_t stop = std::min(round_up(i + 1, kQuantizedBlock), end); i < stop; ++i) {
      const int code = (bytes[i / 2] >> (i % 2 == 0 ? 4 : 0)) & 15;
      *to++ = float_at(bytes + layout.tables, kValuesAt + code) * scale;
    }
  }
}

const std::array<float, 256>& dynamic_code_values(bool is_signed) {
  static const std::array<float, 256> kSigned = make_dynamic_code(true);
  static const std::array<float, 256> kUnsigned = make_dynamic_code(false);
  return is_signed ? kSigned : kUnsigned;
}

}  // namespace temper
