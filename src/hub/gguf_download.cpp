#include "hub/gguf_download.h"

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "base/integers.h"
#include "formats/gguf/gguf.h"
#include "hub/gguf_choice.h"

namespace temper {
namespace {

namespace fs = std::filesystem;

// A header does not state its length: a later part's is a few KiB, and one with a vocabulary several MiB.
void check_remote_header(RemoteModel& remote, const RemoteFile& file, const GgufCheck& check) {
  std::string start;
  for (int64_t count = 64 * kKiB;; count *= 4) {
    remote.read_start(file, std::min(count, file.size), start);
    if (check_gguf_header(file.name, start, file.size, check)) return;
  }
}

}  // namespace

std::optional<std::string> cached_gguf(const ModelCache& cache, const std::string& commit,
                                       const std::string& wanted) {
  const Path snapshot = cache.snapshot(commit);
  if (!fs::is_directory(snapshot)) return std::nullopt;
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(snapshot))
    names.push_back(entry.path().lexically_relative(snapshot));
  names = gguf_files_matching(names, wanted);
  return names.size() == 1 ? std::optional(names[0]) : std::nullopt;
}

std::optional<std::string> gguf_lack(const ModelCache& cache, const std::string& commit,
                                     const std::string& wanted) {
  const std::optional<std::string> file = cached_gguf(cache, commit, wanted);
  if (!file) return "no " + wanted;
  for (const Path& part : gguf_parts(*file)) {
    if (!cache.has(commit, part)) return fmt::format("no {} (it lacks {})", wanted, part.string());
    if (auto lack = lack_of(cache, commit, part)) return lack;
  }
  return std::nullopt;
}

Path fetch_gguf(RemoteModel& remote, const ModelCache& cache, const std::string& commit,
                const std::string& file, const GgufCheck& check) {
  const std::vector<Path> parts = gguf_parts(file);
  const auto require = [](bool exists, const Path& part) {
    if (!exists) fail("the hub does not have {}", part.string());
  };
  for (const Path& part : parts) {
    if (!check || cache.has(commit, part)) continue;
    const RemoteFile found = remote.look_up(commit, part);
    require(found.exists, part);
    // Only the first part says what the model is.
    if (!fs::exists(cache.blobs().path(found.etag)))
      check_remote_header(remote, found, part == parts.front() ? check : GgufCheck());
  }
  Fetcher fetcher(remote, cache, commit);
  for (const Path& part : parts) require(fetcher.fetch(part), part);
  cache.set_commit(commit);
  return cache.snapshot(commit) / file;
}

}  // namespace temper
