#pragma once

#include <string>
#include <vector>

#include "web/workspace.h"

namespace temper::web {

constexpr int kMostFolderDepth = 4;
constexpr int kMostEntries = 20000;

// The names of what a workspace holds, in order. The search goes no further than the limits above.
struct Catalogue {
  std::vector<std::string> runs;
  std::vector<std::string> text_models, image_models;
  std::vector<std::string> text_data, image_folders;
  std::vector<std::string> templates;
  bool cut_short = false;  // by kMostEntries
};

Catalogue catalogue_of(const Workspace& workspace);

// Whether training has begun in `folder`.
bool is_run_folder(const Path& folder);

// Adds the ids in Hugging Face's cache to `text_models` and `image_models`.
void add_cached_models(Catalogue& found);

// A folder's entries by name, without what is hidden or cannot be listed.
std::vector<Path> listed_entries(const Path& folder);

}  // namespace temper::web
