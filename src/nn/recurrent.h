#pragma once

#include "nn/row_index.h"

// The middles of recurrent layers, between their two linear layers. Their own weights are frozen. In a
// prefix tree they go along every path, and so over a shared token once for each.
namespace temper::nn {

// LFM2's C * conv(B * x), for B, C and x side by side. The op lacks its positions and its result.
ops::CausalConv gated_conv_of(const Tensor& bcx, const Tensor& weight, const Tensor& bias);
Var gated_conv(Tape& tape, const Var& bcx, const Tensor& weight, const Tensor& bias, const Paths& paths);

// Gated DeltaNet: the convolution, the delta rule and the gated norm. The ops lack their positions, states
// and results.
struct DeltaNet {
  Columns qkv, z, b, a;  // of the projected input
  Tensor conv, a_log, dt_bias, norm;
  ops::DeltaHeads heads;
  float epsilon = 0;

  ops::CausalConv conv_of(const Tensor& projected) const { return {.x = qkv.of(projected), .weight = conv}; }
  ops::DeltaGates gates_of(const Tensor& projected) const {
    return {b.of(projected), a.of(projected), a_log, dt_bias};
  }
};

// The backward step keeps the input and the rule's result, and finds the convolution again.
Var delta_net(Tape& tape, const Var& projected, const DeltaNet& net, const Paths& paths);

}  // namespace temper::nn
