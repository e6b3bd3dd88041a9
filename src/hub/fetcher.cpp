#include "hub/fetcher.h"

#include <algorithm>

#include "base/error.h"
#include "base/file_lock.h"
#include "base/log.h"

namespace temper {

namespace fs = std::filesystem;

bool Fetcher::fetch(const std::string& name) {
  if (cache_.has(commit_, name)) return true;
  if (cache_.is_absent(commit_, name)) return false;
  const RemoteFile file = remote_.look_up(commit_, name);
  if (!file.exists) {
    // A mirror's bare 404 may mean only that it lacks the file today, and a mark is never looked at again.
    if (file.commit == commit_) cache_.mark_absent(commit_, name);
    return false;
  }
  const FileLock lock(cache_.lock_file(file.etag), "another program's download");
  const Path blob = cache_.blob(file.etag);
  if (!fs::exists(blob) || static_cast<int64_t>(fs::file_size(blob)) != file.size) {
    PartialBlob partial(blob);
    require_space(file, partial);
    remote_.download(file, partial);
  }
  cache_.link(commit_, name, file.etag);
  return true;
}

bool Fetcher::fetch_weights(const std::string& folder, std::span<const WeightFiles> forms) {
  for (const auto& [single, index] : forms) {
    if (fetch(folder + single)) return true;
    if (!fetch(folder + index)) continue;
    for (const std::string& shard : shards_of(cache_.snapshot(commit_) / (folder + index))) {
      if (!fetch(folder + shard)) fail("{} lists {}, which the hub does not have", folder + index, shard);
    }
    return true;
  }
  return false;
}

void Fetcher::require_space(const RemoteFile& file, const PartialBlob& partial) const {
  const Path folder = cache_.blob(file.etag).parent_path();
  const fs::space_info space = fs::space(folder);
  const int64_t wanted = file.size - partial.size();
  // Some network file systems report no capacity at all.
  if (space.capacity > 0 && std::cmp_greater(wanted, space.available)) {
    fail("{} needs {}, but {} has {} free; make room, or set HF_HOME to another disk", file.name,
         format_bytes(wanted), folder.string(), format_bytes(static_cast<int64_t>(space.available)));
  }
}

std::string current_commit(RemoteModel& remote, const std::string& revision, const std::string& file) {
  std::string commit = is_commit(revision) ? revision : remote.look_up(revision, file).commit;
  if (commit.empty()) remote.fail_not_found();
  return commit;
}

std::set<std::string> cached_weight_files(const ModelCache& cache, const std::string& commit,
                                          const std::string& folder, std::span<const WeightFiles> forms) {
  for (const auto& [single, index] : forms) {
    if (cache.has(commit, folder + single)) return {folder + single};
    if (!cache.has(commit, folder + index)) continue;
    std::set<std::string> files;
    for (const std::string& shard : shards_of(cache.snapshot(commit) / (folder + index)))
      files.insert(folder + shard);
    return files;
  }
  return {folder + forms.front().single};
}

Path update_or_use_cache(const std::string& name, const ModelId& id, const HubSettings& settings,
                         const Download& download) try {
  const ModelCache cache(settings.cache, id);
  const std::string commit = cache.commit().value_or("");
  const std::optional<std::string> missing =
      commit.empty() ? "copy of it" : download.first_missing(cache, commit);
  if (settings.offline) {
    if (!missing) return download.use_cached(cache, commit);
    fail("{}: no such folder, HF_HUB_OFFLINE is set, and the cache in {} has no {}", name,
         settings.cache.string(), *missing);
  }
  try {
    RemoteModel remote(settings, id);
    remote.set_patient(missing.has_value());
    return download.update(remote, cache);
  } catch (const Error& error) {
    if (missing && dynamic_cast<const NetworkError*>(&error) != nullptr)
      fail("{}: no such folder or complete cached copy, and {}", name, error.what());
    if (missing) fail("{}: {}", name, error.what());
    warn("{}: using the cached copy (commit {:.7}): {}", name, commit, error.what());
    return download.use_cached(cache, commit);
  }
} catch (const fs::filesystem_error& error) {
  const Path& path = error.path2().empty() ? error.path1() : error.path2();
  fail("{}: cannot use the cache: {}", path.string(), error.code().message());
}

ModelId id_of(const std::string& model) {
  if (const auto id = parse_model_id(model)) return *id;
  const bool printable = std::none_of(model.begin(), model.end(), [](unsigned char c) { return c < ' '; });
  fail("{}: no such folder, and not a Hugging Face id (owner/name or owner/name@revision)",
       printable && !model.empty() ? model : fmt::format("{:?}", model));
}

bool is_mistyped_path(const std::string& model, const ModelId& id) {
  std::error_code ignored;
  return model.find('@') == std::string::npos && fs::is_directory(id.owner, ignored);
}

}  // namespace temper
