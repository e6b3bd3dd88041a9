#pragma once

#include "nn/linear.h"

// A linear layer's frozen products in FP8. Both factors have a scale for each row, so the backward pass takes
// a rounding of the transposed weight. LoRA's products stay as they are.
namespace temper::nn {

// Whether the tape's products with such an input are in FP8.
bool takes_fp8(const Tape& tape, const Tensor& x);
// Experts, routers and layers of odd sizes keep their precision.
bool suits_fp8(const Linear& layer);
inline bool uses_fp8(const Tape& tape, const Linear& layer, const Tensor& x) {
  return takes_fp8(tape, x) && suits_fp8(layer);
}

// Uninitialised, for the rounding of an activation.
ops::Fp8Rows fp8_like(Tape& tape, const Tensor& x);

// out (+)= x W^T or, with `backward`, x W. `rounded` is x in FP8, if that is at hand.
void multiply_in_fp8(Tape& tape, const Linear& layer, bool backward, const Tensor& x, ops::Fp8Rows rounded,
                     const Tensor& out, bool accumulate);

// Rounds the weights once, for the first `copies` of the two passes. Otherwise each product does.
void keep_fp8_weights(Backend& backend, const std::vector<Linear*>& layers, int64_t copies);

}  // namespace temper::nn
