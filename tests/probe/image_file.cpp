// image_file FILE...: for comparison with Pillow, writes each image as FILE.out.png and prints a line of
// JSON about it. After an argument WxH, images are fitted to that size.

#include <cstdio>

#include "base/error.h"
#include "base/json.h"
#include "formats/image/image.h"

int main(int argc, char** argv) try {
  using namespace temper;
  int width = 0, height = 0;
  for (int i = 1; i < argc; ++i) {
    const std::string file = argv[i];
    if (std::sscanf(file.c_str(), "%dx%d", &width, &height) == 2) continue;
    Json line;
    try {
      const ImageFacts facts = check_image(file);
      const Image image = read_image(file);
      TEMPER_ASSERT(image.size == facts.size);
      write_png(file + ".out.png", width > 0 ? fit_image(image, {width, height}) : image, {{"source", file}});
      line = {{"animated", facts.animated}, {"other_colours", facts.other_colours}};
    } catch (const Error& error) {
      line = {{"error", error.what()}};
    }
    fmt::print("{}\n", to_text(line));
  }
  return 0;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
