#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/integers.h"

// The captions that are not in files of their own, and trigger words.
namespace temper {

constexpr int64_t kMaxCaptionBytes = 64 * kKiB;

// Hugging Face's metadata.jsonl, metadata.csv or metadata.parquet.
bool is_caption_table(const Path& file);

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

// Whether `words` are in the text, and not as part of a longer word. `text` and `words` are UTF-8.
bool has_whole_words(const std::string& text, const std::string& words);

}  // namespace temper
