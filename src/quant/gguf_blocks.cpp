// Every product here is exact in f32 (11 bits of scale, times at most 13 of integers), so fusing a
// multiplication with a subtraction changes nothing.
#include "quant/gguf_blocks.h"

#include <cstring>
#include <type_traits>

#include "base/error.h"
#include "quant/quantized.h"

namespace temper {
namespace {

void expand(const BlockQ80& block, float* to) {
  const float scale = f16_to_float(block.scale);
  for (int j = 0; j < 32; ++j) to[j] = scale * static_cast<float>(block.codes[j]);
}

void expand(const BlockQ40& block, float* to) {
  const float scale = f16_to_float(block.scale);
  for (int j = 0; j < 16; ++j) {
    to[j] = scale * static_cast<float>((block.low[j] & 15) - 8);
    to[16 + j] = scale * static_cast<float>((block.low[j] >> 4) - 8);
  }
}

void expand(const BlockQ50& block, float* to) {
  const float scale = f16_to_float(block.scale);
  for (int j = 0; j < 32; ++j) {
    const int code = ((block.low[j % 16] >> (j / 16 * 4)) & 15) | (((block.high[j / 8] >> (j % 8)) & 1) << 4);
    to[j] = scale * static_cast<float>(code - 16);
  }
}

template <class Block>  // Q4_K or Q5_K
void expand(const Block& block, float* to) {
  // The scale of part p is at 0 and its min at 1.
  const auto six_bits = [&](int p, int which) {
    if (p < 4) return static_cast<float>(block.parts[4 * which + p] & 63);
    return static_cast<float>(((block.parts[4 + p] >> (4 * which)) & 15) |
                              (block.parts[4 * which + p - 4] >> 6 << 4));
  };
  for (int p = 0; p < 8; ++p) {
    const float scale = f16_to_float(block.scale) * six_bits(p, 0);
    const float min = f16_to_float(block.min_scale) * six_bits(p, 1);
    for (int j = 0; j < 32; ++j) {
      int code = (block.low[p / 2 * 32 + j] >> (p % 2 * 4)) & 15;
      if constexpr (std::is_same_v<Block, BlockQ5K>) code |= ((block.high[j] >> p) & 1) << 4;
      to[32 * p + j] = scale * static_cast<float>(code) - min;
    }
  }
}

void expand(const BlockQ6K& block, float* to) {
  for (int p = 0; p < 16; ++p) {
    const float scale = f16_to_float(block.scale) * static_cast<float>(block.parts[p]);
    const int quarter = p / 2 % 4;
    const uint8_t* low = &block.low[p / 8 * 64 + p % 4 * 16];
    const uint8_t* high = &block.high[p / 8 * 32 + p % 2 * 16];
    for (int j = 0; j < 16; ++j) {
      const int code = ((low[j] >> (quarter / 2 * 4)) & 15) | (((high[j] >> (2 * quarter)) & 3) << 4);
      to[16 * p + j] = scale * static_cast<float>(code - 32);
    }
  }
}

template <class Block, DType kType>
void expand_each(const void* blocks, int64_t count, float* to) {
  static_assert(sizeof(Block) == gguf_block(kType).bytes);
  for (int64_t i = 0; i < count; ++i) {
    Block block;
    std::memcpy(&block, static_cast<const char*>(blocks) + i * sizeof(Block), sizeof(Block));
    expand(block, to + i * gguf_block(kType).values);
  }
}

}  // namespace

void dequantize_gguf_blocks(DType type, const void* blocks, int64_t count, float* to) {
  using enum DType;
  constexpr std::array kByType{expand_each<BlockQ80, kQ80>, expand_each<BlockQ40, kQ40>,
                               expand_each<BlockQ50, kQ50>, expand_each<BlockQ4K, kQ4K>,
                               expand_each<BlockQ5K, kQ5K>, expand_each<BlockQ6K, kQ6K>};
  TEMPER_ASSERT(is_gguf_type(type));
  kByType.at(static_cast<size_t>(type) - static_cast<size_t>(kQ80))(blocks, count, to);
}

}  // namespace temper
