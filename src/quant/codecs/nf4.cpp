// bitsandbytes' NF4, with its scales quantised again (kNF4) or as f32 (kNF4Single).
#include <algorithm>
#include <cmath>
#include <numeric>

#include "quant/codec.h"
#include "quant/quantize_kernels.h"
#include "system/parallel_for.h"

namespace temper {
namespace {

constexpr int64_t kGroupValues = kQuantizedBlock * kBlocksPerGroup;

QuantizedLayout nf4_layout(DType type, int64_t rows, int64_t cols) {
  const bool nested = type == DType::kNF4;
  const int64_t blocks = ceil_div(rows * cols, kQuantizedBlock);
  const int64_t scales = blocks * kQuantizedBlock / 2;
  const int64_t group_scales = scales + round_up(nested ? blocks : 4 * blocks, 16);
  const int64_t tables = group_scales + (nested ? round_up(4 * ceil_div(blocks, kBlocksPerGroup), 16) : 0);
  return {scales, group_scales, tables, tables + round_up(4 * (kScaleOffsetAt + 1), 16)};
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
  parallel_for(ceil_div(std::ssize(scales), kBlocksPerGroup), threads, [&](int64_t group) {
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

void encode_nf4(const HostTensor& matrix, int64_t threads, const QuantizedBuffer& to) {
  const int64_t count = matrix.count();
  std::vector<float> scales(ceil_div(count, kQuantizedBlock));
  std::vector<double> sums(ceil_div(count, kGroupValues));  // by group, so that threads cannot reorder them
  parallel_for(std::ssize(sums), threads, [&](int64_t group) {
    const int64_t end = std::min((group + 1) * kGroupValues, count);
    for (int64_t first = group * kGroupValues; first < end; first += FloatChunk::kValues) {
      const FloatChunk chunk(matrix, first, end);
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

void decode_nf4(DType type, const uint8_t* bytes, int64_t rows, int64_t cols, int64_t first, int64_t end,
                float* to) {
  const QuantizedLayout layout = nf4_layout(type, rows, cols);
  for (int64_t i = first; i < end;) {
    const float scale = nf4_scale(type, bytes, layout, i / kQuantizedBlock);
    for (const int64_t stop = std::min(round_up(i + 1, kQuantizedBlock), end); i < stop; ++i) {
      const int code = (bytes[i / 2] >> (i % 2 == 0 ? 4 : 0)) & 15;
      *to++ = value_at<float>(bytes + layout.tables, kValuesAt + code) * scale;
    }
  }
}

}  // namespace

const Codec kNF4Codec{nf4_layout, encode_nf4, decode_nf4};

}  // namespace temper
