// Z-Image's text encoder: the decoder's own layers, all but the last.

#include "base/error.h"
#include "base/json.h"
#include "base/json_fields.h"
#include "checkpoints/module_weights.h"
#include "formats/checkpoint.h"
#include "models/encoders/text_encoder.h"
#include "models/language/config_reader.h"

namespace temper {
namespace {

DecoderConfig read_qwen3_config(const Path& file, int64_t length) {
  Json json = read_json_object(file);
  const JsonFields fields(json, file.string());
  fields.require("model_type", "qwen3");
  fields.require("is_causal", true);
  if (fields.find("architectures") == nullptr || json["architectures"] == Json::array({"Qwen3Model"}))
    json["architectures"] = Json::array({"Qwen3ForCausalLM"});
  fields.require("architectures", Json::array({"Qwen3ForCausalLM"}));
  DecoderConfig config = parse_decoder_config(json, file.string());
  if (config.rope.long_rope) fail("{}: LongRoPE is not supported in a text encoder", file);
  if (length > config.context)
    fail("{}: prompts of {} tokens are longer than its context of {}", file, length, config.context);
  return config;
}

}  // namespace

TextEncoder open_qwen3_encoder(const Path& folder, int64_t length) {
  const DecoderConfig config = read_qwen3_config(folder / "config.json", length);
  TextEncoder encoder{.folder = folder, .layers = layers_of(config)};
  const std::string embedding = std::string(kEmbeddingModule) + ".weight";
  TensorMap stored = read_checkpoint(folder);
  // Qwen3Model's names lack the prefix of Qwen3ForCausalLM's, whose head has no use here.
  const std::string prefix = stored.contains(embedding) ? "" : "model.";
  stored.erase(std::string(kHeadModule) + ".weight");
  for (auto& [name, tensor] : stored) encoder.tensors.emplace(prefix + name, std::move(tensor));

  const auto weights = stored_weights(encoder.tensors, folder);
  encoder.token_table = weights->take(embedding, {config.vocabulary, config.width});
  weights->take(std::string(kFinalNormModule) + ".weight", {config.width});
  check_modules(*weights, modules_of(blocks_of(encoder.layers)));
  encoder.layers.pop_back();
  return encoder;
}

}  // namespace temper
