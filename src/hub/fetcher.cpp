#include "hub/fetcher.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/integers.h"
#include "base/log.h"
#include "base/quote.h"
#include "text/files/file_names.h"

namespace temper {

bool Fetcher::fetch(const std::string& name) {
  const bool cached = cache_.has(commit_, name);
  const bool sound = cached && !cache_.damage(commit_, name);
  // The hub is asked for the size of a blob that the cache alone cannot vouch for.
  if (const auto etag = cache_.etag_of(commit_, name); sound && (!etag || cache_.blobs().has_passed(*etag)))
    return true;
  if (!cached && cache_.is_absent(commit_, name)) return false;
  const RemoteFile file = remote_.look_up(commit_, name);
  if (!file.exists) {
    if (cached && !sound)
      fail("the cache has {}, and the hub has none", lack_of(cache_, commit_, name).value());
    // A mirror's bare 404 may mean only that it lacks the file today, and a mark is never looked at again.
    if (!cached && file.commit == commit_) cache_.mark_absent(commit_, name);
    if (!cached && file.commit != commit_) cache_.mark_not_served(commit_, name);
    return cached;
  }
  // Two servers may give one file different ETags.
  if (sound && std::cmp_equal(fs::file_size(cache_.snapshot(commit_) / name), file.size) &&
      cache_.etag_of(commit_, name) != file.etag) {
    return true;
  }
  const auto lock = cache_.blobs().lock(file.etag);
  download(file);
  cache_.link(commit_, name, file.etag);
  return true;
}

bool Fetcher::has_sound_blob(const RemoteFile& file) const {
  constexpr int64_t kMaxEditedFile = 16 * kMiB;
  if (!fs::exists(cache_.blobs().path(file.etag))) return false;
  const std::optional<std::string> damage = cache_.blobs().damage(file);
  if (!damage) return true;
  // People do edit a cached config.json or template.
  const bool text = file.name.ends_with(".json") || file.name.ends_with(".jinja");
  const std::string copy = text && file.size <= kMaxEditedFile ? cache_.keep_copy(file.etag).string() : "";
  warn("the cached {} is damaged or was edited ({}); fetching it again{}", file.name, *damage,
       copy.empty() ? "" : ", and keeping what it held as " + copy);
  return false;
}

void Fetcher::download(const RemoteFile& file) {
  // Only the first attempt takes over a leftover, or two machines would take turns at it for ever.
  for (auto start = PartialBlob::Start::kFromLeftover; !has_sound_blob(file);
       start = PartialBlob::Start::kEmpty) {
    try {
      PartialBlob partial(cache_.blobs().path(file.etag), file, start);
      require_space(file, partial);
      remote_.download(file, partial);
      cache_.blobs().mark_passed(file.etag);
      return;
    } catch (const PartialBlob::TakenOver&) {
      inform("another program is downloading {} too", file.name);
    }
  }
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

void TokenizerFiles::list(const ModelCache& cache, const std::string& commit,
                          std::vector<std::string>& needed, std::vector<std::string>& if_there) const {
  for (const char* file : optional) if_there.push_back(folder + file);
  const auto begun = std::ranges::find_if(
      substitutes, [&](const auto& set) { return cache.has(commit, folder + set.front()); });
  if (cache.has(commit, folder + kTokenizerFile) || begun == substitutes.end())
    return needed.push_back(folder + kTokenizerFile);
  for (const char* file : *begun) needed.push_back(folder + file);
  if_there.push_back(folder + kAddedTokensFile);
}

bool has_cached_tokenizer(const ModelCache& cache, const std::string& commit) {
  return std::ranges::any_of(std::array{kTokenizerFile, kTokenizerModelFile, kTekkenFile},
                             [&](const char* file) { return cache.has(commit, file); });
}

// The tokenizer comes last, since a snapshot that has it counts as complete without the optional files.
std::optional<std::string> Fetcher::fetch_tokenizer(const TokenizerFiles& files) {
  for (const char* file : files.optional) fetch(files.folder + file);
  if (fetch(files.folder + kTokenizerFile)) return std::nullopt;
  std::optional<std::string> lacked;
  for (const std::vector<const char*>& set : files.substitutes) {
    const auto absent =
        std::ranges::find_if_not(set, [&](const char* file) { return fetch(files.folder + file); });
    if (absent == set.end()) {
      fetch(files.folder + kAddedTokensFile);
      return std::nullopt;
    }
    if (!lacked) lacked = files.folder + *absent;
  }
  return lacked;
}

void Fetcher::require_space(const RemoteFile& file, const PartialBlob& partial) const {
  const Path folder = cache_.blobs().path(file.etag).parent_path();
  const fs::space_info space = fs::space(folder);
  const int64_t wanted = file.size - partial.size();
  // Some network file systems report no capacity at all.
  if (space.capacity > 0 && std::cmp_greater(wanted, space.available)) {
    fail("{} needs {}, but {} has {} free; make room, or set HF_HOME to another disk", file.name,
         format_bytes(wanted), folder, format_bytes(static_cast<int64_t>(space.available)));
  }
}

std::optional<std::string> lack_of(const ModelCache& cache, const std::string& commit,
                                   const std::string& file) {
  if (!cache.has(commit, file)) return "no " + file;
  const std::optional<std::string> damage = cache.damage(commit, file);
  return damage ? std::optional(fmt::format("a damaged {} ({})", file, *damage)) : std::nullopt;
}

std::optional<std::string> first_lack(const ModelCache& cache, const std::string& commit,
                                      const std::vector<std::string>& needed,
                                      const std::vector<std::string>& optional) {
  for (const std::string& file : needed) {
    if (auto lack = lack_of(cache, commit, file)) return lack;
  }
  const auto listed = cache.listed_files(commit);
  for (const std::string& file : optional) {
    if (!cache.has(commit, file) && !(listed && listed->contains(file))) continue;
    if (auto lack = lack_of(cache, commit, file)) return lack;
  }
  return std::nullopt;
}

std::vector<std::string> cached_weight_files(const ModelCache& cache, const std::string& commit,
                                             const std::string& folder, std::span<const WeightFiles> forms) {
  for (const auto& [single, index] : forms) {
    if (cache.has(commit, folder + single)) return {folder + single};
    if (!cache.has(commit, folder + index)) continue;
    if (cache.damage(commit, folder + index)) return {folder + index};
    std::vector<std::string> files;
    for (const std::string& shard : shards_of(cache.snapshot(commit) / (folder + index)))
      files.push_back(folder + shard);
    return files;
  }
  return {folder + forms.front().single};
}

Path update_or_use_cache(const std::string& name, const ModelId& id, const HubSettings& settings,
                         const Download& download) try {
  const ModelCache cache(settings.cache, id);
  const std::string commit = cache.commit().value_or("");
  const auto find_lack = [&] { return commit.empty() ? "no copy of it" : download.lack(cache, commit); };
  std::optional<std::string> lack = find_lack();
  if (settings.offline) {
    if (!lack) return download.use_cached(cache, commit);
    fail(ErrorCode::kNotFound,
         "{}: no such folder, HF_HUB_OFFLINE is set, and the cache in {} has {}; run once online, without "
         "HF_HUB_OFFLINE, to fetch it",
         name, settings.cache, *lack);
  }
  try {
    RemoteModel remote(settings, id, /*retries=*/lack.has_value());
    return download.update(remote, cache);
  } catch (const Error& error) {
    if (!lack) lack = find_lack();  // the hub may have shown a blob to be of the wrong size
    if (lack && error.code() == ErrorCode::kNetwork)
      fail(error.code(), "{}: no such folder, the cache has {}, and {}", name, *lack, error.what());
    if (lack) throw_from(name, error);
    warn("{}: using the cached copy (commit {:.7}): {}", name, commit, error.what());
    return download.use_cached(cache, commit);
  }
} catch (const fs::filesystem_error& error) {
  const Path& path = error.path2().empty() ? error.path1() : error.path2();
  fail("{}: cannot use the cache: {}", path, error.code().message());
}

bool is_local(const std::string& name) {
  std::error_code error;
  const bool exists = fs::exists(name, error);
  if (error == std::errc::permission_denied) fail("{}: cannot open: {}", name, error.message());
  return exists;
}

ModelId id_of(const std::string& model) {
  if (const auto id = parse_model_id(model)) return *id;
  const bool printable = std::ranges::none_of(model, [](unsigned char c) { return c < ' '; });
  fail(ErrorCode::kNotFound,
       "{}: no such folder, and not a Hugging Face id (owner/name or owner/name@revision)",
       printable && !model.empty() ? model : quote(model));
}

bool is_mistyped_path(const std::string& model, const ModelId& id) {
  return model.find('@') == std::string::npos && is_folder(id.owner);
}

void refuse_mistyped_path(const std::string& model, const ModelId& id) {
  if (!is_mistyped_path(model, id)) return;
  fail(ErrorCode::kNotFound, "{0}: no such folder; for the Hugging Face model of that name, write {0}@main",
       model);
}

}  // namespace temper
