#pragma once

#include <csetjmp>
#include <string>
#include <string_view>

#include "base/error.h"
#include "formats/image/image.h"

// One decoder for each format. Their Errors do not name the file.
namespace temper::codecs {

enum class Depth {
  kCheck,  // finds any damage, but need not give pixels
  kPixels
};

// An image as it is stored, before it is turned upright.
struct Stored {
  Size size;
  int channels = 3;  // or 4, with alpha that is not multiplied in
  std::vector<uint8_t> pixels;
  std::string exif;
  std::string profile;  // ICC
  bool animated = false;
};

Stored read_png(std::string_view bytes, Depth depth);
Stored read_jpeg(std::string_view bytes, Depth depth);
Stored read_webp(std::string_view bytes, Depth depth);

// Refuses a size beyond kMaxFileSide or kMaxImagePixels.
Size checked_size(int64_t width, int64_t height);

// The number in `count` bytes at `at`. Those past the end count as zeros.
inline uint32_t number_at(std::string_view bytes, size_t at, size_t count, bool big_endian = true) {
  uint32_t value = 0;
  for (size_t i = 0; i < count; ++i) {
    const size_t from = at + (big_endian ? i : count - 1 - i);
    value = value << 8 | (from < bytes.size() ? static_cast<uint8_t>(bytes[from]) : 0);
  }
  return value;
}

// libpng and libjpeg leave a failed call by longjmp, which this turns into an Error.
class JumpGuard {
 public:
  explicit JumpGuard(const char* what) : what_(what) {}

  // `calls` must own nothing that has a destructor.
  template <class Calls>
  void run(const Calls& calls) {
    if (setjmp(place_) != 0) fail("{}: {}", what_, problem_);
    calls();
  }

  [[noreturn]] void leave(const char* problem) {
    problem_ = problem;
    std::longjmp(place_, 1);
  }

 private:
  const char* what_;
  std::string problem_;
  std::jmp_buf place_{};
};

}  // namespace temper::codecs
