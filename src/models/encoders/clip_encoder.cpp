// CLIP's text model, whose pooled output FLUX takes.

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "base/json_fields.h"
#include "checkpoints/module_weights.h"
#include "checkpoints/weights.h"
#include "formats/checkpoint.h"
#include "models/encoders/text_encoder.h"
#include "nn/functional.h"

namespace temper {
namespace {

// The published configurations give this as the id of the last token, which it is not. Transformers then
// pools at the highest id.
constexpr int64_t kClipLegacyEnd = 2;

// Defaults are Transformers'.
struct ClipConfig {
  explicit ClipConfig(const JsonFields& fields)
      : vocabulary(fields.count("vocab_size", 49408)),
        positions(fields.count("max_position_embeddings", 77)),
        width(fields.count("hidden_size", 512)),
        mlp_width(fields.count("intermediate_size", 2048)),
        layers(fields.count("num_hidden_layers", 12, kMaxLayers)),
        head_size(width / fields.count("num_attention_heads", 8)),
        end_token(fields.count("eos_token_id", 49407)),
        epsilon(static_cast<float>(fields.positive("layer_norm_eps", 1e-5))) {
    fields.require("model_type", "clip_text_model");
    fields.require("quantization_config", nullptr);
    if (width % fields.count("num_attention_heads", 8) != 0 || head_size > ops::kMaxHeadSize) {
      fields.reject(
          "num_attention_heads",
          fmt::format("a divisor of hidden_size that leaves heads of at most {}", ops::kMaxHeadSize));
    }
    const std::string name = fields.text("hidden_act", "quick_gelu");
    if (name != "quick_gelu" && name != "gelu") fields.reject("hidden_act", "quick_gelu or gelu");
    activation = name == "gelu" ? ops::Activate{.activation = ops::Activation::kGelu}
                                : ops::Activate{.sharpness = 1.702F};
  }

  int64_t vocabulary, positions, width, mlp_width, layers, head_size, end_token;
  float epsilon;
  ops::Activate activation;  // without its tensors
};

// A block that starts with a LayerNorm. Alone, it is the model's last norm. There is no backward step.
class ClipNorm : public TokenBlock {
 public:
  ClipNorm(ClipConfig config, const std::string& name)
      : config_(std::move(config)), norm_(add_norm({.name = name, .out = config_.width, .has_bias = true})) {}

 protected:
  virtual nn::Var finish(nn::Tape& /*tape*/, const BlockWeights& /*weights*/, const TokenPass& /*pass*/,
                         const nn::Var& /*x*/, const nn::Var& normed) const {
    return normed;
  }

  ClipConfig config_;

 private:
  void train(nn::Tape& tape, const BlockWeights& weights, const TokenPass& pass, Streams& streams,
             nn::Result /*result*/) const final {
    TEMPER_ASSERT(!tape.recording());
    const nn::Var x = streams.front().sum(tape);
    const auto& [weight, bias, scalar] = weights[norm_];
    const nn::Var normed = nn::modulate(
        tape, x, {}, {.weight = weight, .bias = bias, .norm = ops::Norm::kLayer, .epsilon = config_.epsilon});
    streams.front() = {finish(tape, weights, pass, x, normed)};
  }

  NormId norm_;
};

class ClipAttention final : public ClipNorm {
 public:
  ClipAttention(const ClipConfig& config, const ModulePath& in)
      : ClipNorm(config, in.path + "layer_norm1"),
        qkv_(add_linear(in.projections({"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
                                       config.width, config.width))),
        out_(add_linear(in.projections({"self_attn.out_proj"}, config.width, config.width))) {}

 private:
  nn::Var finish(nn::Tape& tape, const BlockWeights& weights, const TokenPass& pass, const nn::Var& x,
                 const nn::Var& normed) const override {
    const auto& parts = weights[qkv_].projections;
    const nn::Var attended = nn::attention(tape, nn::linear(tape, weights[qkv_], normed),
                                           {parts[0].columns, parts[1].columns, parts[2].columns},
                                           {.key_begin = pass.ranges.front().begin,
                                            .key_end = pass.ranges.front().end,
                                            .head_size = config_.head_size,
                                            .scale = 1 / std::sqrt(static_cast<float>(config_.head_size))});
    return nn::linear(tape, weights[out_], attended, x);
  }

  LinearId qkv_, out_;
};

class ClipMlp final : public ClipNorm {
 public:
  ClipMlp(const ClipConfig& config, const ModulePath& in)
      : ClipNorm(config, in.path + "layer_norm2"),
        up_(add_linear(in.projections({"mlp.fc1"}, config.mlp_width, config.width))),
        down_(add_linear(in.projections({"mlp.fc2"}, config.width, config.mlp_width))) {}

 private:
  nn::Var finish(nn::Tape& tape, const BlockWeights& weights, const TokenPass& /*pass*/, const nn::Var& x,
                 const nn::Var& normed) const override {
    ops::Activate activation = config_.activation;
    activation.x = activation.out = nn::linear(tape, weights[up_], normed).value;
    tape.run(activation);
    return nn::linear(tape, weights[down_], {activation.out}, x);
  }

  LinearId up_, down_;
};

// Takes the module's updates out of `updates`. The sum is in f32, since a 16-bit weight would lose much of
// them.
HostTensor adapted_weight(const HostTensor& weight, const std::string& module, LoraUpdates& updates) {
  const std::string name = underscored(module);
  if (!updates.contains(name)) return weight;
  for (auto [each, last] = updates.equal_range(name); each != last; ++each) {
    const std::vector shape{each->second.pair.b.shape[0], each->second.pair.a.shape[1]};
    if (shape != weight.shape)
      fail("a LoRA of CLIP's {} is for the shape {}, not {}", module, shape, weight.shape);
  }
  HostTensor sum = with_updates(weight, updates, name, DType::kF32);
  updates.erase(name);
  return sum;
}

TextEncoder clip_text_model(const Path& folder, const ClipConfig& config, LoraUpdates updates) {
  TextEncoder encoder{folder, read_checkpoint(folder)};
  // Transformers 5 saves the names without this prefix.
  const std::string prefix =
      encoder.tensors.contains("embeddings.token_embedding.weight") ? "" : "text_model.";
  for (int64_t i = 0; i < config.layers; ++i) {
    const ModulePath in{fmt::format("{}encoder.layers.{}.", prefix, i), true};
    encoder.layers.push_back(
        {std::make_shared<ClipAttention>(config, in), std::make_shared<ClipMlp>(config, in)});
  }
  encoder.layers.push_back({std::make_shared<ClipNorm>(config, prefix + "final_layer_norm")});

  const auto weights = stored_weights(encoder.tensors, folder);
  encoder.token_table =
      weights->take(prefix + "embeddings.token_embedding.weight", {config.vocabulary, config.width});
  encoder.position_table =
      weights->take(prefix + "embeddings.position_embedding.weight", {config.positions, config.width});
  check_modules(*weights, modules_of(blocks_of(encoder.layers)));
  for (const Module& module : modules_of(blocks_of(encoder.layers))) {
    HostTensor& weight = encoder.tensors.at(module.name + ".weight");
    weight = adapted_weight(weight, module.name.substr(prefix.size()), updates);
  }
  if (!updates.empty())
    fail("a LoRA adapts {}, which is no projection of CLIP; --skip-text-lora uses the rest",
         to_text(updates.begin()->first));
  return encoder;
}

}  // namespace

ClipEncoder open_clip_encoder(const Path& folder, int64_t length, LoraUpdates updates) {
  const JsonFields fields(folder / "config.json");
  const ClipConfig config(fields);
  if (length > config.positions)
    fields.reject("max_position_embeddings",
                  fmt::format("at least the tokenizer's model_max_length of {}", length));
  const auto pooled_row = [end = config.end_token, source = fields.source()](const TokenIds& ids) -> int64_t {
    const auto found = end == kClipLegacyEnd ? std::max_element(ids.begin(), ids.end())
                                             : std::find(ids.begin(), ids.end(), end);
    if (found == ids.end())
      fail("{}: eos_token_id is {}, with which the tokenizer ends no text", source, end);
    return found - ids.begin();
  };
  return {clip_text_model(folder, config, std::move(updates)), pooled_row};
}

}  // namespace temper
