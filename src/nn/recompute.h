#pragma once

#include "nn/tape.h"

namespace temper::nn {

// Gradient checkpointing: consecutive layers that keep only their inputs, and run again in the backward pass.
// What a layer needs from the host arrives while its neighbour runs.
struct RecomputedLayers {
  // The buffer that holds each layer's frozen weights. One that is on the host is streamed.
  std::vector<Tensor> weights;
  // Room on the host for the first inputs of each layer: an equal share of rows for each layer, as wide as
  // that input's stride. Other inputs stay on the device.
  std::vector<Tensor> offload;
  // Maps a layer's inputs to the next one's, given its buffer on the device. The backward steps that it
  // records run before the next call.
  std::function<std::vector<Var>(Tape&, size_t layer, const Tensor& weights, const std::vector<Var>& inputs,
                                 Result)>
      forward;
};

std::vector<Var> recompute(Tape& tape, RecomputedLayers layers, std::vector<Var> inputs);

}  // namespace temper::nn
