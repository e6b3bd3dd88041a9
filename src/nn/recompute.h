#pragma once

#include "nn/tape.h"

namespace temper::nn {

// Layers in a row that keep only their inputs, and are computed again in the backward pass. What one of them
// needs from the host arrives while its neighbour runs.
struct RecomputedLayers {
  // The block that holds each layer's frozen weights. One that is on the host is streamed.
  std::vector<Tensor> weights;
  // Empty, or room on the host for the inputs: an equal share of rows for each layer, as wide as their
  // stride.
  Tensor parking;
  // Is given the layer's block on the device. The backward steps that it records run before the next call.
  std::function<Var(Tape&, size_t layer, const Tensor& weights, const Var& x, Result)> forward;
};

Var recompute(Tape& tape, RecomputedLayers layers, Var x);

}  // namespace temper::nn
