#include "hub/hub.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "formats/checkpoint.h"
#include "hub/cache.h"
#include "hub/remote.h"

namespace temper {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfigFile = "config.json";
constexpr const char* kTokenizerFile = "tokenizer.json";
constexpr std::array kSmallFiles{kConfigFile,
                                 "generation_config.json",
                                 kTokenizerFile,
                                 "tokenizer_config.json",
                                 "special_tokens_map.json",
                                 "chat_template.jinja"};
// Wanted only in place of tokenizer.json.
constexpr const char* kTokenizerModelFile = "tokenizer.model";
constexpr const char* kAddedTokensFile = "added_tokens.json";

// The files of the weights that would be read from this snapshot.
std::set<std::string> cached_weight_files(const ModelCache& cache, const std::string& commit) {
  for (const auto& [single, index] : kWeightFiles) {
    if (cache.has(commit, single)) return {single};
    if (cache.has(commit, index)) return shards_of(cache.snapshot(commit) / index);
  }
  return {kWeightsFile};
}

// The first file that the cache lacks and the model cannot do without.
std::optional<std::string> first_missing(const ModelCache& cache, ModelFiles files) {
  const auto commit = cache.commit();
  if (!commit) return "copy of it";
  std::vector<std::string> needed{cache.has(*commit, kTokenizerModelFile) ? kTokenizerModelFile
                                                                          : kTokenizerFile};
  if (files == ModelFiles::kAll) {
    needed.emplace_back(kConfigFile);
    const auto weights = cached_weight_files(cache, *commit);
    needed.insert(needed.end(), weights.begin(), weights.end());
  }
  for (const std::string& file : needed) {
    if (!cache.has(*commit, file)) return file;
  }
  return std::nullopt;
}

// Another program may have cached only some of the files that set stop tokens and the chat template.
Path use_unchecked(const std::string& model, const ModelCache& cache) {
  const std::string commit = cache.commit().value();
  std::vector<std::string> unknown;
  for (const char* file : kSmallFiles) {
    if (!cache.has(commit, file) && !cache.is_absent(commit, file)) unknown.emplace_back(file);
  }
  if (!unknown.empty())
    warn("{}: going on without {}, which the model may have but the cache does not", model,
         fmt::join(unknown, ", "));
  return cache.snapshot(commit);
}

// Brings one commit's files from the hub into the cache.
class Fetcher {
 public:
  Fetcher(RemoteModel& remote, const ModelCache& cache, std::string commit)
      : remote_(remote), cache_(cache), commit_(std::move(commit)) {}

  void fetch_small_files() {
    bool any = false;
    for (const char* file : kSmallFiles) any |= fetch(file);
    if (!cache_.has(commit_, kTokenizerFile) && fetch(kTokenizerModelFile)) {
      any = true;
      fetch(kAddedTokensFile);
    }
    if (!any) remote_.fail_not_found();
  }

  void fetch_weights() {
    for (const auto& [single, index] : kWeightFiles) {
      if (fetch(single)) return;
      if (!fetch(index)) continue;
      for (const std::string& shard : shards_of(cache_.snapshot(commit_) / index)) {
        if (!fetch(shard)) fail("{} lists {}, which the hub does not have", index, shard);
      }
      return;
    }
    fail("it has neither {} nor {}, whole or in shards; weights in other formats are not downloaded",
         kWeightFiles[0].single, kWeightFiles[1].single);
  }

 private:
  // Whether the commit has this file.
  bool fetch(const std::string& name) {
    if (cache_.has(commit_, name)) return true;
    if (cache_.is_absent(commit_, name)) return false;
    const RemoteFile file = remote_.look_up(commit_, name);
    if (!file.exists) {
      // A mirror's bare 404 may mean only that it lacks the file today, and a mark is never looked at again.
      if (file.commit == commit_) cache_.mark_absent(commit_, name);
      return false;
    }
    const FileLock lock(cache_.lock_file(file.etag));
    const Path blob = cache_.blob(file.etag);
    if (!fs::exists(blob) || static_cast<int64_t>(fs::file_size(blob)) != file.size) {
      PartialBlob partial(blob);
      require_space(file, partial);
      remote_.download(file, partial);
    }
    cache_.link(commit_, name, file.etag);
    return true;
  }

  void require_space(const RemoteFile& file, const PartialBlob& partial) const {
    const Path folder = cache_.blob(file.etag).parent_path();
    const fs::space_info space = fs::space(folder);
    const int64_t wanted = file.size - partial.size();
    // Some network file systems report no capacity at all.
    if (space.capacity > 0 && std::cmp_greater(wanted, space.available)) {
      fail("{} needs {}, but {} has {} free; make room, or set HF_HOME to another disk", file.name,
           format_bytes(wanted), folder.string(), format_bytes(static_cast<int64_t>(space.available)));
    }
  }

  RemoteModel& remote_;
  const ModelCache& cache_;
  std::string commit_;
};

Path update(RemoteModel& remote, const ModelCache& cache, const std::string& revision, ModelFiles files) {
  // Every file then comes from this one commit, even if the branch moves meanwhile.
  const std::string commit = is_commit(revision) ? revision : remote.look_up(revision, kConfigFile).commit;
  if (commit.empty()) remote.fail_not_found();
  Fetcher fetcher(remote, cache, commit);
  fetcher.fetch_small_files();
  if (files == ModelFiles::kAll) fetcher.fetch_weights();
  cache.set_commit(commit);  // last, so that an older, complete snapshot serves until this one is whole
  return cache.snapshot(commit);
}

Path update_or_use_cache(const std::string& model, const ModelId& id, ModelFiles files,
                         const HubSettings& settings) {
  const ModelCache cache(settings.cache, id);
  const auto missing = first_missing(cache, files);
  if (settings.offline) {
    if (!missing) return use_unchecked(model, cache);
    fail("{}: no such folder, HF_HUB_OFFLINE is set, and the cache in {} has no {}", model,
         settings.cache.string(), *missing);
  }
  try {
    RemoteModel remote(settings, id);
    remote.set_patient(missing.has_value());
    return update(remote, cache, id.revision, files);
  } catch (const Error& error) {
    if (missing && dynamic_cast<const NetworkError*>(&error) != nullptr)
      fail("{}: no such folder or complete cached copy, and {}", model, error.what());
    if (missing) fail("{}: {}", model, error.what());
    warn("{}: using the cached copy (commit {:.7}): {}", model, cache.commit().value(), error.what());
    return use_unchecked(model, cache);
  }
}

ModelId id_of(const std::string& model) {
  if (const auto id = parse_model_id(model)) return *id;
  const bool printable = std::none_of(model.begin(), model.end(), [](unsigned char c) { return c < ' '; });
  fail("{}: no such folder, and not a Hugging Face id (owner/name or owner/name@revision)",
       printable && !model.empty() ? model : fmt::format("{:?}", model));
}

}  // namespace

Path locate_model(const std::string& model, ModelFiles files) {
  std::error_code error;
  const fs::file_status status = fs::status(model, error);
  if (fs::is_directory(status)) return model;
  if (fs::exists(status)) fail("{}: expected a model's folder, found a file", model);
  if (error == std::errc::permission_denied) fail("{}: cannot open: {}", model, error.message());

  // "models/lama", beside a folder called models, is far likelier a slip than somebody's model on the hub.
  const ModelId id = id_of(model);
  if (model.find('@') == std::string::npos && fs::is_directory(id.owner, error))
    fail("{0}: no such folder; for the Hugging Face model of that name, write {0}@main", model);
  return download_model(model, files, HubSettings::from_environment());
}

Path download_model(const std::string& id, ModelFiles files, const HubSettings& settings) {
  try {
    return update_or_use_cache(id, id_of(id), files, settings);
  } catch (const fs::filesystem_error& error) {
    const Path& path = error.path2().empty() ? error.path1() : error.path2();
    fail("{}: cannot use the cache: {}", path.string(), error.code().message());
  }
}

}  // namespace temper
