#include "data/images/image_folder.h"

#include <algorithm>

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

double cropped_share(Size image, Size bucket) {
  const auto a = static_cast<double>(image.width * bucket.height);
  const auto b = static_cast<double>(bucket.width * image.height);
  return 1 - std::min(a, b) / std::max(a, b);
}

Size bucket_for(Size image, int64_t resolution, int64_t multiple) {
  if (image.height > image.width) {
    const Size lying = bucket_for({image.height, image.width}, resolution, multiple);
    return {lying.height, lying.width};
  }
  TEMPER_ASSERT(image.height >= multiple && resolution >= multiple);
  const int64_t step = side_step(resolution, multiple);
  Size best{resolution / step * step, resolution / step * step};
  for (int64_t height = best.height; height > 0; height -= step) {
    const Size shape{resolution * resolution / height / step * step, height};
    if (shape.width <= kMaxAspect * height && cropped_share(image, shape) < cropped_share(image, best))
      best = shape;
  }
  if (best.width <= image.width && best.height <= image.height) return best;
  const int64_t own_step = side_step(std::min(image.height, resolution), multiple);
  return {std::min(best.width, image.width) / own_step * own_step,
          std::min(best.height, image.height) / own_step * own_step};
}

}  // namespace temper
