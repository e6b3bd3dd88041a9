#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "models/language/decoder_layer.h"
#include "models/language/token_batch.h"
#include "models/lora_set.h"
#include "nn/embedding.h"
#include "nn/loss.h"
#include "nn/norm.h"
#include "nn/recompute.h"

namespace temper {

// Tokens' keys and values, [capacity, kv_heads * head_size] for each layer.
struct KvCache {
  std::vector<Tensor> keys;
  std::vector<Tensor> values;
};

struct PassOptions {
  // The first layers keep only their inputs for the backward pass. Streamed layers always do.
  int64_t recomputed_layers = 0;
  Tensor parking;  // from make_offload_buffer, for those inputs
  // Bounds on a batch's sequences and their length, which let attention use a vendor's library. Zero if
  // unknown.
  int64_t most_rows = 0;
  int64_t longest_row = 0;
  int64_t loss_rows = 0;  // whose logits exist at one time
};

// The keys that some consecutive tokens see, as in ops::Attention.
struct KeyRanges {
  int64_t first_token = 0;
  Tensor begin, end;
  Tensor window_begin;    // for windowed layers; empty if the window hides nothing
  int64_t most_keys = 0;  // in one range, without the window; 0 if that is not known

  const Tensor& begin_for(bool windowed) const { return windowed && window_begin ? window_begin : begin; }
};

// A TokenBatch in the workspace.
struct DeviceBatch {
  Tensor ids;
  Tensor embedded;   // instead, if the table is on the host
  Tensor positions;  // rows of the rotation table
  Tensor segments, outputs, slots, dropout_keys;
  std::vector<KeyRanges> ranges;  // for all tokens or, if `in_parts`, for each sequence
  bool in_parts = false;
  nn::Targets targets;  // if the batch has labels
};

// A decoder-only language model on a backend, which must outlive it.
class Decoder {
 public:
  Decoder(Backend& backend, const DecoderConfig& config, Weights& weights, const Placement& placement = {});
  // Without weights: it serves only allow_positions and through_layer.
  Decoder(Backend& backend, DecoderConfig config) : backend_(backend), config_(std::move(config)) {}
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  Backend& backend() const { return backend_; }
  const DecoderConfig& config() const { return config_; }
  // Of weights that the backend reads where they lie, how much a pass keeps in memory.
  int64_t mapped_bytes(bool in_files) const;

  // Makes this the only adapter, and uses it.
  void attach(Adapter adapter, bool trained);
  // For generation with several adapters over one base. They are numbered from 0 in the order added.
  void add_adapter(Adapter adapter);
  // Later passes use that one, or none. It runs no op, so each adapter's passes can be replayed.
  void use_adapter(std::optional<size_t> index);
  const LoraSet& adapter() const { return adapters_.at(in_use_.value()); }

  // Makes room for sequences of this length.
  void allow_positions(int64_t count);
  KvCache make_cache(int64_t capacity) const;
  Tensor make_offload_buffer(int64_t capacity, int64_t layers) const;
  nn::Tape make_tape(int64_t capacity, bool recording, Tensor dropout_keys = {}) const {
    return {backend_, {capacity, margin_, placement_.decode_ahead, std::move(dropout_keys)}, recording};
  }

  // f32 [outputs, vocabulary].
  Tensor logits(nn::Tape& tape, const TokenBatch& batch, const PassOptions& options = {}) const;

  // The residual stream after layer `index`, for a caller that loads one layer at a time.
  Tensor through_layer(nn::Tape& tape, const DecoderLayer& layer, size_t index, const Tensor& positions,
                       const KeyRanges& ranges, const Tensor& x) const;

  // The passes below take two calls: this one, and then one that only runs ops.
  DeviceBatch upload(const TokenBatch& batch, int64_t capacity, const PassOptions& options = {}) const;

  // Fills in targets.losses; on a recording tape, backward() then adds the gradient.
  void find_losses(nn::Tape& tape, DeviceBatch batch, const PassOptions& options) const;

  // The logits, if there are outputs, for a batch whose sequences continue in `cache`. They go to `place` if
  // that is given. Unless the batch is `in_parts`, which takes a sequence of several tokens and more than
  // Backend::max_projected_rows() in all, the ops depend only on the number of tokens and outputs.
  Tensor next_logits(const DeviceBatch& batch, int64_t capacity, const KvCache& cache,
                     Tensor place = {}) const;

 private:
  struct Residual;

  std::vector<nn::Linear*> linears();
  nn::Parameter embedding() const;  // the adapter's, if it has one; empty if it is on the host
  nn::Parameter head() const;
  float embedding_scale() const;
  Tensor embed_on_host(nn::Tape& tape, const std::vector<int32_t>& ids) const;
  nn::Var embed(nn::Tape& tape, const Tensor& ids, Tensor embedded) const;
  Tensor rope_table_of(size_t layer) const;  // empty if the layer does not rotate
  ops::Attention attention_of(size_t layer, const KeyRanges& ranges) const;
  // Layer `index` with its weights in `block`, while the pages of streamed neighbours are let go.
  std::shared_ptr<const DecoderLayer> arrived(size_t index, const Tensor& block) const;
  nn::RecomputedLayers first_layers(int64_t recomputed) const;

  nn::Var hidden_states(nn::Tape& tape, DeviceBatch batch, const PassOptions& options) const;
  Residual attention_block(nn::Tape& tape, const DecoderLayer& layer, const ops::Rope& rotation,
                           const ops::Attention& pattern, const Residual& input) const;
  Residual mlp_block(nn::Tape& tape, const DecoderLayer& layer, Residual input, nn::Result result) const;

  Tensor attend_in_cache(nn::Tape& tape, const DecoderLayer& layer, size_t index, const DeviceBatch& batch,
                         const KvCache& cache, const Tensor& qkv) const;
  Tensor generating_layer(nn::Tape& tape, const DecoderLayer& layer, size_t index, const DeviceBatch& batch,
                          const KvCache& cache, Tensor x) const;

  Backend& backend_;
  DecoderConfig config_;
  Placement placement_;
  int64_t margin_ = 0;         // of activations
  HostTensor host_embedding_;  // or else embedding_
  Tensor embedding_, final_norm_, head_;
  // With LongRoPE, the rows for long sequences follow those for the original context.
  Tensor rope_table_, window_rope_table_;
  int64_t positions_ = 0;  // that they serve
  std::vector<DecoderLayer> layers_;
  std::deque<LoraSet> adapters_;
  std::optional<size_t> in_use_;
};

}  // namespace temper
