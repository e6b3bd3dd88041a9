#pragma once

#include <deque>

#include "models/image/patches.h"
#include "models/image/prompts.h"
#include "models/layer_weights.h"
#include "models/lora_set.h"
#include "nn/attention.h"

namespace temper {

// One noisy image. In a dry run, only the shapes are read.
struct DenoiserInput {
  std::span<const float> patches;
  Size grid;
  EncodedPrompt prompt;
  double level = 0;     // of the noise, from 0 to 1
  double guidance = 0;  // for a model that is told it

  TokenLayout layout() const { return {grid, prompt.tokens.shape[0]}; }
};

struct DenoiserOptions {
  int64_t most_tokens = 0;  // of any pass
  // As in PassOptions.
  int64_t recomputed_layers = 0;
  Tensor parking;
};

// An image transformer on a backend, which must outlive it. A pass takes one image, and its memory depends
// on the layout of its tokens, so each layout must be rehearsed.
class Denoiser {
 public:
  Denoiser(Backend& backend, const DenoiserConfig& config, Weights& weights, const Placement& placement = {});
  Denoiser(const Denoiser&) = delete;
  Denoiser& operator=(const Denoiser&) = delete;

  Backend& backend() const { return backend_; }
  const DenoiserConfig& config() const { return config_; }
  int64_t mapped_bytes() const {
    return ends_.mapped_bytes + mapped_bytes_of(layers_, placement_.streamed_layers);
  }

  // Passes use it from now on. An adapter that is trained may adapt only the layers.
  const LoraSet& add_adapter(Adapter adapter, bool trained);
  void use_adapter(const LoraSet& adapter);
  const LoraSet& first_adapter() const { return adapters_.front(); }

  Tensor make_offload_buffer(int64_t capacity, int64_t layers) const;
  nn::Tape make_tape(bool recording) const {
    return {backend_, {0, margin_, placement_.decode_ahead}, recording};
  }

  // [patches, patch_width]: velocity_sign() times the model's estimate of noise minus latents.
  nn::Var predict(nn::Tape& tape, const DenoiserInput& input, const DenoiserOptions& options) const;
  float velocity_sign() const { return config_.is_flux() ? 1 : -1; }

 private:
  struct Branch {
    std::array<nn::Linear, BranchModules::kSlots> linears;
    Tensor q_norm, k_norm;
    std::array<Tensor, 4> norms;
  };

  struct Layer : WeightBlock {
    std::vector<Branch> branches;

    std::vector<nn::Linear*> linears();
    bool is_adapted() const;
  };

  class Pass;

  Layer load_layer(const TensorLoader& load, int64_t index) const;
  std::vector<nn::Linear*> end_linears();

  Backend& backend_;
  DenoiserConfig config_;
  Placement placement_;
  int64_t margin_ = 0;  // of activations
  std::vector<Layer> layers_;
  WeightBlock ends_;
  std::array<nn::Linear, EndModules::kSlots> end_;
  Tensor text_norm_, image_pad_, text_pad_, no_modulation_;  // Z-Image's
  std::deque<LoraSet> adapters_;
};

}  // namespace temper
