#include "models/layer_stack.h"

#include <algorithm>

#include "base/error.h"
#include "base/integers.h"
#include "nn/fp8.h"
#include "nn/lora.h"
#include "nn/recompute.h"

namespace temper {
namespace {

std::vector<nn::Var> sums_of(nn::Tape& tape, const Streams& streams) {
  std::vector<nn::Var> sums;
  for (const Residual& stream : streams) sums.push_back(stream.sum(tape));
  return sums;
}

Streams streams_of(const std::vector<nn::Var>& values) {
  Streams streams;
  for (const nn::Var& value : values) streams.push_back({value});
  return streams;
}

bool is_adapted(const LayerWeights& layer) {
  return std::ranges::any_of(layer.blocks, [](const BlockWeights& block) {
    return std::ranges::any_of(block.linears, [](const nn::Linear& each) { return each.lora.rank() > 0; });
  });
}

}  // namespace

LayerStack::LayerStack(const WeightLoader& load, std::vector<Layer> layers)
    : backend_(load.backend),
      layers_(std::move(layers)),
      streamed_layers_(load.placement.streamed_layers),
      fp8_(load.placement.fp8),
      layout_{.decode_ahead = load.placement.decode_ahead || backend_.has_matmul_library()} {
  for (int64_t i = 0; i < std::ssize(layers_); ++i)
    weights_.push_back(load.layer(layers_[i], i < streamed_layers_, i < load.placement.host_expert_layers));
  if (fp8_ != Placement::Fp8::kNever &&
      std::ranges::none_of(linears(), [](const nn::Linear* each) { return nn::suits_fp8(*each); }))
    fail("--precision fp8 needs layers whose sizes are multiples of {}, and this model has none",
         ops::kFp8Alignment);
  if (load.placement.fp8_copies > 0) nn::keep_fp8_weights(backend_, linears(), load.placement.fp8_copies);
  int64_t most_projections = 0;  // of one input
  for (const auto& block : blocks_of(layers_)) {
    for (const auto& projections : block->linears())
      most_projections = std::max<int64_t>(most_projections, std::ssize(projections));
  }
  if (backend_.has_matmul_library())
    layout_.spare_columns =
        nn::spare_columns_for(most_projections * round_up(load.placement.lora_rank, kRowAlignment));
}

// Two streamed layers are in memory at a time.
int64_t LayerStack::mapped_bytes() const {
  int64_t bytes = 0;
  for (size_t i = std::max<int64_t>(streamed_layers_ - 2, 0); i < weights_.size(); ++i)
    bytes += weights_[i].mapped_bytes();
  return bytes;
}

std::vector<nn::Linear*> LayerStack::linears() {
  std::vector<nn::Linear*> all;
  for (LayerWeights& layer : weights_) std::ranges::copy(layer.linears(), std::back_inserter(all));
  return all;
}

const LoraSet& LayerStack::add_adapter(LoraSet adapter) {
  LoraSet& added = adapters_.emplace_back(std::move(adapter));
  bind(&added);
  for (LayerWeights& layer : weights_) added.add_layer(layer.linears());
  backend_.prepare([&] { added.reset_stored_b(); });
  added.reset_stored_b();
  return added;
}

void LayerStack::bind(const LoraSet* adapter) {
  if (in_use_ != nullptr) in_use_->unbind();
  in_use_ = adapter;
  if (in_use_ != nullptr) in_use_->bind();
}

void LayerStack::use_adapter(std::optional<size_t> index) {
  bind(index ? &adapters_.at(*index) : nullptr);
  if (adapters_.size() < 2) return;
  for (nn::Linear* linear : linears()) linear->stored_b = nn::StoredB::kUnknown;
}

void LayerStack::install_adapter(const LoraSet& adapter) {
  bind(&adapter);
  adapter.reset_stored_b();
}

nn::Tape LayerStack::make_tape(int64_t capacity, bool recording) const {
  nn::ActivationLayout layout = layout_;
  layout.capacity = capacity;
  // Every token of a training pass is treated alike, however the step falls into micro-batches.
  if (fp8_ == (recording ? Placement::Fp8::kTraining : Placement::Fp8::kInference))
    layout.fp8_from_rows = recording && capacity > 0 ? 1 : nn::kFewRows + 1;
  return {backend_, layout, recording};
}

Recomputation LayerStack::make_recomputation(int64_t layers, int64_t offloaded_rows, int64_t width) const {
  if (offloaded_rows == 0) return {layers};
  return {layers,
          {backend_.allocate_on_host(backend_.activation_type(), layers * offloaded_rows,
                                     layout_.stride_for(width))}};
}

void LayerStack::run_layer(nn::Tape& tape, size_t index, const LayerWeights& weights, const Pass& pass,
                           Streams& streams, nn::Result result) const {
  if (tape.recording() && in_use_ != nullptr && in_use_->trainables().after_layer)
    tape.record([this, index](nn::Tape&) { in_use_->trainables().after_layer(static_cast<int64_t>(index)); });
  const Layer& layer = layers_[index];
  for (size_t i = 0; i < layer.size(); ++i)
    layer[i]->forward(tape, weights.blocks[i], pass, streams,
                      i + 1 == layer.size() ? result : nn::Result::kWanted);
}

// Layer `index` with its projections in `buffer`. The pages of its streamed neighbours are let go: whichever
// way the pass is going, it is done with one of them and has not reached the other.
std::shared_ptr<const LayerWeights> LayerStack::resident_layer(size_t index, const Tensor& buffer) const {
  for (const size_t neighbour : {index - 1, index + 1}) {
    if (neighbour >= static_cast<size_t>(streamed_layers_)) continue;
    for (const HostTensor& weight : weights_[neighbour].mapped) release_pages(weight);
  }
  if (!weights_[index].buffer.on_host) return {std::shared_ptr<void>(), &weights_[index]};
  const auto moved = std::make_shared<LayerWeights>(weights_[index]);
  moved->move_to(buffer);
  return moved;
}

Streams LayerStack::recompute(nn::Tape& tape, const std::shared_ptr<const Pass>& pass, Streams streams,
                              size_t begin, size_t end, const std::vector<Tensor>& offload) const {
  if (begin == end) return streams;
  nn::RecomputedLayers layers{.offload = offload};
  for (size_t i = begin; i < end; ++i) layers.weights.push_back(weights_[i].buffer);
  layers.forward = [this, pass, begin](nn::Tape& inner, size_t i, const Tensor& buffer,
                                       const std::vector<nn::Var>& inputs, nn::Result result) {
    const auto weights = resident_layer(begin + i, buffer);
    if (inner.recording()) inner.record([weights](nn::Tape&) {});  // the later steps refer to them
    Streams outputs = streams_of(inputs);
    run_layer(inner, begin + i, *weights, *pass, outputs, result);
    return sums_of(inner, outputs);
  };
  std::vector<nn::Var> inputs = sums_of(tape, std::exchange(streams, {}));
  return streams_of(nn::recompute(tape, std::move(layers), std::move(inputs)));
}

Streams LayerStack::forward(nn::Tape& tape, const std::shared_ptr<const Pass>& pass, Streams streams,
                            const Recomputation& recomputation) const {
  const size_t recomputed = std::max(tape.recording() ? recomputation.layers : 0, streamed_layers_);
  // Unless an input is trained, no gradient goes back through the layers before the first adapted one.
  size_t frozen = 0;
  if (tape.recording() && std::ranges::none_of(streams, [](const Residual& stream) {
        return stream.branch.gradient || stream.trunk.gradient;
      })) {
    while (frozen < recomputed && !is_adapted(weights_[frozen])) ++frozen;
  }
  nn::Tape no_grad(backend_, tape.layout(), false);
  streams = recompute(no_grad, pass, std::move(streams), 0, frozen, {});
  streams = recompute(tape, pass, std::move(streams), frozen, recomputed, recomputation.offload);
  for (size_t i = recomputed; i < layers_.size(); ++i)
    run_layer(tape, i, weights_[i], *pass, streams, nn::Result::kWanted);
  return streams;
}

}  // namespace temper
