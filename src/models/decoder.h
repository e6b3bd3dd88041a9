#pragma once

#include <optional>
#include <vector>

#include "models/decoder_config.h"
#include "models/lora_set.h"
#include "models/token_batch.h"
#include "models/weights.h"
#include "nn/linear.h"

namespace temper {

// The keys and values of one sequence's tokens, [capacity, kv_heads * head_size] for each layer.
struct KvCache {
  std::vector<Tensor> keys;
  std::vector<Tensor> values;
};

struct PassOptions {
  bool recompute = false;          // keep only each layer's input for the backward pass
  const KvCache* cache = nullptr;  // the batch is one sequence, whose keys go to its positions in the cache
};

// A decoder-only language model on a backend, which must outlive it.
class Decoder {
 public:
  Decoder(Backend& backend, const DecoderConfig& config, Weights& weights);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  Backend& backend() const { return backend_; }
  const DecoderConfig& config() const { return config_; }

  std::vector<nn::Linear*> linears();
  void attach(Adapter adapter, bool trained);
  const LoraSet& adapter() const { return adapter_.value(); }

  // Makes room for sequences of this length.
  void allow_positions(int64_t count);
  KvCache make_cache(int64_t capacity);

  // f32 [outputs, vocabulary].
  Tensor logits(nn::Tape& tape, const TokenBatch& batch, const PassOptions& options = {}) const;
  // f32 [1, outputs]. On a recording tape, backward() then adds the gradient of gradient_scale * sum(losses).
  Tensor losses(nn::Tape& tape, const TokenBatch& batch, float gradient_scale,
                const PassOptions& options = {}) const;

 private:
  struct Layer {
    Tensor attention_norm, mlp_norm;
    nn::Linear qkv, attention_out, gate_up, down;
  };
  struct Residual;
  struct Context;

  nn::Var hidden_states(nn::Tape& tape, const TokenBatch& batch, const PassOptions& options) const;
  Residual layer_forward(nn::Tape& tape, size_t index, const Context& context, const Residual& input) const;

  Backend& backend_;
  DecoderConfig config_;
  Tensor embedding_, final_norm_, head_, rope_table_;
  std::vector<Layer> layers_;
  std::optional<LoraSet> adapter_;
};

}  // namespace temper
