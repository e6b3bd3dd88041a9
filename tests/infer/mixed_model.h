#pragma once

#include "infer/prompts.h"
#include "infer/text/engine.h"
#include "models/language/dense_layer.h"
#include "models/recurrent_layers.h"
#include "train/small_model.h"

// A small model with recurrent layers, with windowed ones, with both, or with layers that share keys.
namespace temper {

enum class Mixer { kRecurrent, kWindowed, kBoth, kSharedKeys };

// A full and a windowed layer, and then one of each that takes their keys and values, as in Gemma 4.
inline Layer key_sharing_layer(DecoderConfig config, int64_t index) {
  using enum AttentionOptions::Sharing;
  config.window = 7;
  config.windowed = {false, true, true, false};
  DenseLayer layer(config, index);
  layer.attention.sharing = index < 2 ? kGives : kTakes;
  layer.attention.shared_keys = config.is_windowed(index) ? 0 : 1;
  if (index >= 2) layer.attention.qkv.resize(1);
  return layer.blocks();
}

// Full attention in the first layer, and then two others, whose windows differ, and so do their heads unless
// LongRoPE fixes them.
inline DecoderConfig mixed_config(Mixer mixer) {
  DecoderConfig config = small_config(mixer == Mixer::kSharedKeys ? 4 : 3);
  config.vocabulary = kTinyVocabulary;
  config.make_layer = [mixer](DecoderConfig own, int64_t index) {
    if (mixer == Mixer::kSharedKeys) return key_sharing_layer(own, index);
    if (index == 2 && !own.rope.long_rope) own.head_size = 32;
    own.window = 3 + 2 * index;
    own.windowed.assign(own.layers, index > 0);
    Layer layer = DenseLayer(own, index).blocks();
    if (index == 0 || mixer == Mixer::kWindowed) return layer;
    const std::string path = fmt::format("model.layers.{}.", index);
    layer.front() = mixer == Mixer::kBoth ? layer.front() : layer.back();
    layer.back() = index == 1 ? gated_delta_net_block(delta_net_options(path, own.width, {2, 8, 24, 8}))
                              : short_conv_block(short_conv_options(path, own.width));
    return layer;
  };
  return config;
}

// Large enough for every block to change the logits, and with states that remember.
class LivelyWeights final : public Weights {
 public:
  HostTensor take(const std::string& name, const std::vector<int64_t>& shape) override {
    Random random(std::hash<std::string>()(name));
    const float centre = name.ends_with("norm.weight") ? 1.0F : name.ends_with("A_log") ? -3.0F : 0.0F;
    std::vector<float> values(HostTensor{DType::kF32, shape}.count());
    for (float& value : values)
      value = bf16_to_float(float_to_bf16(centre + random.symmetric(shape.size() == 2 ? 0.15F : 0.6F)));
    return HostTensor::from_floats(std::move(values), shape);
  }
};

// The adapter is on all linear layers.
struct MixedModel {
  MixedModel(Mixer mixer, std::unique_ptr<Backend> device, std::optional<LongScaling> long_rope = {},
             bool trained = false)
      : backend(std::move(device)), config(mixed_config(mixer)) {
    config.rope.long_rope = std::move(long_rope);
    LivelyWeights weights;
    model.emplace(*backend, config, weights, Placement{.lora_rank = 4});
    model->add_adapter(with_random_values(new_adapter(config, 4, 4, 1)), trained);
  }

  Engine engine(EngineLimits limits) {
    limits.adapters = 1;
    return {*model, nullptr, limits};
  }

  std::unique_ptr<Backend> backend;
  DecoderConfig config;
  std::optional<Decoder> model;
};

}  // namespace temper
