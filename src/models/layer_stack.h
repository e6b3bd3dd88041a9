#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "base/non_copyable.h"
#include "models/layer_weights.h"
#include "models/lora_set.h"

namespace temper {

// What a training pass does to save memory.
struct Recomputation {
  // The first layers keep only their inputs for the backward pass. Streamed layers always do.
  int64_t layers = 0;
  std::vector<Tensor> offload;  // as in nn::RecomputedLayers
};

// The layers of any model on a backend, which must outlive them. The stack loads their weights, holds their
// adapters, and runs them with recomputation, offloading and streaming.
class LayerStack : NonCopyable {
 public:
  LayerStack(const WeightLoader& load, std::vector<Layer> layers);

  Backend& backend() const { return backend_; }
  const std::vector<Layer>& layers() const { return layers_; }
  // Of weights that the backend reads where they lie, how much a pass keeps in memory.
  int64_t mapped_bytes() const;
  std::vector<nn::Linear*> linears();

  // Adapters are numbered from 0 in the order added. The newest is in use.
  const LoraSet& add_adapter(LoraSet adapter);
  const LoraSet& adapter(size_t index) const { return adapters_.at(index); }
  const LoraSet* adapter_in_use() const { return in_use_; }
  // Later passes use that adapter, or none. No op runs, so each adapter's passes can be replayed.
  void use_adapter(std::optional<size_t> index);
  // The same for many passes, which are faster once the adapter has been copied beside the weights.
  void install_adapter(const LoraSet& adapter);

  nn::Tape make_tape(int64_t capacity, bool recording) const;
  // Of the first layers. Unless `offloaded_rows` is 0, the first stream, of that shape, waits on the host.
  Recomputation make_recomputation(int64_t layers, int64_t offloaded_rows, int64_t width) const;

  // The backward pass of recomputed layers keeps `pass`.
  Streams forward(nn::Tape& tape, const std::shared_ptr<const Pass>& pass, Streams streams,
                  const Recomputation& recomputation = {}) const;

 private:
  void bind(const LoraSet* adapter);
  void run_layer(nn::Tape& tape, size_t index, const LayerWeights& weights, const Pass& pass,
                 Streams& streams, nn::Result result) const;
  Streams recompute(nn::Tape& tape, const std::shared_ptr<const Pass>& pass, Streams streams, size_t begin,
                    size_t end, const std::vector<Tensor>& offload) const;
  std::shared_ptr<const LayerWeights> resident_layer(size_t index, const Tensor& buffer) const;

  Backend& backend_;
  std::vector<Layer> layers_;
  std::vector<LayerWeights> weights_;  // for each layer
  int64_t streamed_layers_;
  Placement::Fp8 fp8_;
  nn::ActivationLayout layout_;
  std::deque<LoraSet> adapters_;
  const LoraSet* in_use_ = nullptr;
};

}  // namespace temper
