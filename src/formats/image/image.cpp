#include "formats/image/image.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "formats/image/codecs.h"

namespace temper {
namespace {

using codecs::Depth;
using codecs::number_at;
using codecs::Stored;

// What a file with an image's name may turn out to be.
std::string_view other_format(std::string_view bytes) {
  struct Signature {
    size_t at;
    std::string_view bytes, name;
  };
  static constexpr Signature kSignatures[] = {
      {4, "ftypavi", "an AVIF image"},
      {4, "ftyphei", "a HEIC image"},
      {4, "ftypmif", "a HEIC image"},
      {4, "ftyp", "a video"},
      {0, "GIF8", "a GIF image"},
      {0, "BM", "a BMP image"},
      {0, "II*", "a TIFF or raw image"},
      {0, {"MM\0*", 4}, "a TIFF or raw image"},
      {0, "\xFF\x0A", "a JPEG XL image"},
      {4, "JXL ", "a JPEG XL image"},
      {0, "<", "a web page or an SVG drawing"},
      {0, "version https://git-lfs", "a Git LFS pointer (run `git lfs pull`)"}};
  for (const Signature& signature : kSignatures) {
    if (bytes.substr(std::min(signature.at, bytes.size())).starts_with(signature.bytes))
      return signature.name;
  }
  return bytes.empty() ? "an empty file" : "something else";
}

Stored read_stored(const Path& file, Depth depth) {
  const MappedFile mapped(file);
  const std::string_view bytes = mapped.bytes();
  return naming(file.string(), [&] {
    if (bytes.starts_with("\x89PNG")) return codecs::read_png(bytes, depth);
    if (bytes.starts_with("\xFF\xD8")) return codecs::read_jpeg(bytes, depth);
    if (bytes.size() >= 12 && bytes.starts_with("RIFF") && bytes.substr(8, 4) == "WEBP")
      return codecs::read_webp(bytes, depth);
    fail("expected a PNG, JPEG or WebP image, found {}", other_format(bytes));
  });
}

// The EXIF orientation, from 1 to 8. Viewers take a broken one for 1, which is upright.
uint32_t orientation_in(std::string_view exif) {
  constexpr uint32_t kOrientationTag = 0x112;
  constexpr uint32_t kLongType = 4;
  if (exif.starts_with("Exif")) exif.remove_prefix(std::min<size_t>(6, exif.size()));
  const bool big_endian = exif.starts_with("MM");
  if (!big_endian && !exif.starts_with("II")) return 1;
  const auto number = [&](size_t at, size_t count) { return number_at(exif, at, count, big_endian); };
  const size_t directory = number(4, 4);
  for (size_t i = 0, count = number(directory, 2); i < count; ++i) {
    const size_t entry = directory + 2 + 12 * i;  // tag, type, count, value
    if (number(entry, 2) != kOrientationTag) continue;
    const uint32_t value = number(entry + 8, number(entry + 2, 2) == kLongType ? 4 : 2);
    return value >= 1 && value <= 8 ? value : 1;
  }
  return 1;
}

Turn turn_of(const Stored& stored) {
  const uint32_t orientation = orientation_in(stored.exif);
  const uint32_t flips = (orientation - 1) % 4;
  return {.transpose = orientation > 4, .flip_x = flips == 1 || flips == 2, .flip_y = flips >= 2};
}

Size turned_size(Size size, Turn turn) { return turn.transpose ? Size{size.height, size.width} : size; }

// Judges an ICC profile by its primaries, since sRGB's profiles go by many names.
bool is_srgb_or_grey(std::string_view profile) {
  constexpr size_t kTagTable = 128;
  if (profile.size() < kTagTable || profile.substr(16, 4) == "GRAY") return true;
  constexpr std::array<std::pair<std::string_view, double>, 3> kX{
      {{"rXYZ", 0.4360}, {"gXYZ", 0.3851}, {"bXYZ", 0.1431}}};
  const size_t end =
      std::min<size_t>(profile.size(), kTagTable + 4 + size_t{12} * number_at(profile, kTagTable, 4));
  int matches = 0;
  for (size_t entry = kTagTable + 4; entry + 12 <= end; entry += 12) {  // name, offset, length
    const double x = number_at(profile, size_t{number_at(profile, entry + 4, 4)} + 8, 4) / 65536.0;
    for (const auto& [name, wanted] : kX)
      matches += profile.substr(entry, 4) == name && std::abs(x - wanted) < 0.01;
  }
  return matches == 3;
}

void lay_over_white(std::vector<uint8_t>& pixels) {
  const size_t count = pixels.size() / 4;
  for (size_t i = 0; i < count; ++i) {
    const int alpha = pixels[4 * i + 3];
    for (size_t c = 0; c < 3; ++c)
      pixels[3 * i + c] = (pixels[4 * i + c] * alpha + 255 * (255 - alpha) + 127) / 255;
  }
  pixels.resize(3 * count);
}

}  // namespace

Size codecs::checked_size(int64_t width, int64_t height) {
  if (std::max(width, height) > kMaxFileSide || width * height > kMaxImagePixels) {
    fail("{} x {} pixels is beyond the limit of {} on a side and {} million in all", width, height,
         kMaxFileSide, kMaxImagePixels / 1'000'000);
  }
  return {width, height};
}

Image read_image(const Path& file) {
  Stored stored = read_stored(file, Depth::kPixels);
  if (stored.channels == 4) lay_over_white(stored.pixels);
  const Turn turn = turn_of(stored);
  return turn_image({stored.size, std::move(stored.pixels)}, turn);
}

ImageFacts check_image(const Path& file) {
  const Stored stored = read_stored(file, Depth::kCheck);
  return {turned_size(stored.size, turn_of(stored)), stored.animated, !is_srgb_or_grey(stored.profile)};
}

Image turn_image(Image image, Turn turn) {
  if (!turn.transpose && !turn.flip_x && !turn.flip_y) return image;
  Image turned{turned_size(image.size, turn), std::vector<uint8_t>(image.rgb.size())};
  const auto [width, height] = turned.size;
  uint8_t* to = turned.rgb.data();
  for (int64_t y = 0; y < height; ++y) {
    const int64_t row = turn.flip_y ? height - 1 - y : y;
    for (int64_t x = 0; x < width; ++x) {
      const int64_t column = turn.flip_x ? width - 1 - x : x;
      to =
          std::copy_n(&image.rgb[3 * (turn.transpose ? column * height + row : row * width + column)], 3, to);
    }
  }
  return turned;
}

}  // namespace temper
