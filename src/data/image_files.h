#pragma once

#include <string>
#include <vector>

#include "base/files.h"

// Which files of a folder are pictures, and which caption belongs to each.
namespace temper {

struct CaptionedFile {
  Path picture;
  Path caption;  // empty if there is none
};

// Each in the order of the names. What systems and tools leave in folders is in none.
struct ImageFiles {
  std::vector<CaptionedFile> pictures;
  std::vector<Path> unsupported;  // pictures of other formats
  std::vector<Path> lone_captions;
  std::vector<Path> other;
};

ImageFiles find_image_files(const Path& folder, const std::string& caption_extension);

// With "\n" between its lines, and no blanks at either end.
std::string read_caption(const Path& file);

}  // namespace temper
