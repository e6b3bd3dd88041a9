#include "backend/gpu/shapes.h"

#include "base/integers.h"

namespace temper::gpu {
namespace {

// Blocks of m, n and k; waves along m and n; stages; via registers; groups for each compute unit; depth of
// tiles.
constexpr MatmulShape kLargeNvidia[]{
    {128, 256, 64, 2, 4, 3, false, 1}, {256, 128, 64, 4, 2, 3, false, 1}, {128, 128, 64, 2, 2, 3, false, 1}};
constexpr MatmulShape kSmallNvidia[]{
    {128, 128, 32, 2, 2, 4, false, 1}, {256, 128, 32, 4, 2, 3, false, 1}, {128, 128, 64, 2, 2, 2, false, 1}};
// Each leaves room in 64 KB for two waves or more on each SIMD.
constexpr MatmulShape kCdna[]{{128, 128, 32, 2, 2, 1, true, 2, 32},
                              {128, 128, 64, 2, 4, 1, true, 2, 32},
                              {256, 128, 32, 4, 2, 1, true, 2, 32}};
constexpr MatmulShape kRdna[]{
    {128, 128, 32, 2, 4, 2, true, 1}, {128, 128, 32, 2, 4, 1, true, 1}, {64, 64, 32, 2, 2, 2, true, 1}};
// No lane has more than 64 sums, half of an M1's registers. The first takes 6 KB, so that ten groups share a
// core's memory, and the last is for the M5. These and the shapes below fit in 32 KB.
constexpr MatmulShape kApple[]{
    {64, 64, 16, 2, 2, 1, true, 4}, {64, 64, 32, 2, 2, 1, true, 4}, {128, 128, 32, 2, 4, 1, true, 4}};
// A wave has four tiles down, which share the work of reading the second factor.
constexpr MatmulShape kPlain[]{{128, 64, 32, 2, 2, 1, true, 2}};

// Thin products are bound by memory, and one block spans all the few rows or columns, so that the other
// factor is read once.
constexpr MatmulShape kFewRows[]{{64, 64, 64, 1, 4, 1, true, 4}};
constexpr MatmulShape kFewColumns[]{{64, 64, 64, 4, 1, 1, true, 4}};
// The experts' products never split k, so they need more steps on their way.
constexpr MatmulShape kNvidiaExpertLora[]{{64, 32, 64, 4, 1, 4, false, 4}};

// Tokens; whole rows for each wave; on tiles.
constexpr ProjectShape kOneRow[]{{1, 0}, {1, 4}};
constexpr ProjectShape kFewRowsOnTiles[]{{8, 0, true}, {4, 4}};
constexpr ProjectShape kPlainFewRows[]{{2, 0}, {4, 4}};
constexpr ProjectShape kAppleOneRow[]{{1, 4}, {1, 2}, {1, 0}};
constexpr ProjectShape kAppleFewRows[]{{4, 4}, {4, 2}, {2, 0}};

}  // namespace

std::span<const MatmulShape> matmul_shapes(const Chip& chip, MatmulKind kind, bool plain_tiles) {
  if (kind == MatmulKind::kExpertLora && chip.family == Family::kNvidia && !plain_tiles)
    return kNvidiaExpertLora;
  if (kind != MatmulKind::kLarge) return kind == MatmulKind::kFewRows ? kFewRows : kFewColumns;
  if (plain_tiles) return kPlain;
  switch (chip.family) {
    case Family::kNvidia:
      return chip.group_memory >= 164 * kKiB ? kLargeNvidia : kSmallNvidia;
    case Family::kCdna:
      return std::span(kCdna).first(
          chip.target == "gfx908" ? 2 : 3);  // which has 128 ordinary registers at two waves
    case Family::kRdna:
      return kRdna;
    case Family::kApple:
      break;
  }
  return std::span(kApple).subspan(chip.wave == 64 ? 1 : 0);  // the first has too few chunks for such waves
}

std::span<const ProjectShape> project_shapes(const Chip& chip, bool single, bool plain_tiles) {
  // Apple's tiles are no faster than its multiply-adds, or have no factors in registers.
  if (chip.family == Family::kApple) return single ? kAppleOneRow : kAppleFewRows;
  const size_t count = chip.family == Family::kNvidia ? 1 : 2;
  return std::span(single ? kOneRow : plain_tiles ? kPlainFewRows : kFewRowsOnTiles).first(count);
}

}  // namespace temper::gpu
