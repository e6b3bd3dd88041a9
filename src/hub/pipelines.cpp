#include "hub/pipelines.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "hub/fetcher.h"
#include "text/files/file_names.h"

namespace temper {
namespace {

using PartKind = PipelinePart::Kind;

constexpr const char* kWantedLayout =
    "a folder or Hugging Face id in diffusers' layout, with model_index.json; single-file checkpoints do not "
    "load";
// CLIP's tokenizer is published as a vocabulary and its merges.
TokenizerFiles tokenizer_files(const PipelinePart& part) {
  return {part.folder + "/",
          {kSpecialTokensFile, kTemplateFile, kProcessorTemplateFile},
          {std::vector{"vocab.json", "merges.txt"}}};
}

std::string settings_file(const PipelinePart& part) {
  if (part.kind == PartKind::kScheduler) return part.folder + "/scheduler_config.json";
  return part.folder + (part.kind == PartKind::kTokenizer ? "/tokenizer_config.json" : "/config.json");
}

// Empty unless the part has weights, and they are wanted.
std::span<const WeightFiles> weight_forms(const PipelinePart& part, ModelFiles files) {
  if (files != ModelFiles::kAll) return {};
  if (part.kind == PartKind::kTransformersModel) return kWeightFiles;
  if (part.kind == PartKind::kDiffusersModel) return kDiffusersWeightFiles;
  return {};
}

std::optional<std::string> lack_of_part(const PipelinePart& part, const ModelCache& cache,
                                        const std::string& commit, ModelFiles files) {
  std::vector<std::string> needed, optional;
  if (const auto forms = weight_forms(part, files); !forms.empty())
    needed = cached_weight_files(cache, commit, part.folder + "/", forms);
  needed.push_back(settings_file(part));
  if (part.kind == PartKind::kTokenizer) tokenizer_files(part).list(cache, commit, needed, optional);
  return first_lack(cache, commit, needed, optional);
}

// The commit that `revision` stands for now, found by asking for `file`. Every file then comes from that one
// commit, even if the branch moves meanwhile.
std::string current_commit(RemoteModel& remote, const std::string& revision, const std::string& file) {
  std::string commit = is_commit(revision) ? revision : remote.look_up(revision, file).commit;
  if (commit.empty()) remote.fail_not_found();
  return commit;
}

Path update_pipeline(RemoteModel& remote, const ModelCache& cache, const std::string& revision,
                     ModelFiles files, const PartsOfIndex& parts_of) {
  const std::string commit = current_commit(remote, revision, kPipelineIndexFile);
  Fetcher fetcher(remote, cache, commit);
  if (!fetcher.fetch(kPipelineIndexFile)) fail("expected {}", kWantedLayout);
  const std::vector<PipelinePart> parts = parts_of(cache.snapshot(commit) / kPipelineIndexFile);
  // All small files come first, so that the lack of one shows before tens of gigabytes have come.
  for (const PipelinePart& part : parts) {
    if (!fetcher.fetch(settings_file(part))) fail("it has no {}", settings_file(part));
    if (part.kind != PartKind::kTokenizer) continue;
    if (const auto lacked = fetcher.fetch_tokenizer(tokenizer_files(part)))
      fail("it has neither {}/{} nor {}", part.folder, kTokenizerFile, *lacked);
  }
  for (const PipelinePart& part : parts) {
    const auto forms = weight_forms(part, files);
    if (!forms.empty() && !fetcher.fetch_weights(part.folder + "/", forms))
      fail("it has no {}/{}, whole or in shards", part.folder, forms.front().single);
  }
  cache.set_commit(commit);
  return cache.snapshot(commit);
}

// A mirror may refuse a file that it lacks. If it refuses a language model's first file too, that is the
// error.
bool hub_has_index(RemoteModel& remote, const std::string& revision) {
  try {
    return remote.look_up(revision, kPipelineIndexFile).exists;
  } catch (const NetworkError&) {
    throw;
  } catch (const Error&) {
    remote.look_up(revision, "config.json");
    return false;
  }
}

// Whether `path` stays inside a snapshot.
bool is_repository_path(const std::string& path) {
  const std::string parts = "/" + path + "/";
  return !contains(parts, "//") && !contains(parts, "/./") && !contains(parts, "/../") &&
         std::ranges::none_of(path, [](unsigned char c) { return c < ' ' || c == '\\'; });
}

}  // namespace

bool has_pipeline_index(const std::string& model) {
  // In a folder that may not be entered, and which therefore has no ".", every name counts as present.
  if (path_exists(model))
    return path_exists(Path(model) / ".") && is_present(Path(model) / kPipelineIndexFile);
  const std::optional<ModelId> id = parse_model_id(model);
  if (!id || !id->gguf.empty() || model.ends_with(".gguf") || is_mistyped_path(model, *id)) return false;

  std::optional<bool> found;
  const auto ask_cache = [&](const ModelCache& cache, const std::string& commit) {
    if (has_cached_tokenizer(cache, commit) || cache.only_gguf(commit)) found = false;
    if (cache.has(commit, kPipelineIndexFile)) found = true;
    return found ? std::nullopt : std::optional<std::string>("no tokenizer.json or model_index.json");
  };
  const auto ask_hub = [&](RemoteModel& remote, const ModelCache& /*cache*/) {
    remote.set_quiet();
    if (!found) found = hub_has_index(remote, id->revision);
    return Path();
  };
  update_or_use_cache(model, *id, HubSettings::from_environment(),
                      {ask_cache, ask_hub, [](const ModelCache&, const std::string&) { return Path(); }});
  return found.value_or(false);
}

Path locate_pipeline(const std::string& model, ModelFiles files, const PartsOfIndex& parts_of) {
  if (is_local(model)) {
    if (!has_pipeline_index(model)) fail("{}: expected {}", model, kWantedLayout);
    return model;
  }
  if (model.ends_with(".safetensors") || model.ends_with(".gguf"))
    fail("{}: expected {}", model, kWantedLayout);
  const ModelId id = id_of(model);
  if (!id.gguf.empty()) fail("{}: expected {}", model, kWantedLayout);
  refuse_mistyped_path(model, id);

  const auto missing = [&](const ModelCache& cache, const std::string& commit) -> std::optional<std::string> {
    if (auto lack = lack_of(cache, commit, kPipelineIndexFile)) return lack;
    for (const PipelinePart& part : parts_of(cache.snapshot(commit) / kPipelineIndexFile)) {
      if (auto lack = lack_of_part(part, cache, commit, files)) return lack;
    }
    return std::nullopt;
  };
  const auto update = [&](RemoteModel& remote, const ModelCache& cache) {
    return update_pipeline(remote, cache, id.revision, files, parts_of);
  };
  return update_or_use_cache(model, id, HubSettings::from_environment(),
                             {missing, update, &ModelCache::snapshot});
}

Path locate_file(const std::string& name) {
  if (is_folder(name)) fail("{}: expected a file, found a folder", name);
  if (is_local(name)) return name;

  const size_t slash = name.find('/', name.find('/') + 1);
  const std::string repository = name.substr(0, slash);
  const std::string file = slash == std::string::npos ? "" : name.substr(slash + 1);
  const std::optional<ModelId> id = parse_model_id(repository);
  if (!id || !id->gguf.empty() || !is_repository_path(file))
    fail(ErrorCode::kNotFound, "{:?}: no such file, and not one on the Hugging Face hub (owner/name/FILE)",
         name);
  if (is_mistyped_path(repository, *id))
    fail(ErrorCode::kNotFound, "{}: no such file; for the one on the Hugging Face hub, write {}@main/{}",
         name, repository, file);

  const auto missing = [&](const ModelCache& cache, const std::string& commit) {
    return lack_of(cache, commit, file);
  };
  const auto update = [&](RemoteModel& remote, const ModelCache& cache) {
    const std::string commit = current_commit(remote, id->revision, file);
    if (!Fetcher(remote, cache, commit).fetch(file))
      fail(ErrorCode::kNotFound, "{} has no such file on the hub", repository);
    cache.set_commit(commit);
    return cache.snapshot(commit);
  };
  return update_or_use_cache(name, *id, HubSettings::from_environment(),
                             {missing, update, &ModelCache::snapshot}) /
         file;
}

}  // namespace temper
