#pragma once

#include "models/image/denoiser_block.h"
#include "models/layer_stack.h"

namespace temper {

struct DenoiserOptions {
  int64_t most_tokens = 0;  // of any pass
  Recomputation recomputation;
};

// An image transformer on a backend, which must outlive it. A pass takes one image, and its memory depends on
// the layout of its tokens, so each layout needs a dry run.
class Denoiser {
 public:
  Denoiser(Backend& backend, const DenoiserConfig& config, Weights& weights, const Placement& placement = {});

  Backend& backend() const { return stack_.backend(); }
  const DenoiserConfig& config() const { return config_; }
  int64_t mapped_bytes() const { return end_weights_.mapped_bytes() + stack_.mapped_bytes(); }

  // Passes use it from now on. An adapter that is trained may adapt only the layers.
  const LoraSet& add_adapter(Adapter adapter, bool trained);
  void use_adapter(const LoraSet& adapter) { stack_.install_adapter(adapter); }
  const LoraSet& first_adapter() const { return stack_.adapter(0); }

  // For the first layers of passes of up to `capacity` tokens.
  Recomputation make_recomputation(int64_t layers, int64_t capacity, bool offload) const {
    return stack_.make_recomputation(layers, offload ? capacity : 0, config_.width);
  }
  nn::Tape make_tape(bool recording) const { return stack_.make_tape(0, recording); }

  // [patches, patch_width]: velocity_sign() times the model's estimate of noise minus latents.
  nn::Var predict(nn::Tape& tape, const DenoiserInput& input, const DenoiserOptions& options) const;
  float velocity_sign() const { return config_.family->velocity_sign; }

 private:
  DenoiserConfig config_;
  LayerStack stack_;
  std::shared_ptr<const DenoiserEnds> ends_;
  LayerWeights end_weights_;
  std::vector<Tensor> constants_;
};

}  // namespace temper
