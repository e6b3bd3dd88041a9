// Compiled with -ffp-contract=off, since every product is rounded before it is added to anything.
// The loops over one block have a fixed length and no branches, so compilers turn them into vector code.
#include "base/quantize.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <future>
#include <limits>
#include <numeric>
#include <thread>
#include <utility>

#include "base/error.h"

namespace temper {
namespace {

using Block = std::array<float, kQuantizedBlock>;

constexpr int64_t kGroupValues = kQuantizedBlock * kBlocksPerGroup;
constexpr int64_t kValuesPerThread = 16 * kGroupValues;  // fewer do not repay starting one

// Quantiles of the normal distribution, from the QLoRA paper.
constexpr std::array<float, 16> kNF4Values{
    -1.0F,      -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F, -0.091050036F, 0.0F,
    0.0795803F, 0.1609302F,  0.2461123F,   0.33791524F, 0.44070983F,  0.562617F,    0.72295684F,   1.0F};

template <size_t kCount>
constexpr std::array<float, kCount - 1> midpoints_of(const std::array<float, kCount>& values) {
  std::array<float, kCount - 1> midpoints{};
  for (size_t i = 0; i + 1 < kCount; ++i) midpoints[i] = (values[i] + values[i + 1]) / 2;
  return midpoints;
}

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

// Calls work(i) for every i below `count`, in runs shared among `threads`.
void share_out(int64_t count, int64_t threads, const std::function<void(int64_t)>& work) {
  const auto run = [&](int64_t thread) {
    for (int64_t i = count * thread / threads; i < count * (thread + 1) / threads; ++i) work(i);
  };
  std::vector<std::future<void>> others;
  for (int64_t thread = 1; thread < threads; ++thread)
    others.push_back(std::async(std::launch::async, run, thread));
  run(0);
  for (std::future<void>& other : others) other.get();
}

// The matrix's values from `first` on, with zeros in place of those from `end` on.
Block load_block(const HostTensor& matrix, int64_t first, int64_t end) {
  const char* from = static_cast<const char*>(matrix.data) + first * size_of(matrix.type);
  const int64_t count = std::min(kQuantizedBlock, end - first);
  Block block;
  if (matrix.type == DType::kBF16 && count == kQuantizedBlock) {
    std::array<uint16_t, kQuantizedBlock> bits;
    std::memcpy(bits.data(), from, sizeof(bits));
    for (int i = 0; i < kQuantizedBlock; ++i) block[i] = bf16_to_float(bits[i]);
  } else {
    convert(matrix.type, from, DType::kF32, block.data(), count);
    std::fill(block.begin() + count, block.end(), 0.0F);
  }
  return block;
}

// Magnitudes are ordered as their bits are, which puts infinity and NaN above all others.
int32_t largest_bits(const Block& block) {
  int32_t largest = 0;
  for (const float value : block) largest = std::max(largest, std::bit_cast<int32_t>(value) & 0x7fffffff);
  return largest;
}

// An Error for the first weight from `first` on that is not finite, of which there must be one.
[[noreturn]] void refuse_weight(const HostTensor& matrix, int64_t first) {
  int64_t at = first;
  while (std::isfinite(load_block(matrix, at, at + 1)[0])) ++at;
  fail("cannot quantise: expected finite weights, found {} in row {}, column {}",
       load_block(matrix, at, at + 1)[0], at / matrix.shape[1], at % matrix.shape[1]);
}

// The largest magnitude among the values [first, end), given that of their bits.
float checked_magnitude(int32_t bits, const HostTensor& matrix, int64_t first) {
  const auto magnitude = std::bit_cast<float>(bits);
  if (!std::isfinite(magnitude)) refuse_weight(matrix, first);
  return magnitude;
}

// The floor keeps the reciprocal finite, so zeros stay zeros.
float reciprocal(float magnitude) { return 1 / std::max(magnitude, 1e-38F); }

// A value halfway between two entries takes the lower.
template <size_t... kIndex>
int32_t nf4_code(float value, std::index_sequence<kIndex...> /*midpoints*/) {
  constexpr auto kMidpoints = midpoints_of(kNF4Values);
  return (int32_t{value > kMidpoints[kIndex]} + ...);
}

void store_nf4_codes(const Block& block, float factor, uint8_t* to) {
  std::array<int32_t, kQuantizedBlock> codes;
  for (int i = 0; i < kQuantizedBlock; ++i)
    codes[i] = nf4_code(block[i] * factor, std::make_index_sequence<15>());
  for (size_t i = 0; i < kQuantizedBlock / 2; ++i)
    to[i] = static_cast<uint8_t>(codes[2 * i] << 4 | codes[2 * i + 1]);
}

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
    const float factor = reciprocal(largest);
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
    double sum = 0;
    for (int64_t first = group * kGroupValues; first < end; first += kQuantizedBlock) {
      const Block block = load_block(matrix, first, end);
      const float scale = checked_magnitude(largest_bits(block), matrix, first);
      store_nf4_codes(block, reciprocal(scale), to.bytes + first / 2);
      scales[first / kQuantizedBlock] = scale;
      sum += scale;
    }
    sums[group] = sum;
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
  int32_t bits = 0;
  for (int64_t col = 0; col < cols; col += kQuantizedBlock)
    bits = std::max(bits, largest_bits(load_block(matrix, first + col, first + cols)));
  const float largest = checked_magnitude(bits, matrix, first);
  to.floats_at(to.layout.scales)[row] = largest / 127;

  // bitsandbytes divides by way of the reciprocal. Only a row that is all but zero needs the limit.
  const float factor = std::min(127 * reciprocal(largest), std::numeric_limits<float>::max());
  const int64_t row_bytes = int8_row_bytes(cols);
  for (int64_t col = 0; col < cols; col += kQuantizedBlock) {
    const Block block = load_block(matrix, first + col, first + cols);
    std::array<uint8_t, kQuantizedBlock> codes;
    // Adding 1.5 * 2^23 rounds to the nearest integer, ties to even, and leaves it in the low bits.
    for (int i = 0; i < kQuantizedBlock; ++i)
      codes[i] = static_cast<uint8_t>(std::bit_cast<uint32_t>(block[i] * factor + 0x1.8p23F));
    std::memcpy(to.bytes + row * row_bytes + col, codes.data(), std::min(kQuantizedBlock, row_bytes - col));
  }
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
  const int64_t wanted = threads > 0 ? threads : static_cast<int64_t>(std::thread::hardware_concurrency());
  const int64_t used = std::clamp<int64_t>(wanted, 1, ceil_div(matrix.count(), kValuesPerThread));
  const QuantizedBuffer result(type, matrix.shape[0], matrix.shape[1]);
  if (type == DType::kInt8) {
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
