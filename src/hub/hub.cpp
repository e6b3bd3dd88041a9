#include "hub/hub.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <vector>

#include "base/error.h"
#include "base/integers.h"
#include "base/log.h"
#include "base/strings.h"
#include "formats/gguf/gguf.h"
#include "hub/fetcher.h"
#include "text/files/file_names.h"

namespace temper {
namespace {

constexpr const char* kConfigFile = "config.json";
// A model need not have these.
constexpr std::array kSettingsFiles{kConfigFile, kGenerationFile, kTokenizerSettingsFile, kSpecialTokensFile,
                                    kTemplateFile};
constexpr const char* kIsImageModel = "this is an image model, for `temper image` and `temper train`";

TokenizerFiles text_files() {
  TokenizerFiles files{
      "", {kSettingsFiles.begin(), kSettingsFiles.end()}, {{kTokenizerModelFile}, {kTekkenFile}}};
  // Few models have these two.
  files.optional.insert(files.optional.end(), {kProcessorTemplateFile, kToolTemplateFile});
  return files;
}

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

// The models (of split ones, the first parts) that have that path or name, or whose names end in that
// quantisation. Those in subfolders count only if none at the top does. An empty `wanted` matches every
// model.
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

// The one file that matches the id. Otherwise an Error lists the choices.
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

// The cached file that `wanted`, a quantisation or a name, chooses.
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

// What the cache lacks of that model, for Download::lack.
std::optional<std::string> gguf_lack(const ModelCache& cache, const std::string& commit,
                                     const std::string& wanted) {
  const std::optional<std::string> file = cached_gguf(cache, commit, wanted);
  if (!file) return "no " + wanted;
  for (const Path& part : gguf_parts(*file)) {
    if (!cache.has(commit, part)) return fmt::format("no {} (it lacks {})", wanted, part);
    if (auto lack = lack_of(cache, commit, part)) return lack;
  }
  return std::nullopt;
}

// Fetches every part of `file`, once all their headers have passed, and gives its path. The tokenizer is in
// it, so all of it comes whatever is wanted.
Path fetch_gguf(RemoteModel& remote, const ModelCache& cache, const std::string& commit,
                const std::string& file, const GgufCheck& check) {
  const std::vector<Path> parts = gguf_parts(file);
  const auto require = [](bool exists, const Path& part) {
    if (!exists) fail("the hub does not have {}", part);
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

// The quantisation or file that `id` stands for, if its weights are known to be GGUF.
std::optional<std::string> gguf_wanted(const ModelCache& cache, const std::string& commit, const ModelId& id,
                                       ModelFiles files) {
  if (!id.gguf.empty()) return id.gguf;
  return files != ModelFiles::kAll && has_cached_tokenizer(cache, commit) ? std::nullopt
                                                                          : cache.only_gguf(commit);
}

std::optional<std::string> model_lack(const ModelCache& cache, const std::string& commit, const ModelId& id,
                                      ModelFiles files) {
  if (const auto wanted = gguf_wanted(cache, commit, id, files)) return gguf_lack(cache, commit, *wanted);
  std::vector<std::string> needed, optional;
  text_files().list(cache, commit, needed, optional);
  if (files == ModelFiles::kAll) {
    needed.emplace_back(kConfigFile);
    const auto weights = cached_weight_files(cache, commit, "", kWeightFiles);
    needed.insert(needed.end(), weights.begin(), weights.end());
  }
  return first_lack(cache, commit, needed, optional);
}

// Another program may have cached only some of the files that set stop tokens and the chat template.
Path use_unchecked(const std::string& model, const ModelId& id, ModelFiles files, const ModelCache& cache,
                   const std::string& commit) {
  if (const auto wanted = gguf_wanted(cache, commit, id, files))
    return cache.snapshot(commit) / cached_gguf(cache, commit, *wanted).value();
  std::vector<std::string> unknown(kSettingsFiles.begin(), kSettingsFiles.end());
  if (cache.has(commit, kTemplateFile)) unknown.emplace_back(kToolTemplateFile);
  std::erase_if(unknown, [&](const std::string& file) {
    return cache.has(commit, file) || cache.is_absent(commit, file) || cache.was_not_served(commit, file);
  });
  if (!unknown.empty() && !cache.listed_files(commit))
    warn("{}: going on without {}, which the model may have but the cache does not", model,
         fmt::join(unknown, ", "));
  return cache.snapshot(commit);
}

Path update_gguf(RemoteModel& remote, const ModelCache& cache, const ModelId& id, const ModelChecks& checks) {
  if (const auto file = is_commit(id.revision) ? cached_gguf(cache, id.revision, id.gguf) : std::nullopt)
    return fetch_gguf(remote, cache, id.revision, *file, checks.gguf);
  const RemoteListing listing = remote.list(id.revision);
  return fetch_gguf(remote, cache, listing.commit, choose_gguf_file(listing.files, id), checks.gguf);
}

// For an id that names no GGUF file: fetches the repository's GGUF model if that is its only weights.
std::optional<Path> update_only_gguf(RemoteModel& remote, const ModelCache& cache, const ModelId& id,
                                     const std::string& revision, const ModelChecks& checks) {
  if (const auto file = is_commit(revision) ? cache.only_gguf(revision) : std::nullopt;
      file && is_plain_path(*file))
    return fetch_gguf(remote, cache, revision, *file, checks.gguf);
  RemoteListing listing;
  try {
    listing = remote.list(revision);
  } catch (const NetworkError&) {
    throw;
  } catch (const Error&) {
    return std::nullopt;  // not every mirror lists files, and the caller has more to say
  }
  const auto is_listed = [&](const WeightFiles& form) {
    return std::ranges::any_of(
        listing.files, [&](const std::string& file) { return file == form.single || file == form.index; });
  };
  if (std::ranges::any_of(kWeightFiles, is_listed) || gguf_files_matching(listing.files, "").empty())
    return std::nullopt;
  const std::string file = choose_gguf_file(listing.files, id);
  inform("{}/{}: its weights are {}", id.owner, id.name, file);
  cache.set_only_gguf(listing.commit, file);
  return fetch_gguf(remote, cache, listing.commit, file, checks.gguf);
}

Path update_files(RemoteModel& remote, const ModelCache& cache, const ModelId& id, ModelFiles files,
                  const ModelChecks& checks) {
  const std::string commit =
      is_commit(id.revision) ? id.revision : remote.look_up(id.revision, kConfigFile).commit;
  if (commit.empty()) {  // a mirror's bare 404
    if (const auto gguf = update_only_gguf(remote, cache, id, id.revision, checks)) return *gguf;
    remote.fail_not_found();
  }
  Fetcher fetcher(remote, cache, commit);
  const bool has_tokenizer = !fetcher.fetch_tokenizer(text_files());
  const bool has_text_files = has_tokenizer || cache.has(commit, kConfigFile);
  if (!has_text_files && fetcher.fetch(kPipelineIndexFile)) throw Error(kIsImageModel);
  const bool weights_wanted = files == ModelFiles::kAll;
  if (weights_wanted && checks.config && cache.has(commit, kConfigFile) &&
      first_lack(cache, commit, cached_weight_files(cache, commit, "", kWeightFiles))) {
    try {
      checks.config(cache.snapshot(commit) / kConfigFile);
    } catch (const Error&) {
      // A GGUF file does not depend on the configuration beside it.
      if (const auto gguf = update_only_gguf(remote, cache, id, commit, checks)) return *gguf;
      throw;
    }
  }
  const bool complete =
      weights_wanted ? has_text_files && fetcher.fetch_weights("", kWeightFiles) : has_tokenizer;
  if (!complete) {
    if (const auto gguf = update_only_gguf(remote, cache, id, commit, checks)) return *gguf;
    if (!has_text_files) {
      if (is_commit(id.revision) && !cache.is_absent(commit, kConfigFile)) remote.fail_not_found();
      fail("it has no {}, tokenizer or GGUF file at its top, so it is no model that Temper loads",
           kConfigFile);
    }
    if (weights_wanted) {
      fail("it has neither {} nor {}, whole or in shards, nor a GGUF file", kWeightFiles[0].single,
           kWeightFiles[1].single);
    }
  }
  cache.set_commit(commit);  // last, so that an older, complete snapshot serves until this one is whole
  return cache.snapshot(commit);
}

}  // namespace

Path locate_model(const std::string& model, ModelFiles files, const ModelChecks& checks) {
  if (path_exists(Path(model) / kPipelineIndexFile) && !path_exists(Path(model) / kConfigFile))
    fail("{}: {}", model, kIsImageModel);
  if (is_folder(model) || is_gguf_file(model)) return model;
  if (is_local(model) && model.ends_with(".safetensors"))
    fail(
        "{}: expected a model's folder, as Transformers or diffusers saves it; single-file checkpoints do "
        "not load",
        model);
  if (is_local(model)) fail("{}: expected a model's folder, found a file that is not GGUF", model);
  if (model.ends_with(".gguf") && model.find(':') == std::string::npos)
    fail(ErrorCode::kNotFound,
         "{}: no such file; for one on the Hugging Face hub, write owner/name:FILE.gguf", model);

  refuse_mistyped_path(model, id_of(model));
  return download_model(model, files, HubSettings::from_environment(), checks);
}

std::string commit_of_cached(const Path& path) {
  TEMPER_ASSERT(path.has_relative_path());
  const bool is_snapshot =
      path.parent_path().filename() == "snapshots" && is_commit(path.filename().string());
  return is_snapshot ? path.filename().string() : commit_of_cached(path.parent_path());
}

Path download_model(const std::string& id, ModelFiles files, const HubSettings& settings,
                    const ModelChecks& checks) {
  const ModelId parsed = id_of(id);
  const auto missing = [&](const ModelCache& cache, const std::string& commit) {
    return model_lack(cache, commit, parsed, files);
  };
  const auto update = [&](RemoteModel& remote, const ModelCache& cache) {
    return parsed.gguf.empty() ? update_files(remote, cache, parsed, files, checks)
                               : update_gguf(remote, cache, parsed, checks);
  };
  const auto use_cached = [&](const ModelCache& cache, const std::string& commit) {
    return use_unchecked(id, parsed, files, cache, commit);
  };
  return update_or_use_cache(id, parsed, settings, {missing, update, use_cached});
}

}  // namespace temper
