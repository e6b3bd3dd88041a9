#include "hub/cache.h"

#include <unistd.h>

#include <fstream>

#include "base/error.h"
#include "base/integers.h"
#include "base/json.h"
#include "base/strings.h"

namespace temper {
namespace {

constexpr const char* kOwnFolder = ".temper";

// A complete cache may be read-only, and a mark only saves a question.
void mark_if_possible(const Path& mark) {
  std::error_code read_only;
  fs::create_directories(mark.parent_path(), read_only);
  const std::ofstream empty(mark);
}

// Several machines may write the same text at once, perhaps under the same temporary name.
void write_shared_file(const Path& file, const std::string& text) {
  make_folders(file.parent_path());
  try {
    write_file(file, text);
  } catch (const Error&) {
    if (!fs::is_regular_file(file) || read_file(file, kKiB) != text) throw;
  }
}

}  // namespace

ModelCache::ModelCache(const Path& root, const ModelId& id)
    : folder_(root / fmt::format("models--{}--{}", id.owner, id.name)),
      blobs_(folder_ / "blobs", folder_ / kOwnFolder / "checked", root / ".locks" / folder_.filename()),
      revision_(id.revision) {}

std::optional<std::string> ModelCache::commit() const {
  if (is_commit(revision_)) return revision_;
  const Path ref = folder_ / "refs" / revision_;
  if (!fs::is_regular_file(ref)) return std::nullopt;
  const std::string commit(trim_blanks(read_file(ref, kKiB)));
  return is_commit(commit) ? std::optional(commit) : std::nullopt;
}

void ModelCache::set_commit(const std::string& commit) const {
  if (this->commit() == commit) return;  // a complete cache may be read-only
  write_shared_file(folder_ / "refs" / revision_, commit);
}

bool ModelCache::has(const std::string& commit, const std::string& file) const {
  return fs::is_regular_file(snapshot(commit) / file);
}

void ModelCache::link(const std::string& commit, const std::string& file, const std::string& etag) const {
  const Path path = snapshot(commit) / file;
  // A link to a blob that is damaged or was deleted.
  if (fs::is_symlink(path) && etag_of(commit, file) != etag) fs::remove(path);
  make_folders(path.parent_path());
  std::error_code error;
  fs::create_symlink(blobs_.path(etag).lexically_relative(path.parent_path()), path, error);
  // Another process may have linked it already.
  if (!has(commit, file)) fail("{}: cannot link it to its blob: {}", path, error.message());
}

std::optional<std::string> ModelCache::etag_of(const std::string& commit, const std::string& file) const {
  const Path path = snapshot(commit) / file;
  std::error_code no_link;
  const Path target = fs::read_symlink(path, no_link);
  if (no_link ||
      (path.parent_path() / target).lexically_normal() != blobs_.path(target.filename()).lexically_normal())
    return std::nullopt;
  return target.filename();
}

std::optional<std::string> ModelCache::damage(const std::string& commit, const std::string& file) const {
  const auto etag = etag_of(commit, file);
  return etag && has(commit, file) ? blobs_.damage(*etag, file) : std::nullopt;
}

bool ModelCache::is_absent(const std::string& commit, const std::string& file) const {
  return fs::exists(folder_ / ".no_exist" / commit / file);
}

void ModelCache::mark_absent(const std::string& commit, const std::string& file) const {
  mark_if_possible(folder_ / ".no_exist" / commit / file);
}

bool ModelCache::was_not_served(const std::string& commit, const std::string& file) const {
  return fs::exists(folder_ / kOwnFolder / "not-served" / commit / file);
}

void ModelCache::mark_not_served(const std::string& commit, const std::string& file) const {
  if (fs::is_directory(snapshot(commit)))
    mark_if_possible(folder_ / kOwnFolder / "not-served" / commit / file);
}

std::optional<std::set<std::string>> ModelCache::listed_files(const std::string& commit) const {
  const Path file = folder_ / "trees" / (commit + ".json");
  if (access(file.c_str(), R_OK) != 0) return std::nullopt;
  SortedJson tree;
  try {
    tree = read_json_object<SortedJson>(file);
  } catch (const Error&) {
    return std::nullopt;  // huggingface_hub too goes on without a list that it cannot read
  }
  if (tree["format_version"] != 1 || !tree["files"].is_object()) return std::nullopt;
  std::set<std::string> names;
  for (const auto& entry : tree["files"].items()) names.insert(entry.key());
  return names;
}

std::optional<std::string> ModelCache::only_gguf(const std::string& commit) const {
  const Path record = folder_ / kOwnFolder / "gguf" / commit;
  return fs::is_regular_file(record) ? std::optional(read_file(record, kKiB)) : std::nullopt;
}

void ModelCache::set_only_gguf(const std::string& commit, const std::string& file) const {
  if (only_gguf(commit) != file) write_shared_file(folder_ / kOwnFolder / "gguf" / commit, file);
}

Path ModelCache::keep_copy(const std::string& etag) const {
  Path copy = folder_ / kOwnFolder / "replaced" / etag;
  make_folders(copy.parent_path());
  fs::copy_file(blobs_.path(etag), copy, fs::copy_options::overwrite_existing);
  return copy;
}

std::optional<std::string> id_of_cache_folder(const Path& folder) {
  constexpr std::string_view kPrefix = "models--";
  std::string name = folder.filename().string();
  const size_t dashes = name.find("--", kPrefix.size());
  if (!name.starts_with(kPrefix) || dashes == std::string::npos) return std::nullopt;
  return name.replace(dashes, 2, "/").substr(kPrefix.size());
}

}  // namespace temper
