#include "quant/affine.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "quant/codecs/gguf_codec.h"
#include "quant/codecs/scale_search.h"

namespace temper {
namespace {

constexpr int low_bits_of(int bits) { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }

// The i-th eight of 32 codes' fields. All but single bits lie in bits / 2 words.
uint64_t load_affine_field(const uint8_t* field, int bits, int i) {
  if (bits <= 1) return bits == 0 ? 0 : spread_to_bytes(field[i], 1);
  const int words = bits / 2;
  return field_of_bytes(value_at<uint64_t>(field, i % words), i / words * bits, bits);
}

[[gnu::always_inline]] inline void store_affine_field(const CodeBytes& codes, int shift, int bits,
                                                      uint8_t* field) {
  CodeBytes packed{};
  for (int i = 0; i < 4 && bits > 0; ++i) {
    const uint64_t eight = field_of_bytes(codes[i], shift, bits);
    if (bits == 1) packed[0] |= uint64_t{gather_bits(eight)} << 8 * i;
    if (bits > 1) packed[i % (bits / 2)] |= eight << (i / (bits / 2) * bits);
  }
  std::memcpy(field, packed.data(), 4 * bits);
}

// The loops over a block are several times faster where the compiler knows the number of bits.
template <class Function>
void with_constant_bits(int bits, Function function) {
  const auto take = [&]<int... kBits>(std::integer_sequence<int, kBits...>) {
    return ((bits == kBits && (function(std::integral_constant<int, kBits>()), true)) || ...);
  };
  const bool known = take(std::integer_sequence<int, 2, 3, 4, 5, 6, 8>());
  TEMPER_ASSERT(known);
}

template <int kBits>
[[gnu::flatten]] void unpack_affine_blocks(AffineFormat format, const uint8_t* block, int64_t count,
                                           UnpackedGroup* to) {
  constexpr int kLow = low_bits_of(kBits), kHigh = kBits - kLow;
  const auto widen = [&](int index) {
    const auto bits = value_at<uint16_t>(block, index);
    return format.scale_type == DType::kF16 ? f16_to_float(bits) : bf16_to_float(bits);
  };
  for (int64_t i = 0; i < count; ++i) {
    const float scale = widen(0), minimum = -widen(1);
    const uint8_t* high = block + 4;
    const uint8_t* low = high + format.group / 8 * kHigh;
    for (int at = 0; at < format.group; at += 32, high += 4 * kHigh, low += 4 * kLow) {
      const auto eight = [&](int j) {
        const uint64_t codes = load_affine_field(low, kLow, j) | load_affine_field(high, kHigh, j) << kLow;
        return kBits == 8 ? codes ^ in_each_byte(128) : codes;
      };
      store_group({by_eights(eight), {scale, scale}, {minimum, minimum}}, *to++);
    }
    block = low;
  }
}

void unpack_affine(DType type, const uint8_t* blocks, int64_t count, UnpackedGroup* to) {
  const AffineFormat format = affine_format(type).value();
  with_constant_bits(format.bits,
                     [&](auto bits) { unpack_affine_blocks<bits()>(format, blocks, count, to); });
}

template <DType kOfType>
struct AffineBlock {
  static constexpr DType kType = kOfType;
  std::array<uint8_t, block_of(kType).bytes> bytes;
};

template <class Block>
void encode_affine(const float* values, Block* blocks) {
  constexpr AffineFormat kFormat = affine_format(Block::kType).value();
  ScaleSearch<32> parts(values, 0, (1 << kFormat.bits) - 1);
  const ScaleFit ideal = parts.search_with_min();
  const ScaleFit fit{by_lane([&](int l) { return as_f16(ideal.scale[l]); }),
                     by_lane([&](int l) { return as_f16(std::min(ideal.min[l], kLargestGgufWeight)); })};
  parts.round(fit);
  for (int lane = 0; lane < kSearchLanes; ++lane) {
    CodeBytes codes{};
    for (int j = 0; j < 32; ++j) codes[j / 8] |= static_cast<uint64_t>(parts.code(lane, j)) << (j % 8 * 8);
    pack_affine(kFormat, float_to_f16(fit.scale[lane]), float_to_f16(-fit.min[lane]), &codes,
                blocks[lane].bytes.data());
  }
}

// The value of the largest magnitude is the bias, which has code 0, and the step is stretched so that zero
// falls on a code too. Codes are chosen before the scale and the bias are rounded to 16 bits. These choices
// are MLX's, so the bytes are those of mx.quantize on a CPU.
void encode_mlx_group(const AffineFormat& format, const float* values, uint8_t* block) {
  const auto [lowest, highest] = std::ranges::minmax(std::span(values, format.group));
  const auto last_code = static_cast<float>((1 << format.bits) - 1);
  const bool ascends = std::abs(lowest) > std::abs(highest);
  const float extreme = ascends ? lowest : highest;
  const float step = std::max((highest - lowest) / last_code, 1e-7F) * (ascends ? 1.0F : -1.0F);
  const float steps_from_zero = std::nearbyint(extreme / step);
  const float scale = steps_from_zero == 0 ? step : extreme / steps_from_zero;
  const float bias = steps_from_zero == 0 ? 0 : extreme;
  std::array<CodeBytes, 4> codes{};
  for (int i = 0; i < format.group; ++i) {
    const float code = std::clamp(std::nearbyint((values[i] - bias) / scale), 0.0F, last_code);
    codes[i / 32][i % 32 / 8] |= static_cast<uint64_t>(code) << (i % 8 * 8);
  }
  const auto narrow = format.scale_type == DType::kF16 ? float_to_f16 : float_to_bf16;
  pack_affine(format, narrow(scale), narrow(bias), codes.data(), block);
}

void encode_mlx(const HostTensor& matrix, int64_t threads, const QuantizedBuffer& to) {
  const DType type = to.tensor.type;
  const AffineFormat format = affine_format(type).value();
  for_each_chunk(type, matrix, threads, [&](FloatChunk& chunk, int64_t first, int64_t count) {
    for (int64_t at = 0; at < count; at += format.group)
      encode_mlx_group(format, &chunk.values[at], to.bytes + gguf_row_bytes(type, first + at));
  });
}

}  // namespace

BlockFields affine_fields(const AffineFormat& format) {
  const int low = low_bits_of(format.bits), high = format.bits - low;
  const auto field = [&](int at, int bits) {
    const bool is_packed = bits == 2 || bits == 4;  // in the way that BlockField can describe
    return BlockField{at, format.group / 8 * bits, is_packed ? bits : 0, is_packed ? 4 * bits : 0};
  };
  return {.codes = field(4 + format.group / 8 * high, low),
          .high = field(4, high),
          .scales = {0, 4},
          .unit_scales = {2.0F / static_cast<float>(1 << format.bits), -1}};
}

void pack_affine(const AffineFormat& format, uint16_t scale, uint16_t bias, const CodeBytes* codes,
                 uint8_t* block) {
  const std::array head{scale, bias};
  std::memcpy(block, head.data(), sizeof(head));
  with_constant_bits(format.bits, [&](auto bits) {
    constexpr int kLow = low_bits_of(bits()), kHigh = bits() - kLow;
    uint8_t* const high = block + sizeof(head);
    uint8_t* const low = high + format.group / 8 * kHigh;
    for (int i = 0; i < format.group / 32; ++i) {
      store_affine_field(codes[i], kLow, kHigh, high + 4 * kHigh * i);
      store_affine_field(codes[i], 0, kLow, low + 4 * kLow * i);
    }
  });
}

const Codec kQ41Codec{
    gguf_layout, encode_gguf<AffineBlock<DType::kQ41>, encode_affine>, decode_unpacked, {}, unpack_affine};
const Codec kQ51Codec{
    gguf_layout, encode_gguf<AffineBlock<DType::kQ51>, encode_affine>, decode_unpacked, {}, unpack_affine};
const Codec kMlxCodec{gguf_layout, encode_mlx, decode_unpacked, {}, unpack_affine};

}  // namespace temper
