#include "models/language/files/model_source.h"

#include "base/digest.h"
#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "checkpoints/module_weights.h"
#include "formats/checkpoint.h"
#include "formats/gguf/gguf.h"
#include "models/language/config_reader.h"
#include "models/language/decoder_config.h"
#include "models/language/files/meta_checkpoint.h"
#include "models/language/gguf/gguf_model.h"
#include "models/language/mlx_config.h"
#include "run/run_record.h"

namespace temper {
namespace {

// The GGUF model that a folder with no other weights stands for, or else the folder.
Path model_in(const Path& folder, ModelFiles files) {
  if (has_weights(folder)) return folder;
  const std::vector<Path> models = gguf_models_in(folder);
  if (models.size() == 1) return models[0];
  if (models.empty() || (files != ModelFiles::kAll && path_exists(folder / "tokenizer.json"))) return folder;
  fail("{}: holds {} GGUF models; name one of them, such as {}", folder, models.size(), models[0]);
}

ModelSource find_base(const std::string& model, ModelFiles files) {
  const ModelChecks runnable{read_decoder_config, gguf_family};
  const Path found = locate_model(model, files, files == ModelFiles::kTokenizer ? ModelChecks() : runnable);
  if (found != model) return {found, model.substr(0, model.find('@')), commit_of_cached(found)};
  const Path path = fs::is_directory(found) ? model_in(found, files) : found;
  if (fs::is_directory(path)) return {path, fs::canonical(path).string()};
  // The file keeps its own name, since a split model's parts are found by it and may be links.
  const Path first = gguf_parts(path).front();
  return {first, (fs::canonical(fs::absolute(first).parent_path()) / first.filename()).string()};
}

ModelSpec base_spec(const ModelSource& source, const DecoderConfig& config) {
  if (source.is_gguf()) return gguf_spec(config, source.folder);
  if (config_file(source.folder).filename() == kMetaParamsFile) return meta_spec(config, source.folder);
  return stored_spec(config, read_checkpoint(source.folder), source.folder);
}

// Whether the base's config.json computes as the one that the run has recorded, however it is written.
bool has_recorded_mathematics(const ModelSource& source) {
  const RunRecord& record = *source.record;
  return !record.base.config.is_null() &&
         compute_alike(parse_decoder_config(record.base.config, record.file()),
                       read_decoder_config(config_file(source.folder)));
}

}  // namespace

Path config_file(const Path& folder) {
  const Path usual = folder / "config.json";
  return is_present(folder / kMetaParamsFile) && !is_present(usual) ? folder / kMetaParamsFile : usual;
}

DecoderConfig read_decoder_config(const Path& file) {
  if (file.filename() == kMetaParamsFile) return read_meta_params(file);
  return parse_decoder_config(read_json_object(file), file.string());
}

std::optional<int64_t> stated_context(const Path& file) {
  if (!fs::exists(file)) return std::nullopt;
  if (file.filename() == kMetaParamsFile) return read_meta_params(file).context;
  const Json json = text_config_of(read_json_object(file), file.string());
  const JsonFields fields(json, file.string());
  if (fields.find("max_position_embeddings") == nullptr) return std::nullopt;
  return fields.count("max_position_embeddings");
}

void ModelSource::set_adapter(const std::optional<Path>& adapter_folder) {
  adapter = adapter_folder;
  record = adapter ? read_run_record(*adapter) : nullptr;
}

bool ModelSource::is_gguf() const { return is_gguf_file(folder); }

DecoderConfig ModelSource::config() const {
  DecoderConfig config =
      is_gguf() ? read_gguf_config(folder).decoder : read_decoder_config(config_file(folder));
  if (const auto rows = adapter ? vocabulary_of_adapter(*adapter) : std::nullopt)
    config.stored_vocabulary = std::exchange(config.vocabulary, *rows);
  return config;
}

Json ModelSource::config_json() const {
  return is_gguf() ? read_gguf_config(folder).json : read_json_object(folder / "config.json");
}

std::optional<int64_t> ModelSource::stated_context() const {
  return is_gguf() ? gguf_stated_context(folder) : temper::stated_context(config_file(folder));
}

std::string ModelSource::fingerprint() const {
  return is_gguf() ? gguf_fingerprint(folder)
                   : digest(read_json_object<SortedJson>(config_file(folder)).dump());
}

ModelSource find_model(const std::string& name, const std::string& adapter, ModelFiles files) {
  const Path model = adapter_meant_by(name);
  if (!path_exists(model / kAdapterConfigFile)) {
    ModelSource source = find_base(model, files);
    if (!adapter.empty()) source.set_adapter(adapter_meant_by(adapter));
    return source;
  }
  if (!adapter.empty()) fail("{} has an adapter already: give --adapter together with a base model", name);
  const auto record = read_run_record(model);
  if (path_exists(model / "config.json") || path_exists(model / kMetaParamsFile)) {
    inform("{} holds both a model and an adapter, which is applied to it", model);
    return {model, fs::canonical(model).string(), "", model, true, record};
  }
  const std::string base = base_of_adapter(model);
  try {
    ModelSource source = find_base(base, files);
    source.adapter = model;
    source.base_is_implied = true;
    source.record = record;
    return source;
  } catch (const Error& error) {
    fail("{}: its base model cannot be had ({}); if it has moved, give it as MODEL with --adapter {}",
         model / kAdapterConfigFile, error.what(), model);
  }
}

void expect_trained_base(const ModelSource& source, ModelSpec& model) {
  if (!source.record) return;
  // A GGUF file's configuration is our reading of its keys, which a later release may improve.
  const bool compares = !source.is_gguf() && !has_recorded_mathematics(source);
  expect_base_of(source.record, {source.name, source.base_is_implied, compares ? source.fingerprint() : ""},
                 model.weights);
}

void check_trained_base(const ModelSource& source, const DecoderConfig& config) {
  if (!source.record) return;
  const ModelSpec model = open_model(source, config);
  check_modules(*model.weights, all_modules(model.config));
}

Adapter read_adapter(const Path& folder, const DecoderConfig& config) {
  return is_mlx_adapter(JsonFields(folder / kAdapterConfigFile)) ? read_mlx_adapter(folder, mlx_base(config))
                                                                 : read_adapter(folder);
}

ModelSpec open_model(const ModelSource& source, const DecoderConfig& config) {
  std::optional<Adapter> adapter =
      source.adapter ? std::optional(read_adapter(*source.adapter, config)) : std::nullopt;
  DecoderConfig stored = config;
  if (config.stored_vocabulary > 0) stored.vocabulary = config.stored_vocabulary;
  ModelSpec model = base_spec(source, stored);
  model.adapter = std::move(adapter);
  fit_tables(model, config.vocabulary);
  expect_trained_base(source, model);
  return model;
}

}  // namespace temper
