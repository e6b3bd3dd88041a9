#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"

// Which files of a folder are images, and which caption belongs to each.
namespace temper {

struct CaptionedFile {
  Path image;
  Path caption;  // empty if there is none
};

// Each list is sorted. Litter that systems and tools leave in folders, such as Thumbs.db, is in no list.
struct ImageFiles {
  std::vector<CaptionedFile> images;
  std::vector<Path> unsupported;  // images of other formats, but for those with a converted copy beside them
  std::vector<Path> caption_tables;  // Hugging Face's metadata.jsonl, metadata.csv or metadata.parquet
  std::vector<Path> lone_captions;
  std::vector<Path> other;
};

// An image's caption has the first of these extensions that is there. Nothing inside `left_out` is listed.
ImageFiles find_image_files(const Path& folder, const std::vector<std::string>& caption_extensions,
                            const std::vector<Path>& left_out);

// The subfolders that are not for training: a dataset's test and validation splits beside its `train`, and
// Kohya's regularisation images beside its `img`.
std::vector<Path> folders_not_for_training(const Path& folder);

// The caption with "\n" between its lines, and no blanks at either end.
std::string read_caption(const Path& file);

struct CaptionTable {
  std::map<Path, std::string> captions;  // by the images' normal paths
  std::vector<std::string> problems;     // "FILE:LINE: ...", for each row that cannot be used
};

// Adds a file's rows. With no `column`, the captions are in the one that a row has of the usual ones.
void read_caption_table(const Path& file, const std::string& column, CaptionTable& table);

// Kohya's "10_sks dog".
struct NamedFolder {
  Path folder;
  int64_t repeats = 1;
  std::string caption;
};

// The innermost NamedFolder around an image, up to `top` itself.
std::optional<NamedFolder> named_folder_of(const Path& image, const Path& top);

}  // namespace temper
