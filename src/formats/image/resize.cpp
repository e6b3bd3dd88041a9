// Bicubic scaling whose filter widens as the image shrinks. It rounds where Pillow does, with which these
// models' data was prepared: weights to 22 bits, and to bytes after each direction.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "formats/image/image.h"

namespace temper {
namespace {

constexpr int kWeightBits = 22;
constexpr int32_t kHalfWeight = 1 << (kWeightBits - 1);

// Keys' kernel with a = -0.5.
double cubic(double distance) {
  const double x = std::abs(distance);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? -0.5 * (((x - 5) * x + 8) * x - 4) : 0;
}

// One result pixel's weights, for the source's pixels from `first` on.
struct Taps {
  int64_t first = 0;
  std::vector<int32_t> weights;
};

// For `count` pixels that show the middle `span` of `length`.
std::vector<Taps> taps_along(int64_t length, double span, int64_t count) {
  const double margin = (static_cast<double>(length) - span) / 2;
  const auto start = static_cast<float>(margin);
  const double scale =
      static_cast<double>(static_cast<float>(margin + span) - start) / static_cast<double>(count);
  const double width = std::max(scale, 1.0);
  std::vector<Taps> all(count);
  std::vector<double> weights;
  for (int64_t i = 0; i < count; ++i) {
    const double centre = start + (static_cast<double>(i) + 0.5) * scale;
    all[i].first = std::max<int64_t>(0, std::llround(centre - 2 * width));
    const int64_t end = std::min<int64_t>(length, std::llround(centre + 2 * width));
    weights.clear();
    for (int64_t at = all[i].first; at < end; ++at)
      weights.push_back(cubic((static_cast<double>(at) - centre + 0.5) / width));
    const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (const double weight : weights)
      all[i].weights.push_back(static_cast<int32_t>(std::lround(weight / sum * (1 << kWeightBits))));
  }
  return all;
}

uint8_t byte_of_sum(int32_t sum) { return static_cast<uint8_t>(std::clamp(sum >> kWeightBits, 0, 255)); }

void scale_row(const uint8_t* from, const std::vector<Taps>& columns, uint8_t* to) {
  for (const Taps& taps : columns) {
    int32_t sums[3] = {kHalfWeight, kHalfWeight, kHalfWeight};
    const uint8_t* pixel = from + 3 * taps.first;
    for (const int32_t weight : taps.weights) {
      for (int32_t& sum : sums) sum += weight * *pixel++;
    }
    for (const int32_t sum : sums) *to++ = byte_of_sum(sum);
  }
}

}  // namespace

Image fit_image(const Image& image, Size size) {
  TEMPER_ASSERT(size.width > 0 && size.height > 0 && image.size.area() > 0);
  if (image.size == size) return image;
  const auto [width, height] = image.size;
  const double ratio = static_cast<double>(size.width) / static_cast<double>(size.height);
  const bool wider = width * size.height > size.width * height;
  const bool taller = width * size.height < size.width * height;
  const auto columns =
      taps_along(width, wider ? ratio * static_cast<double>(height) : static_cast<double>(width), size.width);
  const auto rows = taps_along(
      height, taller ? static_cast<double>(width) / ratio : static_cast<double>(height), size.height);

  const int64_t top = rows.front().first;
  const int64_t bottom = rows.back().first + std::ssize(rows.back().weights);
  const int64_t stride = 3 * size.width;
  std::vector<uint8_t> narrow((bottom - top) * stride);
  for (int64_t y = top; y < bottom; ++y)
    scale_row(&image.rgb[3 * y * width], columns, &narrow[(y - top) * stride]);

  Image fitted{size, std::vector<uint8_t>(size.height * stride)};
  std::vector<int32_t> sums;
  for (int64_t y = 0; y < size.height; ++y) {
    sums.assign(stride, kHalfWeight);
    const uint8_t* from = &narrow[(rows[y].first - top) * stride];
    for (const int32_t weight : rows[y].weights) {
      for (int32_t& sum : sums) sum += weight * *from++;
    }
    std::ranges::transform(sums, &fitted.rgb[y * stride], byte_of_sum);
  }
  return fitted;
}

}  // namespace temper
