#include "data/data_files.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "data/row_reader.h"

namespace temper {
namespace {

// Whether one of `words` stands in `path` with no letter on either side.
bool has_word(const Path& path, std::initializer_list<const char*> words) {
  std::string name = " " + ascii_lower(path.string()) + " ";
  std::replace_if(name.begin(), name.end(), [](unsigned char c) { return std::isalpha(c) == 0; }, ' ');
  return std::any_of(words.begin(), words.end(), [&](const char* word) {
    return name.find(fmt::format(" {} ", word)) != std::string::npos;
  });
}

bool describes_dataset(const Path& file) {
  const std::string stem = ascii_lower(file.stem().string());
  return stem == "readme" || stem == "license" || stem == "dataset_info" || stem == "dataset_infos";
}

}  // namespace

std::vector<Path> visible_files(const Path& folder) {
  namespace fs = std::filesystem;
  std::vector<Path> files;
  std::error_code error, ignored;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (entry->is_symlink(ignored) || !entry->is_directory(ignored)) {
      files.push_back(entry->path());
    }
  }
  if (error) fail("{}: cannot list: {}", folder.string(), error.message());
  std::sort(files.begin(), files.end());
  return files;
}

DataFiles find_data_files(const Path& data) {
  if (std::error_code ignored; !std::filesystem::is_directory(data, ignored)) return {.train = {data}};
  DataFiles found;
  bool has_splits = false;
  const std::vector<Path> files = visible_files(data);
  const auto is_data = [](const Path& file) { return has_data_extension(file) && !describes_dataset(file); };
  const auto is_train = [&](const Path& file) {
    return has_word(file.lexically_relative(data), {"train", "training"});
  };
  for (const Path& file : files) has_splits = has_splits || (is_data(file) && is_train(file));
  for (const Path& file : files) {
    const Path name = file.lexically_relative(data);
    const bool may_be_held_out = has_splits && !is_train(file);
    if (!is_data(file)) {
      found.other.push_back(file);
    } else if (may_be_held_out && has_word(name, {"valid", "validation", "val", "dev", "eval"})) {
      found.valid.push_back(file);
    } else if (may_be_held_out && has_word(name, {"test"})) {
      found.test.push_back(file);
    } else {
      found.train.push_back(file);
    }
  }
  if (found.train.empty())
    fail("{}: the folder has no .jsonl, .json, .csv, .tsv, .parquet, .txt or .md file of data",
         data.string());
  return found;
}

}  // namespace temper
