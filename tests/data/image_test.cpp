#include "formats/image/image.h"

#include <zlib.h>

#include <algorithm>
#include <fstream>

#include "base/error.h"
#include "base/integers.h"
#include "support/support.h"

namespace temper {
namespace {

const std::vector<std::string> kImageNames{"alpha.png", "palette.png", "progressive.jpg",
                                           "cmyk.jpg",  "lossy.webp",  "animated.webp"};

std::string image_bytes(const std::string& name) { return read_file(fixture("images/" + name), kMiB); }

// Another processor's JPEG library may round the other way.
void expect_pixels(const Image& image, const std::string& name, int tolerance) {
  const std::string wanted = image_bytes(name + ".rgb");
  ASSERT_EQ(image.rgb.size(), wanted.size()) << name;
  int worst = 0;
  for (size_t i = 0; i < wanted.size(); ++i)
    worst = std::max(worst, std::abs(image.rgb[i] - static_cast<uint8_t>(wanted[i])));
  EXPECT_LE(worst, tolerance) << name;
}

// Without the wait for the disk, since there are many.
Path write_quickly(const Path& file, const std::string& bytes) {
  std::ofstream(file, std::ios::binary) << bytes;
  return file;
}

void put_big_endian(std::string& bytes, size_t at, size_t count, uint32_t value) {
  for (size_t i = 0; i < count; ++i) bytes[at + i] = static_cast<char>(value >> 8 * (count - 1 - i));
}

TEST(Images, HavePillowsPixelsWhateverTheirName) {
  const TemporaryFolder folder;
  for (const std::string& name : kImageNames) {
    const Path file = folder.write("image.jpg", image_bytes(name));
    const Image image = read_image(file);
    expect_pixels(image, name, name.ends_with(".jpg") ? 1 : 0);
    const bool turned = name == "alpha.png" || name == "progressive.jpg" || name == "lossy.webp";
    EXPECT_EQ(image.size, (turned ? Size{16, 24} : Size{24, 16})) << name;
    EXPECT_EQ(check_image(file).size, image.size) << name;
    EXPECT_EQ(check_image(file).size, image.size) << name;
    EXPECT_EQ(check_image(file).animated, name == "animated.webp");
  }
}

TEST(Images, AreFittedAsByPillow) {
  expect_pixels(fit_image(read_image(fixture("images/palette.png")), {10, 12}), "palette_10x12", 0);
}

TEST(Images, AreWrittenWithTheirNotes) {
  const TemporaryFolder folder;
  const Image image = read_image(fixture("images/alpha.png"));
  write_png(folder.path() / "out.png", image, {{"prompt", "a café"}, {"seed", "7"}, {"negative", ""}});
  EXPECT_EQ(read_image(folder.path() / "out.png").rgb, image.rgb);
  EXPECT_THAT(read_file(folder.path() / "out.png", kMiB),
              AllOf(HasSubstr("iTXtprompt"), HasSubstr("a café"), HasSubstr("tEXtseed")));
  EXPECT_THAT(error_of([&] { write_png(folder.path() / "absent/out.png", image); }),
              HasSubstr("out.png: cannot write"));
}

TEST(Images, AreRefusedIfCutShortAnywhere) {
  const TemporaryFolder folder;
  for (const std::string& name : kImageNames) {
    const std::string bytes = image_bytes(name);
    for (size_t lost = 1; lost <= bytes.size(); lost += 1 + lost / 8) {
      const Path file = write_quickly(folder.path() / name, bytes.substr(0, bytes.size() - lost));
      EXPECT_THAT(error_of([&] { read_image(file); }), HasSubstr(name + ": ")) << lost;
      EXPECT_THAT(error_of([&] { check_image(file); }), HasSubstr(name + ": ")) << lost;
    }
  }
}

TEST(Images, AreRefusedFromTheirHeaderIfTooLarge) {
  std::string png = image_bytes("palette.png");
  put_big_endian(png, 16, 4, 2'000'000'000);
  put_big_endian(png, 29, 4, crc32(0, reinterpret_cast<const Bytef*>(&png[12]), 17));
  std::string jpeg = image_bytes("cmyk.jpg");
  put_big_endian(jpeg, jpeg.find("\xFF\xC0") + 5, 4, 30000U << 16 | 20000U);
  std::string webp = image_bytes("animated.webp");
  put_big_endian(webp, 24, 3, 0xFFFF01);  // little-endian, less one
  const TemporaryFolder folder;
  for (const auto& [bytes, size] :
       {std::pair(png, "2000000000 x 16"), {jpeg, "20000 x 30000"}, {webp, "131072 x 16"}}) {
    const Path file = folder.write("huge", bytes);
    EXPECT_THAT(error_of([&] { check_image(file); }), AllOf(HasSubstr(size), HasSubstr("beyond the limit")));
    EXPECT_THAT(error_of([&] { read_image(file); }), HasSubstr("beyond the limit"));
  }
}

TEST(Images, SayWhatElseAFileIs) {
  const TemporaryFolder folder;
  for (const auto& [bytes, found] : {std::pair("", "an empty file"),
                                     {"....ftypheic", "a HEIC image"},
                                     {"<!DOCTYPE html>", "a web page"}}) {
    const Path file = folder.write("a.jpg", bytes);
    EXPECT_THAT(error_of([&] { read_image(file); }),
                HasSubstr(std::string("a.jpg: expected a PNG, JPEG or WebP image, found ") + found));
  }
}

#if __has_include(<rapidcheck.h>)
TEST(Images, DamageGivesAnErrorThatTheCheckFindsTooOrAWholeImage) {
  const TemporaryFolder folder;
  for (const std::string& name : kImageNames) {
    const std::string whole = image_bytes(name);
    EXPECT_TRUE(rc::check([&] {
      std::string bytes = whole;
      for (int i = *rc::gen::inRange(1, 4); i > 0; --i)
        bytes[*rc::gen::resize(100, rc::gen::inRange<size_t>(0, bytes.size()))] =
            *rc::gen::resize(100, rc::gen::arbitrary<char>());
      const Path file = write_quickly(folder.path() / name, bytes);
      std::optional<Size> checked;
      try {
        checked = check_image(file).size;
        const Image image = read_image(file);
        RC_ASSERT(image.size == *checked && std::ssize(image.rgb) == 3 * image.size.area());
        RC_ASSERT(!name.ends_with(".png") || bytes == whole);  // every byte has a checksum
      } catch (const Error& error) {
        const std::string message = error.what();
        RC_ASSERT(!checked && message.starts_with(file.string()) && message.find('\n') == std::string::npos);
      }
    })) << name;
  }
}
#endif

}  // namespace
}  // namespace temper
