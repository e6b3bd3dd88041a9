#include "backend/gpu/gguf_planes.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "quant/quantized.h"

namespace temper::gpu {
namespace {

// The same bits of four adjacent bytes, which belong to four adjacent values.
struct QuadPlace {
  int byte, bit;
};

// One block's share of a plane: either `bytes` as they are at `start`, or `bits` of each value.
struct Plane {
  int bytes = 0;
  int start = 0;
  int bits = 0;
  std::vector<QuadPlace> quads;  // in the block
};

using Planes = std::array<Plane, 4>;

template <class PlaceOf>
Plane gathered(int values, int bits, PlaceOf place_of) {
  Plane plane{.bytes = values * bits / 8, .bits = bits};
  for (int quad = 0; quad < values / 4; ++quad) plane.quads.push_back(place_of(quad));
  return plane;
}

// Runs of `span` bytes hold their first values in the low halves, and as many more in the high ones.
Plane nibbles(int values, int start, int span) {
  return gathered(values, 4, [=](int quad) {
    return QuadPlace{start + 4 * quad / (2 * span) * span + 4 * quad % span, 4 * quad / span % 2 * 4};
  });
}

// Runs of 32 bytes hold 32 values in their lowest bits, the next 32 above those, and so on.
Plane high_bits(int start, int bits) {
  return gathered(256, bits, [=](int quad) {
    const int bit = quad / 8 * bits;
    return QuadPlace{start + bit / 8 * 32 + quad % 8 * 4, bit % 8};
  });
}

const Planes& planes_of(DType type) {
  static const std::array<Planes, 6> kPlanes{{
      {Plane{32, 2}, {}, {}, Plane{2, 0}},                                      // Q8_0
      {nibbles(32, 2, 16), {}, {}, Plane{2, 0}},                                // Q4_0
      {nibbles(32, 6, 16), Plane{4, 2}, {}, Plane{2, 0}},                       // Q5_0
      {nibbles(256, 16, 32), {}, {}, Plane{16, 0}},                             // Q4_K
      {nibbles(256, 48, 32), high_bits(16, 1), {}, Plane{16, 0}},               // Q5_K
      {nibbles(256, 0, 64), high_bits(128, 2), Plane{16, 192}, Plane{2, 208}},  // Q6_K
  }};
  return kPlanes.at(static_cast<size_t>(type) - static_cast<size_t>(DType::kQ80));
}

uint32_t quad_mask(int bits) { return 0x01010101U * ((1U << bits) - 1); }

uint32_t word_at(const char* from) {
  uint32_t word = 0;
  std::memcpy(&word, from, sizeof(word));
  return word;
}

void take_share(const Plane& plane, const char* block, char* share) {
  if (plane.bits == 0) {
    std::memcpy(share, block + plane.start, plane.bytes);
    return;
  }
  const uint32_t mask = quad_mask(plane.bits);
  const QuadPlace* quad = plane.quads.data();
  for (int at = 0; at < plane.bytes; at += 4) {
    uint32_t word = 0;
    for (int bit = 0; bit < 8; bit += plane.bits, ++quad)
      word |= (word_at(block + quad->byte) >> quad->bit & mask) << bit;
    std::memcpy(share + at, &word, sizeof(word));
  }
}

// The block starts as zeros.
void return_share(const Plane& plane, const char* share, char* block) {
  if (plane.bits == 0) {
    std::memcpy(block + plane.start, share, plane.bytes);
    return;
  }
  const uint32_t mask = quad_mask(plane.bits);
  const QuadPlace* quad = plane.quads.data();
  for (int at = 0; at < plane.bytes; at += 4) {
    for (int bit = 0; bit < 8; bit += plane.bits, ++quad) {
      const uint32_t word = word_at(block + quad->byte) | (word_at(share + at) >> bit & mask) << quad->bit;
      std::memcpy(block + quad->byte, &word, sizeof(word));
    }
  }
}

}  // namespace

GgufPlanes gguf_planes(DType type, int64_t count) {
  const int64_t blocks = count / block_of(type).values;
  const Planes& planes = planes_of(type);
  const int64_t high = blocks * planes[0].bytes;
  const int64_t scale_codes = high + blocks * planes[1].bytes;
  return {high, scale_codes, scale_codes + blocks * planes[2].bytes};
}

void blocks_to_planes(DType type, int64_t count, const void* blocks, int64_t first, std::span<char> part) {
  const BlockSize block = block_of(type);
  int64_t start = 0;
  for (const Plane& plane : planes_of(type)) {
    const int64_t size = count / block.values * plane.bytes;
    const int64_t end = std::min(start + size, first + std::ssize(part));
    int64_t at = std::max(start, first);
    for (int64_t index = at < end ? (at - start) / plane.bytes : 0; at < end; ++index) {
      const char* from = static_cast<const char*>(blocks) + index * block.bytes;
      const int64_t skipped = at - start - index * plane.bytes;
      const int64_t wanted = std::min(plane.bytes - skipped, end - at);
      if (wanted == plane.bytes) {
        take_share(plane, from, &part[at - first]);
      } else {
        std::array<char, 128> share{};
        take_share(plane, from, share.data());
        std::memcpy(&part[at - first], &share[skipped], wanted);
      }
      at += wanted;
    }
    start += size;
  }
}

void planes_to_blocks(DType type, int64_t count, const void* planes, void* blocks) {
  const BlockSize block = block_of(type);
  std::memset(blocks, 0, count / block.values * block.bytes);
  const char* share = static_cast<const char*>(planes);
  for (const Plane& plane : planes_of(type)) {
    for (int64_t index = 0; index < count / block.values; ++index, share += plane.bytes)
      return_share(plane, share, static_cast<char*>(blocks) + index * block.bytes);
  }
}

}  // namespace temper::gpu
