#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/files.h"

namespace temper {

// Of an image to train on or to make, in pixels.
constexpr int64_t kMinImageSide = 16;
constexpr int64_t kMaxImageSide = 4096;

struct Size {
  int64_t width = 0;
  int64_t height = 0;

  int64_t area() const { return width * height; }
  auto operator<=>(const Size&) const = default;
};

struct Image {
  Size size;
  std::vector<uint8_t> rgb;  // row by row
};

constexpr int64_t kMaxFileSide = 65500;
constexpr int64_t kMaxImagePixels = 250'000'000;  // the largest phone cameras give 200 million

// A PNG, JPEG or WebP file, known by its content, as a viewer shows it. Errors name the file.
Image read_image(const Path& file);

struct ImageFacts {
  Size size;
  bool animated = false;       // only the first frame is read
  bool other_colours = false;  // it has an ICC profile other than sRGB's, and none is applied
};

// Fails as read_image would, in less time and memory.
ImageFacts check_image(const Path& file);

// Applied in this order.
struct Turn {
  bool transpose = false;
  bool flip_x = false;
  bool flip_y = false;
};

Image turn_image(Image image, Turn turn);

// Scales an image to cover `size`, and keeps the middle.
Image fit_image(const Image& image, Size size);

// `notes` become text chunks.
void write_png(const Path& file, const Image& image, const std::map<std::string, std::string>& notes = {});

}  // namespace temper
