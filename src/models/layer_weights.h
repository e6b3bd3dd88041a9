#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoints/weights.h"
#include "models/block.h"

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
  // Quantised weights are decoded once for a product of many rows, rather than inside the product for each
  // tile of rows. That is faster, but takes room for the largest matrix. A vendor's library always needs it.
  bool decode_ahead = false;
  // The experts of the first layers stay on the host, where ops read only those that tokens are routed to.
  int64_t host_expert_layers = 0;
  // The tasks in which the large frozen products are in FP8. Evaluation within a run keeps its precision.
  enum class Fp8 { kNever, kTraining, kInference } fp8 = Fp8::kNever;
  // Roundings of the weights that are kept beside them: for the forward pass, and for the backward pass.
  int64_t fp8_copies = 0;
};

// A layer's projections lie in one buffer, so that they are streamed together and a driver rounds up only
// once. Projections that the backend maps from their files and experts that stay on the host, lie outside it.
struct LayerWeights {
  std::vector<BlockWeights> blocks;
  Tensor buffer;
  std::vector<HostTensor> mapped;
  bool experts_apart = false;

  std::vector<nn::Linear*> linears();
  int64_t mapped_bytes() const;
  // Points the projections at a copy of the buffer.
  void move_to(const Tensor& copy);
};

// Takes tensors one at a time from a checkpoint to a backend. In a dry run that only counts, it reads none.
struct WeightLoader {
  Backend& backend;
  Weights& weights;
  Placement placement;
  // A merged model in f16 or f32 has its tune in the bits that bf16 lacks, so for a device that computes in
  // bf16, rounding to nearest would give back much of the base. With this, matrices are rounded
  // stochastically.
  bool rounds_to_bf16 = false;

  HostTensor take(const std::string& name, const std::vector<int64_t>& shape) const;
  BlockWeights::Norm norm(const Module& module) const;
  LayerWeights layer(const Layer& blocks, bool on_host = false, bool experts_on_host = false) const;
};

}  // namespace temper
