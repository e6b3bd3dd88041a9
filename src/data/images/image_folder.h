#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/option.h"
#include "formats/image/image.h"

// Folders of images with captions, to train on.
namespace temper {

constexpr int64_t kMaxRepeats = 10000;

struct ImageSet {
  Path folder;
  std::vector<int64_t> resolutions{1024};  // an image is trained at each, with about its square in pixels
  std::string caption_extension = "txt";
  std::string caption_column;                  // of a metadata file, which then comes before caption files
  bool folder_names = true;                    // whether Kohya's "10_name" gives repeats and a caption
  std::optional<std::string> default_caption;  // for images without one
  std::string trigger;                         // for this set, beside ImageListing's
  double caption_dropout = 0.05;
  int64_t repeats = 1;
  bool flip_x = false;  // adds each image's mirror image
  bool flip_y = false;

  void declare(OptionTable& table) {
    const auto add = table.section({"Images and captions", ModelKind::kImage, Recorded::kNoted});
    add("resolution", resolutions, "Train each image at about N x N pixels, for each N",
        {.range = {kMinImageSide, kMaxImageSide}, .shown = Shown::kFirst});
    add("default-caption", default_caption, "For images that have none", {.may_be_empty = true});
    add("caption-ext", caption_extension, "The caption files' extension", {.label = "Caption extension"});
    add("caption-column", caption_column, "The captions' column in metadata.jsonl or metadata.csv",
        {.usual = "text, caption or prompt"});
    add("no-folder-names", OptionField::negation(folder_names),
        "Take no repeats or captions from folders such as 10_name", {.key = "/options/folder_names"});
    add("caption-dropout", caption_dropout, "How often a caption is left out, but for the trigger word",
        {.range = {0, 1}});
    add("repeats", repeats, "Times that an epoch has each image", {.range = {1, kMaxRepeats}});
    add("flip-x", flip_x, "Also train on mirror images");
    add("flip-y", flip_y, "Also train on images mirrored top to bottom");
  }
};

// An image at one size and in one orientation.
struct ImageItem {
  Path file;
  Size size;  // its bucket
  bool flip_x = false;
  bool flip_y = false;
  std::string caption;          // with the trigger word
  std::string dropped_caption;  // what caption dropout leaves
  double caption_dropout = 0;
  int64_t repeats = 1;
};

// The version of the rules by which a folder becomes examples. A run records it and resumes by its own, so
// that its data stay the same. Version 1 finds a trigger inside words, takes captions only from
// `caption_extension`, and passes over no subfolder.
constexpr int64_t kImageRules = 2;

struct ImageListing {
  std::string trigger;
  int64_t multiple = 16;  // of each side
  bool skip_bad = false;
  int64_t rules = kImageRules;
  Path held_out;  // a folder whose images are left out
};

// In an order that depends only on the files' names. It checks every image and caption, and says what it
// found. Bad ones are all listed before the Error.
std::vector<ImageItem> list_images(const std::vector<ImageSet>& sets, const ImageListing& options);

Image read_item(const ImageItem& item);

// Puts the trigger word in the place of "[trigger]" and "[name]".
std::string fill_in_trigger(const std::string& text, const std::string& trigger);

// The size at which an image is trained: one of a few shapes with up to resolution x resolution pixels, and
// on neither side larger than the image. Its sides are multiples of `multiple`, which neither the image's
// sides nor the resolution are below.
Size bucket_for(Size image, int64_t resolution, int64_t multiple);

// The share of an image that is cut off when it is scaled to cover `bucket`.
double cropped_share(Size image, Size bucket);

}  // namespace temper
