#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoints/weights.h"
#include "models/language/tensor_names.h"
#include "nn/linear.h"

// A layer's tensors on their way from a checkpoint, and their places in memory, for any model.
namespace temper {

// How frozen weights are kept, and where.
struct Placement {
  std::optional<DType> quantize;  // for the projections that are stored as floats
  int64_t lora_rank = 0;          // of the adapter to come, which is fastest if the weights leave room for it
  bool embedding_on_host = false;
  // The first layers wait on the host until they are needed, or in their files where the backend maps
  // weights.
  int64_t streamed_layers = 0;
  // Quantised weights are decoded once for a product of many rows, rather than inside it for each block of
  // rows. That is faster, but takes room for the largest matrix. With a library for products, it always
  // happens.
  bool decode_ahead = false;
};

// A layer's projections lie in one block of bytes, so that they move together and a driver rounds up only
// once. Those that the backend maps are apart.
struct WeightBlock {
  Tensor block;
  std::vector<HostTensor> mapped;
  int64_t mapped_bytes = 0;

  // Points these linear layers, which are all of the block's, at a copy of it.
  void move_to(const Tensor& copy, std::span<nn::Linear* const> linears);
};

// Takes tensors one at a time from a checkpoint to a backend. While that is only measuring, it reads none.
struct TensorLoader {
  Backend& backend;
  Weights& weights;
  const Placement& placement;

  HostTensor take(const std::string& name, const std::vector<int64_t>& shape) const;
  // As f32, plus `addend`. Empty if the module has no name.
  Tensor norm(const Module& module, float addend = 0) const;
  // Each of `linears` becomes the projections at its place in `modules`, if there are any.
  WeightBlock block(std::span<const std::vector<Module>> modules, std::span<nn::Linear* const> linears,
                    bool on_host) const;
};

// In these, a Layer is a WeightBlock with linears().

// Of weights that the backend reads where they lie, how much a pass keeps in memory: two streamed layers at a
// time.
template <class Layer>
int64_t mapped_bytes_of(const std::vector<Layer>& layers, int64_t streamed) {
  int64_t bytes = 0;
  for (size_t i = std::max<int64_t>(streamed - 2, 0); i < layers.size(); ++i) bytes += layers[i].mapped_bytes;
  return bytes;
}

// Layer `index` with its weights in `block`, while the pages of streamed neighbours are let go.
template <class Layer>
std::shared_ptr<const Layer> arrived(const std::vector<Layer>& layers, int64_t streamed, size_t index,
                                     const Tensor& block) {
  // Whichever way the pass is going, it is done with one neighbour and has not reached the other.
  for (const size_t neighbour : {index - 1, index + 1}) {
    if (neighbour >= static_cast<size_t>(streamed)) continue;
    for (const HostTensor& weight : layers[neighbour].mapped) release_pages(weight);
  }
  if (!layers[index].block.on_host) return {std::shared_ptr<void>(), &layers[index]};
  const auto moved = std::make_shared<Layer>(layers[index]);
  moved->move_to(block, moved->linears());
  return moved;
}

}  // namespace temper
