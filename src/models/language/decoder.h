#pragma once

#include <optional>

#include "models/blocks/batch_uploader.h"
#include "models/blocks/sequence_cache.h"
#include "models/language/decoder_config.h"
#include "models/layer_stack.h"

namespace temper {

// A decoder-only language model: an embedding, a stack of layers, a norm and a head. The backend must outlive
// it.
class Decoder {
 public:
  Decoder(Backend& backend, const DecoderConfig& config, Weights& weights, const Placement& placement = {});

  Backend& backend() const { return stack_.backend(); }
  const DecoderConfig& config() const { return config_; }
  // Of weights that the backend reads where they lie, how much a pass keeps in memory.
  int64_t mapped_bytes(bool in_files) const;

  // Adapters over one base are numbered and used as in LayerStack.
  void add_adapter(Adapter adapter, bool trained = false);
  void use_adapter(std::optional<size_t> index) { stack_.use_adapter(index); }
  const LoraSet& adapter() const;

  // Makes room for sequences of this length.
  void allow_positions(int64_t count) { uploader_.allow_positions(count); }
  std::optional<int64_t> long_rope_from() const { return uploader_.long_rope_from(); }
  SequenceCache make_cache(int64_t tokens, int64_t sequences = 1, const WindowLayout& windows = {}) const {
    return {backend(), stack_.layers(), tokens, sequences, windows};
  }
  // For the first layers of micro-batches of up to `capacity` tokens.
  Recomputation make_recomputation(int64_t layers, int64_t capacity, bool offload) const {
    return stack_.make_recomputation(layers, offload ? capacity : 0, config_.width);
  }
  nn::Tape make_tape(int64_t capacity, bool recording) const { return stack_.make_tape(capacity, recording); }

  // A pass takes two calls: this one, and then one that only runs ops and so can be replayed.
  DeviceBatch upload(const TokenBatch& batch, int64_t capacity, const RowBounds& bounds = {}) const;

  // The normed last states of the batch's outputs, from which head() gives the logits.
  nn::Var hidden_states(nn::Tape& tape, DeviceBatch batch, const Recomputation& recomputation = {}) const;
  nn::Parameter head() const { return tables_.head.in_use(); }

  // The logits, if there are outputs, for a batch whose sequences continue in `cache`. They go to `place` if
  // that is given. Unless the batch is `in_parts`, which takes a sequence of several tokens and more than
  // Backend::max_projected_rows() in all, the ops depend only on the number of tokens and outputs.
  Tensor next_logits(const DeviceBatch& batch, int64_t capacity, const SequenceCache& cache,
                     Tensor place = {}) const;

 private:
  // The tables around the layers.
  struct Tables {
    Tables(const WeightLoader& load, const DecoderConfig& config);

    HostTensor host_embedding;  // in place of the embedding's weight, if that stays on the host
    HostTensor per_layer;  // always there, since it is larger than the layers and each token reads one row
    nn::Table embedding, head;
  };

  Decoder(const WeightLoader& load, const DecoderConfig& config);

  float embedding_scale() const { return config_.embedding_scale / config_.residual_scale; }
  Streams embed(nn::Tape& tape, const Tensor& ids, Tensor embedded, Tensor per_layer) const;

  DecoderConfig config_;
  Tables tables_;
  LayerStack stack_;
  Tensor final_norm_;
  BatchUploader uploader_;
};

}  // namespace temper
