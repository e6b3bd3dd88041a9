#include "web/catalogue.h"

#include <algorithm>
#include <deque>

#include "checkpoints/adapter.h"
#include "data/files/row_reader.h"
#include "hub/cache.h"
#include "hub/hub.h"
#include "models/language/files/meta_checkpoint.h"
#include "run/run_files.h"

namespace temper::web {
namespace {

// Returns whether the folder is a run or a model, in which nothing else is looked for.
bool add_whole_folder(const Path& folder, const std::string& name, Catalogue& found) {
  const auto has = [&](const char* file) { return is_plain_file(folder / file); };
  if (is_run_folder(folder)) {
    found.runs.push_back(name);
  } else if (has(kPipelineIndexFile)) {
    found.image_models.push_back(name);
  } else if (has("config.json") || has(kMetaParamsFile) || has(kAdapterConfigFile)) {
    found.text_models.push_back(name);
  } else {
    return false;
  }
  return true;
}

bool is_image(const Path& file) { return !image_type(file).empty(); }

// An upload is one dataset, however deep its files lie.
bool holds_images(const Path& folder, int depth) {
  const std::vector<Path> entries = listed_entries(folder);
  return std::any_of(entries.begin(), entries.end(), [&](const Path& entry) {
    return is_image(entry) || (depth > 1 && is_plain_folder(entry) && holds_images(entry, depth - 1));
  });
}

}  // namespace

std::vector<Path> listed_entries(const Path& folder) {
  std::vector<Path> entries = entries_of(folder);
  std::erase_if(entries, [](const Path& entry) { return entry.filename().native().starts_with('.'); });
  return entries;
}

bool is_run_folder(const Path& folder) {
  return is_plain_file(folder / kRunMetricsFile) ||
         (is_plain_file(folder / kRunLockFile) && is_plain_folder(folder / kRunCacheFolder));
}

Catalogue catalogue_of(const Workspace& workspace) {
  Catalogue found;
  const Path uploads = workspace.root() / kUploadFolder;
  const auto name_of = [&](const Path& path) { return path.lexically_relative(workspace.root()).string(); };
  int64_t seen = 0;
  for (std::deque<std::pair<Path, int>> folders{{workspace.root(), 1}}; !folders.empty();
       folders.pop_front()) {
    const auto& [folder, depth] = folders.front();
    const std::vector<Path> entries = listed_entries(folder);
    const bool of_images =
        depth > 1 && folder != uploads && std::any_of(entries.begin(), entries.end(), is_image);
    if (of_images) found.image_folders.push_back(name_of(folder));
    for (const Path& entry : entries) {
      if (of_images && entry.has_extension()) continue;  // images and captions, of which there may be many
      found.cut_short = ++seen > kMostEntries;
      if (found.cut_short) return found;
      if (is_plain_folder(entry)) {
        if (folder == uploads) {
          (holds_images(entry, kMostFolderDepth) ? found.image_folders : found.text_data)
              .push_back(name_of(entry));
        } else if (!add_whole_folder(entry, name_of(entry), found) && depth < kMostFolderDepth) {
          folders.emplace_back(entry, depth + 1);
        }
      } else if (is_plain_file(entry)) {
        if (has_data_extension(entry)) found.text_data.push_back(name_of(entry));
        if (lower_extension(entry) == ".gguf") found.text_models.push_back(name_of(entry));
        if (lower_extension(entry) == ".jinja") found.templates.push_back(name_of(entry));
      }
    }
  }
  return found;
}

void add_cached_models(Catalogue& found) {
  const Path root = HubSettings::from_environment().cache;
  for (const Path& entry : listed_entries(root)) {
    const std::string name = id_of_cache_folder(entry).value_or("");
    const std::optional<ModelId> id = parse_model_id(name);
    if (!id) continue;
    const ModelCache cache(root, *id);
    const std::optional<std::string> commit = cache.commit();
    if (commit && cache.has(*commit, kPipelineIndexFile)) found.image_models.push_back(name);
    if (commit && cache.has(*commit, "config.json")) found.text_models.push_back(name);
  }
}

}  // namespace temper::web
