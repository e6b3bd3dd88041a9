#include "models/language/files/config_file.h"

#include "base/json.h"
#include "models/language/files/meta_checkpoint.h"

namespace temper {

Path config_file(const Path& folder) {
  std::error_code ignored;
  const auto holds = [&](const char* name) { return exists(symlink_status(folder / name, ignored)); };
  return folder / (holds(kMetaParamsFile) && !holds("config.json") ? kMetaParamsFile : "config.json");
}

DecoderConfig read_decoder_config(const Path& file) {
  if (file.filename() == kMetaParamsFile) return read_meta_params(file);
  return parse_decoder_config(read_json_object(file), file.string());
}

std::optional<int64_t> stated_context(const Path& file) {
  if (!std::filesystem::exists(file)) return std::nullopt;
  if (file.filename() == kMetaParamsFile) return read_meta_params(file).context;
  const Json json = text_config_of(read_json_object(file), file.string());
  const JsonFields fields(json, file.string());
  if (fields.find("max_position_embeddings") == nullptr) return std::nullopt;
  return fields.count("max_position_embeddings");
}

}  // namespace temper
