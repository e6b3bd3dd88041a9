#include "hub/hub.h"

#include <fmt/ranges.h>

#include <array>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "formats/gguf.h"
#include "hub/fetcher.h"
#include "hub/gguf_choice.h"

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
constexpr const char* kIsImageModel = "this is an image model, for `temper image` and `temper train`";

// The cached GGUF file that `id` chooses, if all its parts are there.
std::optional<Path> cached_gguf(const ModelCache& cache, const ModelId& id) {
  const std::optional<std::string> commit = cache.commit();
  if (!commit) return std::nullopt;
  std::vector<std::string> names;
  for (const Path& file : gguf_models_in(cache.snapshot(*commit))) names.push_back(file.filename());
  names = gguf_files_matching(names, id.gguf);
  if (names.size() != 1) return std::nullopt;
  for (const Path& part : gguf_parts(names[0])) {
    if (!cache.has(*commit, part)) return std::nullopt;
  }
  return cache.snapshot(*commit) / names[0];
}

std::optional<std::string> first_missing(const ModelCache& cache, const std::string& commit,
                                         const ModelId& id, ModelFiles files) {
  if (!id.gguf.empty()) return cached_gguf(cache, id) ? std::nullopt : std::optional(id.gguf);
  std::vector<std::string> needed{cache.has(commit, kTokenizerModelFile) ? kTokenizerModelFile
                                                                         : kTokenizerFile};
  if (files == ModelFiles::kAll) {
    needed.emplace_back(kConfigFile);
    const auto weights = cached_weight_files(cache, commit, "", kWeightFiles);
    needed.insert(needed.end(), weights.begin(), weights.end());
  }
  for (const std::string& file : needed) {
    if (!cache.has(commit, file)) return file;
  }
  return std::nullopt;
}

// Another program may have cached only some of the files that set stop tokens and the chat template.
Path use_unchecked(const std::string& model, const ModelId& id, const ModelCache& cache,
                   const std::string& commit) {
  if (!id.gguf.empty()) return cached_gguf(cache, id).value();
  std::vector<std::string> unknown;
  for (const char* file : kSmallFiles) {
    if (!cache.has(commit, file) && !cache.is_absent(commit, file)) unknown.emplace_back(file);
  }
  if (!unknown.empty())
    warn("{}: going on without {}, which the model may have but the cache does not", model,
         fmt::join(unknown, ", "));
  return cache.snapshot(commit);
}

// The tokenizer is in the file, so the whole of it comes whatever is wanted.
Path update_gguf(RemoteModel& remote, const ModelCache& cache, const ModelId& id) {
  if (const auto cached = cached_gguf(cache, id); cached && is_commit(id.revision)) return *cached;
  const RemoteListing listing = remote.list(id.revision);
  const std::string file = choose_gguf_file(listing.files, id.gguf);
  Fetcher fetcher(remote, cache, listing.commit);
  for (const Path& part : gguf_parts(file)) {
    if (!fetcher.fetch(part)) fail("the hub does not have {}", part.string());
  }
  cache.set_commit(listing.commit);
  return cache.snapshot(listing.commit) / file;
}

Path update_files(RemoteModel& remote, const ModelCache& cache, const std::string& revision,
                  ModelFiles files) {
  const std::string commit = current_commit(remote, revision, kConfigFile);
  Fetcher fetcher(remote, cache, commit);
  bool any = false;
  for (const char* file : kSmallFiles) any |= fetcher.fetch(file);
  if (!cache.has(commit, kTokenizerFile) && fetcher.fetch(kTokenizerModelFile)) {
    any = true;
    fetcher.fetch(kAddedTokensFile);
  }
  if (!any && fetcher.fetch(kPipelineIndexFile)) throw Error(kIsImageModel);
  if (!any) remote.fail_not_found();
  if (files == ModelFiles::kAll && !fetcher.fetch_weights("", kWeightFiles)) {
    fail(
        "it has neither {} nor {}, whole or in shards; for a GGUF file, write owner/name:Q4_K_M or "
        "owner/name:FILE.gguf",
        kWeightFiles[0].single, kWeightFiles[1].single);
  }
  cache.set_commit(commit);  // last, so that an older, complete snapshot serves until this one is whole
  return cache.snapshot(commit);
}

}  // namespace

Path locate_model(const std::string& model, ModelFiles files) {
  std::error_code error;
  const fs::file_status status = fs::status(model, error);
  if (std::error_code ignored; fs::exists(Path(model) / kPipelineIndexFile, ignored) &&
                               !fs::exists(Path(model) / kConfigFile, ignored))
    fail("{}: {}", model, kIsImageModel);
  if (fs::is_directory(status) || is_gguf_file(model)) return model;
  if (fs::exists(status) && model.ends_with(".safetensors"))
    fail(
        "{}: expected a model's folder, as Transformers or diffusers saves it; single-file checkpoints do "
        "not load",
        model);
  if (fs::exists(status)) fail("{}: expected a model's folder, found a file that is not GGUF", model);
  if (error == std::errc::permission_denied) fail("{}: cannot open: {}", model, error.message());
  if (model.ends_with(".gguf") && model.find(':') == std::string::npos)
    fail("{}: no such file; for one on the Hugging Face hub, write owner/name:FILE.gguf", model);

  if (is_mistyped_path(model, id_of(model)))
    fail("{0}: no such folder; for the Hugging Face model of that name, write {0}@main", model);
  return download_model(model, files, HubSettings::from_environment());
}

Path download_model(const std::string& id, ModelFiles files, const HubSettings& settings) {
  const ModelId parsed = id_of(id);
  const auto missing = [&](const ModelCache& cache, const std::string& commit) {
    return first_missing(cache, commit, parsed, files);
  };
  const auto update = [&](RemoteModel& remote, const ModelCache& cache) {
    return parsed.gguf.empty() ? update_files(remote, cache, parsed.revision, files)
                               : update_gguf(remote, cache, parsed);
  };
  const auto use_cached = [&](const ModelCache& cache, const std::string& commit) {
    return use_unchecked(id, parsed, cache, commit);
  };
  return update_or_use_cache(id, parsed, settings, {missing, update, use_cached});
}

}  // namespace temper
