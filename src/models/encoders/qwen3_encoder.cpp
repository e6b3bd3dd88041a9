// Z-Image's text encoder: the decoder's own layers, all but the last.

#include "base/error.h"
#include "base/json.h"
#include "base/json_fields.h"
#include "formats/checkpoint.h"
#include "models/encoders/text_encoder.h"
#include "models/language/decoder.h"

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
  if (config.rope.long_rope) fail("{}: LongRoPE is not supported in a text encoder", file.string());
  if (length > config.context)
    fail("{}: prompts of {} tokens are longer than its context of {}", file.string(), length, config.context);
  return config;
}

class Qwen3Encoder final : public TextEncoder {
 public:
  Qwen3Encoder(const Path& folder, int64_t length)
      : TextEncoder(folder), config_(read_qwen3_config(folder / "config.json", length)) {
    const std::string embedding = std::string(kEmbeddingModule) + ".weight";
    TensorMap stored = read_checkpoint(folder);
    // Qwen3Model's names lack the prefix of Qwen3ForCausalLM's, whose head has no use here.
    const std::string prefix = stored.contains(embedding) ? "" : "model.";
    stored.erase(std::string(kHeadModule) + ".weight");
    for (auto& [name, tensor] : stored) tensors_.emplace(prefix + name, std::move(tensor));

    const auto weights = stored_weights(tensors_, folder);
    for (const Module& module : all_modules(config_)) {
      if (module.kind == ModuleKind::kHead) continue;
      weights->take(module.name + ".weight", module.shape());
      if (module.has_bias) weights->take(module.name + ".bias", {module.out});
    }
    weights->finish();
    token_table_ = tensors_.at(embedding);
    layers_ = config_.layers - 1;
  }

 private:
  LayerLoader start(Backend& backend, int64_t longest) const override {
    const auto decoder = std::make_shared<Decoder>(backend, config_);
    decoder->allow_positions(longest);
    const Tensor positions = load_integers(backend, longest, [](int64_t i) { return i; });
    const KeyRanges keys{.begin = load_integers(backend, longest, [](int64_t) { return 0; }),
                         .end = load_integers(backend, longest, [](int64_t i) { return i + 1; }),
                         .window_begin = load_integers(backend, longest, [&](int64_t i) {
                           return config_.window > 0 ? std::max<int64_t>(i + 1 - config_.window, 0) : 0;
                         })};
    return [this, &backend, decoder, positions, keys](int64_t index) -> Layer {
      const auto weights = stored_weights(tensors_, folder_);
      const Placement placement;
      const auto layer = std::make_shared<const DecoderLayer>(
          WeightLoader{backend, *weights, config_, placement}.layer(index));
      return [=](nn::Tape& tape, const Tensor& x) {
        const nn::Columns used{0, x.rows};
        return decoder->through_layer(tape, *layer, index, used.of(positions),
                                      {0, used.of(keys.begin), used.of(keys.end), used.of(keys.window_begin)},
                                      x);
      };
    };
  }

  DecoderConfig config_;
};

}  // namespace

std::unique_ptr<TextEncoder> open_qwen3_encoder(const Path& folder, int64_t length) {
  return std::make_unique<Qwen3Encoder>(folder, length);
}

}  // namespace temper
