#pragma once

#include <optional>
#include <vector>

#include "models/decoder_layer.h"
#include "models/lora_set.h"
#include "models/token_batch.h"
#include "nn/functions.h"

namespace temper {

// The keys and values of one sequence's tokens, [capacity, kv_heads * head_size] for each layer.
struct KvCache {
  std::vector<Tensor> keys;
  std::vector<Tensor> values;
};

struct PassOptions {
  // The first layers keep only their inputs for the backward pass. Streamed layers always do.
  int64_t recomputed_layers = 0;
  Tensor parking;                  // from make_parking, for those inputs
  const KvCache* cache = nullptr;  // the batch is one sequence, whose keys go to its positions in the cache
  // Bounds on a batch's sequences and their length, which let attention use a vendor's library. Zero if
  // unknown.
  int64_t most_rows = 0;
  int64_t longest_row = 0;
  int64_t loss_rows = 0;  // whose logits exist at one time
};

// A TokenBatch in the workspace.
struct DeviceBatch {
  Tensor ids;
  Tensor embedded;  // instead, if the table is on the host
  Tensor positions, key_begin, key_end, segments, outputs;
  int64_t cached = 0;
  nn::Targets targets;  // if the batch has labels
};

// A decoder-only language model on a backend, which must outlive it.
class Decoder {
 public:
  Decoder(Backend& backend, const DecoderConfig& config, Weights& weights, const Placement& placement = {});
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  Backend& backend() const { return backend_; }
  const DecoderConfig& config() const { return config_; }
  // Of weights that the backend reads where they lie, how much a pass keeps in memory.
  int64_t mapped_bytes(bool in_files) const;

  void attach(Adapter adapter, bool trained);
  const LoraSet& adapter() const { return adapter_.value(); }

  // Makes room for sequences of this length.
  void allow_positions(int64_t count);
  KvCache make_cache(int64_t capacity);
  Tensor make_parking(int64_t capacity, int64_t layers) const;
  nn::Tape make_tape(int64_t capacity, bool recording) const {
    return {backend_, {capacity, margin_, placement_.decode_ahead}, recording};
  }

  // f32 [outputs, vocabulary].
  Tensor logits(nn::Tape& tape, const TokenBatch& batch, const PassOptions& options = {}) const;

  // A loss takes two calls, of which the second only runs ops. It fills in targets.losses; on a recording
  // tape, backward() then adds the gradient.
  DeviceBatch upload(const TokenBatch& batch, int64_t capacity, const PassOptions& options) const;
  void find_losses(nn::Tape& tape, DeviceBatch batch, const PassOptions& options) const;

 private:
  struct Residual;
  struct Context;

  Tensor embed_on_host(nn::Tape& tape, const std::vector<int32_t>& ids) const;
  nn::Var hidden_states(nn::Tape& tape, DeviceBatch batch, const PassOptions& options) const;
  nn::Var recomputed_layer(nn::Tape& tape, size_t index, const Tensor& block, const Context& context,
                           const nn::Var& x, nn::Result result) const;
  Residual attention_block(nn::Tape& tape, const DecoderLayer& layer, size_t index, const Context& context,
                           const Residual& input) const;
  Residual mlp_block(nn::Tape& tape, const DecoderLayer& layer, Residual input, nn::Result result) const;

  Backend& backend_;
  DecoderConfig config_;
  Placement placement_;
  int64_t margin_ = 0;         // of activations
  HostTensor host_embedding_;  // or else embedding_
  Tensor embedding_, final_norm_, head_, rope_table_;
  std::vector<DecoderLayer> layers_;
  std::optional<LoraSet> adapter_;
};

}  // namespace temper
