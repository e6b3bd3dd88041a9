#include "backend/gpu/gguf_planes.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "quant/codec.h"

namespace temper::gpu {
namespace {

// The same bits of four adjacent bytes, which belong to four adjacent values.
struct QuadPlace {
  int byte, bit;
};

// A field of the blocks. If it is packed, `quads` says where each four values lie in a block.
struct Plane : BlockField {
  std::vector<QuadPlace> quads;
};

std::array<Plane, 4> planes_of(DType type) {
  const BlockFields fields = fields_of(type);
  std::array<Plane, 4> planes{{{fields.codes}, {fields.high}, {fields.scale_codes}, {fields.scales}}};
  for (Plane& plane : planes) {
    for (int value = 0; plane.span > 0 && value < block_of(type).values; value += 4) {
      const int bit = value / plane.span * plane.bits;
      plane.quads.push_back({plane.at + bit / 8 * plane.span + value % plane.span, bit % 8});
    }
  }
  return planes;
}

uint32_t quad_mask(int bits) { return 0x01010101U * ((1U << bits) - 1); }

uint32_t word_at(const char* from) {
  uint32_t word = 0;
  std::memcpy(&word, from, sizeof(word));
  return word;
}

// Copies one block's share of a plane out of the block.
void take_share(const Plane& plane, const char* block, char* share) {
  if (plane.span == 0) {
    std::memcpy(share, block + plane.at, plane.bytes);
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

// The inverse of take_share, into a block that starts as zeros.
void return_share(const Plane& plane, const char* share, char* block) {
  if (plane.span == 0) {
    std::memcpy(block + plane.at, share, plane.bytes);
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
  const BlockFields fields = fields_of(type);
  const int64_t high = blocks * fields.codes.bytes;
  const int64_t scale_codes = high + blocks * fields.high.bytes;
  return {high, scale_codes, scale_codes + blocks * fields.scale_codes.bytes};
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
        std::vector<char> share(plane.bytes);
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
