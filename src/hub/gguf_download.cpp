#include "hub/gguf_download.h"

#include <algorithm>
#include <cctype>
#include <vector>

#include <fmt/ranges.h>

#include "base/error.h"
#include "base/integers.h"
#include "base/strings.h"
#include "formats/gguf/gguf.h"

namespace temper {
namespace {

namespace fs = std::filesystem;

// "F16" is not the end of "model-BF16.gguf", nor "Q4_K" of "model-Q4_K_M.gguf".
bool has_quantization(const std::string& file, const std::string& wanted) {
  const size_t ending =
      std::string_view(gguf_parts(file).size() > 1 ? "-00001-of-00003.gguf" : ".gguf").size();
  const std::string stem = "-" + ascii_lower(file.substr(0, file.size() - ending));
  return stem.ends_with(ascii_lower(wanted)) && stem.size() > wanted.size() &&
         std::isalnum(static_cast<unsigned char>(stem[stem.size() - wanted.size() - 1])) == 0;
}

// A header does not state its length: a later part's is a few KiB, and one with a vocabulary several MiB.
void check_remote_header(RemoteModel& remote, const RemoteFile& file, const GgufCheck& check) {
  std::string start;
  for (int64_t count = 64 * kKiB;; count *= 4) {
    remote.read_start(file, std::min(count, file.size), start);
    if (check_gguf_header(file.name, start, file.size, check)) return;
  }
}

}  // namespace

std::vector<std::string> gguf_files_matching(const std::vector<std::string>& files,
                                             const std::string& wanted) {
  const Path named = gguf_parts(wanted).front();
  std::vector<std::string> matching;
  std::ranges::copy_if(files, std::back_inserter(matching), [&](const std::string& file) {
    return names_gguf_model(file) && (wanted.empty() || named == file || named == Path(file).filename() ||
                                      has_quantization(Path(file).filename(), wanted));
  });
  const auto in_subfolder = [](const std::string& file) { return Path(file).has_parent_path(); };
  if (!wanted.empty() && !std::ranges::all_of(matching, in_subfolder)) std::erase_if(matching, in_subfolder);
  return matching;
}

std::string choose_gguf_file(const std::vector<std::string>& files, const ModelId& id) {
  std::vector<std::string> choices = gguf_files_matching(files, id.gguf);
  const size_t count = choices.size();
  if (count == 1) return choices[0];
  if (count == 0) choices = gguf_files_matching(files, "");
  if (choices.empty()) fail("it has no GGUF model");
  if (choices.size() > 30) {
    choices.resize(30);
    choices.emplace_back("...");
  }
  if (id.gguf.empty()) {
    fail("its weights are {0} GGUF files; write {1}/{2}:QUANTISATION or {1}/{2}:FILE, for one of {3}", count,
         id.owner, id.name, fmt::join(choices, ", "));
  }
  fail("{} matches {} of its GGUF files; name one of {}", id.gguf, count, fmt::join(choices, ", "));
}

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
