// CLIP's text model, whose pooled output FLUX takes.

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "base/json_fields.h"
#include "checkpoints/weights.h"
#include "formats/checkpoint.h"
#include "models/encoders/text_encoder.h"
#include "models/image/lora_names.h"
#include "models/language/decoder_config.h"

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
        layers(fields.count("num_hidden_layers", 12)),
        head_size(width / fields.count("num_attention_heads", 8)),
        end_token(fields.count("eos_token_id", 49407)),
        epsilon(static_cast<float>(fields.positive("layer_norm_eps", 1e-5))) {
    fields.require("model_type", "clip_text_model");
    fields.require("quantization_config", nullptr);
    if (layers > kMaxLayers) fields.reject("num_hidden_layers", fmt::format("at most {}", kMaxLayers));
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

// T is HostTensor in the files, and Tensor on the device.
template <class T>
struct WithBias {
  T weight, bias;
};

template <class T>
struct ClipLayer {
  WithBias<T> attention_norm, q, k, v, attention_out, mlp_norm, up, down;
};

WithBias<Tensor> load_with_bias(Backend& backend, const WithBias<HostTensor>& stored) {
  const bool is_matrix = stored.weight.shape.size() == 2;
  return {is_matrix ? backend.load_weight(stored.weight) : load_vector(backend, stored.weight),
          load_vector(backend, stored.bias)};
}

Tensor clip_norm(nn::Tape& tape, const Tensor& x, const WithBias<Tensor>& norm, float epsilon) {
  Tensor out = tape.like(x);
  tape.run(ops::Modulate{.x = x,
                         .weight = norm.weight,
                         .bias = norm.bias,
                         .out = out,
                         .norm = ops::Norm::kLayer,
                         .epsilon = epsilon});
  return out;
}

Tensor through_clip_layer(nn::Tape& tape, const ClipConfig& config, const ClipLayer<Tensor>& layer,
                          const Tensor& key_begin, const Tensor& key_end, const Tensor& x) {
  const auto linear = [&](const WithBias<Tensor>& module, const Tensor& input, const Tensor& addend = {}) {
    return apply_linear(tape, input, module.weight, module.bias, addend);
  };
  const Tensor normed = clip_norm(tape, x, layer.attention_norm, config.epsilon);
  const ops::Attention attention{
      .q = linear(layer.q, normed),
      .k = linear(layer.k, normed),
      .v = linear(layer.v, normed),
      .key_begin = key_begin.slice_cols(0, x.rows),
      .key_end = key_end.slice_cols(0, x.rows),
      .out = tape.like(x),
      .log_sum_exp = tape.per_token(DType::kF32, config.width / config.head_size, x.rows),
      .head_size = config.head_size,
      .scale = 1 / std::sqrt(static_cast<float>(config.head_size))};
  tape.run(attention);
  const Tensor sum = linear(layer.attention_out, attention.out, x);
  ops::Activate activation = config.activation;
  activation.x = activation.out = linear(layer.up, clip_norm(tape, sum, layer.mlp_norm, config.epsilon));
  tape.run(activation);
  return linear(layer.down, activation.out, sum);
}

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

class ClipTextModel final : public TextEncoder {
 public:
  ClipTextModel(const Path& folder, ClipConfig config, LoraUpdates updates)
      : TextEncoder(folder), config_(std::move(config)) {
    tensors_ = read_checkpoint(folder);
    // Transformers 5 saves the names without this prefix.
    const std::string prefix = tensors_.contains("embeddings.token_embedding.weight") ? "" : "text_model.";
    const auto weights = stored_weights(tensors_, folder);
    const int64_t width = config_.width;
    const auto module = [&](const std::string& name, const std::vector<int64_t>& shape) {
      return WithBias<HostTensor>{
          adapted_weight(weights->take(prefix + name + ".weight", shape), name, updates),
          weights->take(prefix + name + ".bias", {shape[0]})};
    };
    token_table_ = weights->take(prefix + "embeddings.token_embedding.weight", {config_.vocabulary, width});
    position_table_ =
        weights->take(prefix + "embeddings.position_embedding.weight", {config_.positions, width});
    for (int64_t i = 0; i < config_.layers; ++i) {
      const std::string layer = fmt::format("encoder.layers.{}.", i);
      stored_.push_back(
          {module(layer + "layer_norm1", {width}), module(layer + "self_attn.q_proj", {width, width}),
           module(layer + "self_attn.k_proj", {width, width}),
           module(layer + "self_attn.v_proj", {width, width}),
           module(layer + "self_attn.out_proj", {width, width}), module(layer + "layer_norm2", {width}),
           module(layer + "mlp.fc1", {config_.mlp_width, width}),
           module(layer + "mlp.fc2", {width, config_.mlp_width})});
    }
    final_norm_ = module("final_layer_norm", {width});
    weights->finish();
    if (!updates.empty())
      fail("a LoRA adapts {}, which is no projection of CLIP; --skip-text-lora uses the rest",
           to_text(updates.begin()->first));
    layers_ = config_.layers + 1;
  }

 private:
  LayerLoader start(Backend& backend, int64_t longest) const override {
    const Tensor key_begin = load_integers(backend, longest, [](int64_t) { return 0; });
    const Tensor key_end = load_integers(backend, longest, [](int64_t i) { return i + 1; });
    return [this, &backend, key_begin, key_end](int64_t index) -> Layer {
      const auto load = [&](const WithBias<HostTensor>& stored) { return load_with_bias(backend, stored); };
      if (index == config_.layers) {
        return [this, norm = load(final_norm_)](nn::Tape& tape, const Tensor& x) {
          return clip_norm(tape, x, norm, config_.epsilon);
        };
      }
      const auto& [attention_norm, q, k, v, attention_out, mlp_norm, up, down] = stored_[index];
      const ClipLayer<Tensor> layer{load(attention_norm), load(q),        load(k),  load(v),
                                    load(attention_out),  load(mlp_norm), load(up), load(down)};
      return [this, layer, key_begin, key_end](nn::Tape& tape, const Tensor& x) {
        return through_clip_layer(tape, config_, layer, key_begin, key_end, x);
      };
    };
  }

  ClipConfig config_;
  std::vector<ClipLayer<HostTensor>> stored_;
  WithBias<HostTensor> final_norm_;
};

}  // namespace

ClipEncoder open_clip_encoder(const Path& folder, int64_t length, const LoraUpdates& updates) {
  const Json json = read_json_object(folder / "config.json");
  const JsonFields fields(json, (folder / "config.json").string());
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
  return {std::make_unique<ClipTextModel>(folder, config, updates), pooled_row};
}

}  // namespace temper
