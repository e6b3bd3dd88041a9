#include "data/buckets.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/integers.h"

namespace temper {
namespace {

constexpr int64_t kMaxAspect = 4;

// What sides are rounded to. Up to an eighth of the resolution keeps the shapes few and the crops small.
int64_t side_step(int64_t resolution, int64_t multiple) {
  return resolution < 256 ? multiple : round_up(resolution < 768 ? 32 : 64, multiple);
}

}  // namespace

double cropped_share(Size picture, Size bucket) {
  const auto a = static_cast<double>(picture.width * bucket.height);
  const auto b = static_cast<double>(bucket.width * picture.height);
  return 1 - std::min(a, b) / std::max(a, b);
}

Size bucket_for(Size picture, int64_t resolution, int64_t multiple) {
  if (picture.height > picture.width) {
    const Size lying = bucket_for({picture.height, picture.width}, resolution, multiple);
    return {lying.height, lying.width};
  }
  TEMPER_ASSERT(picture.height >= multiple && resolution >= multiple);
  const int64_t step = side_step(resolution, multiple);
  Size best{resolution / step * step, resolution / step * step};
  for (int64_t height = best.height; height > 0; height -= step) {
    const Size shape{resolution * resolution / height / step * step, height};
    if (shape.width <= kMaxAspect * height && cropped_share(picture, shape) < cropped_share(picture, best))
      best = shape;
  }
  if (best.width <= picture.width && best.height <= picture.height) return best;
  const int64_t own_step = side_step(std::min(picture.height, resolution), multiple);
  return {std::min(best.width, picture.width) / own_step * own_step,
          std::min(best.height, picture.height) / own_step * own_step};
}

}  // namespace temper
