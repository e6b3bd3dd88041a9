#include <png.h>

#include <algorithm>
#include <cstring>

#include "base/scope_exit.h"
#include "formats/image/codecs.h"

namespace temper {
namespace {

void leave_png(png_structp png, const char* problem) {
  static_cast<codecs::JumpGuard*>(png_get_error_ptr(png))->leave(problem);
}

// libpng's warnings are about chunks that do not change the pixels.
void ignore_png_warning(png_structp, const char*) {}

void take_png_bytes(png_structp png, png_bytep to, size_t count) {
  auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(png));
  if (count > rest.size()) png_error(png, "it is cut short");
  std::memcpy(to, rest.data(), count);
  rest.remove_prefix(count);
}

void put_png_bytes(png_structp png, png_bytep from, size_t count) {
  static_cast<std::string*>(png_get_io_ptr(png))->append(reinterpret_cast<const char*>(from), count);
}

// EXIF may follow the pixels, and libpng would find it there only by decoding them.
std::string_view png_chunk(std::string_view bytes, std::string_view type) {
  for (size_t at = 8; at + 8 <= bytes.size() && bytes.substr(at + 4, 4) != "IEND";) {
    const size_t length = codecs::number_at(bytes, at, 4);
    if (bytes.substr(at + 4, 4) == type) return bytes.substr(at + 8, length);
    at += length + 12;
  }
  return {};
}

}  // namespace

codecs::Stored codecs::read_png(std::string_view bytes, Depth depth) {
  JumpGuard guard("a damaged PNG file");
  png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, &guard, leave_png, ignore_png_warning);
  png_infop info = png_create_info_struct(png);
  const ScopeExit destroy([&] { png_destroy_read_struct(&png, &info, nullptr); });
  if (info == nullptr) throw std::bad_alloc();
  std::string_view rest = bytes;
  int passes = 1;
  png_bytep profile = nullptr;
  png_uint_32 profile_bytes = 0;
  guard.run([&] {
    png_set_read_fn(png, &rest, take_png_bytes);
    png_set_crc_action(png, PNG_CRC_ERROR_QUIT, PNG_CRC_ERROR_QUIT);
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);  // ours come next
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, reinterpret_cast<png_const_bytep>("zTXt\0iTXt"),
                                2);
    png_read_info(png, info);
    png_charp name = nullptr;
    int compression = 0;
    png_get_iCCP(png, info, &name, &compression, &profile, &profile_bytes);
  });
  Stored stored{.size = checked_size(png_get_image_width(png, info), png_get_image_height(png, info)),
                .exif = std::string(png_chunk(bytes, "eXIf")),
                .profile = std::string(profile, profile + profile_bytes),
                .animated = number_at(png_chunk(bytes, "acTL"), 0, 4) > 1};

  guard.run([&] {
    png_set_expand(png);
    png_set_scale_16(png);
    png_set_gray_to_rgb(png);
    passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
  });
  stored.channels = png_get_channels(png, info);
  const size_t stride = depth == Depth::kPixels ? png_get_rowbytes(png, info) : 0;
  stored.pixels.resize(std::max<size_t>(stride * stored.size.height, png_get_rowbytes(png, info)));
  guard.run([&] {
    for (int64_t row = 0; row < passes * stored.size.height; ++row)
      png_read_row(png, &stored.pixels[row % stored.size.height * stride], nullptr);
    png_read_end(png, info);
  });
  return stored;
}

void write_png(const Path& file, const Image& image, const std::map<std::string, std::string>& notes) {
  TEMPER_ASSERT(image.size.area() > 0 && std::ssize(image.rgb) == image.size.area() * 3);
  std::vector<png_text> texts;
  for (const auto& [key, text] : notes) {
    // A tEXt chunk, which more programs read, is Latin-1.
    const bool ascii = std::ranges::all_of(text, [](unsigned char c) { return c < 0x80; });
    png_text& note = texts.emplace_back();
    note.compression = ascii ? PNG_TEXT_COMPRESSION_NONE : PNG_ITXT_COMPRESSION_NONE;
    note.key = const_cast<char*>(key.c_str());
    note.text = const_cast<char*>(text.c_str());
  }
  codecs::JumpGuard guard("cannot write");
  png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, &guard, leave_png, ignore_png_warning);
  png_infop info = png_create_info_struct(png);
  const ScopeExit destroy([&] { png_destroy_write_struct(&png, &info); });
  if (info == nullptr) throw std::bad_alloc();
  std::string bytes;
  const auto encode = [&] {
    png_set_write_fn(png, &bytes, put_png_bytes, [](png_structp) {});
    png_set_IHDR(png, info, image.size.width, image.size.height, 8, PNG_COLOR_TYPE_RGB, PNG_INTERLACE_NONE,
                 PNG_COMPRESSION_TYPE_DEFAULT, PNG_FILTER_TYPE_DEFAULT);
    png_set_text(png, info, texts.data(), static_cast<int>(texts.size()));
    png_write_info(png, info);
    for (int64_t row = 0; row < image.size.height; ++row)
      png_write_row(png, &image.rgb[row * image.size.width * 3]);
    png_write_end(png, nullptr);
  };
  naming(file.string(), [&] { guard.run(encode); });
  write_file(file, bytes);
}

}  // namespace temper
