#include "models/model_source.h"

#include "base/error.h"
#include "base/log.h"
#include "formats/checkpoint.h"
#include "models/meta_checkpoint.h"

namespace temper {
namespace {

namespace fs = std::filesystem;

bool holds(const Path& folder, const char* file) {
  std::error_code ignored;
  return fs::exists(folder / file, ignored);
}

ModelSource find_base(const std::string& model, ModelFiles files) {
  const Path folder = locate_model(model, files);
  if (folder == model) return {folder, fs::canonical(folder).string()};
  return {folder, model.substr(0, model.find('@')), folder.filename().string()};
}

}  // namespace

ModelSource find_model(const std::string& model, const std::string& adapter, ModelFiles files) {
  if (!holds(model, kAdapterConfigFile)) {
    ModelSource source = find_base(model, files);
    if (!adapter.empty()) source.adapter = adapter;
    return source;
  }
  if (!adapter.empty()) fail("{} has an adapter already: give --adapter together with a base model", model);
  if (holds(model, "config.json") || holds(model, kMetaParamsFile)) {
    inform("{} holds both a model and an adapter, which is applied to it", model);
    return {model, fs::canonical(model).string(), "", model};
  }
  const Adapter settings = read_adapter(model);
  const std::string revision = settings.base_revision.empty() ? "" : "@" + settings.base_revision;
  try {
    ModelSource source = find_base(settings.base_model + revision, files);
    source.adapter = model;
    return source;
  } catch (const Error& error) {
    fail("{}: its base model cannot be had ({}); if it has moved, give it as MODEL with --adapter {}",
         (Path(model) / kAdapterConfigFile).string(), error.what(), model);
  }
}

Blueprint open_blueprint(const ModelSource& source, const DecoderConfig& config) {
  std::optional<Adapter> adapter =
      source.adapter ? std::optional(read_adapter(*source.adapter)) : std::nullopt;
  Blueprint model = config_file(source.folder).filename() == kMetaParamsFile
                        ? meta_blueprint(config, source.folder)
                        : stored_blueprint(config, read_checkpoint(source.folder), source.folder);
  model.adapter = std::move(adapter);
  return model;
}

}  // namespace temper
