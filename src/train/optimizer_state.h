#pragma once

#include "train/optimizer.h"

// AdamW's moments as a checkpoint holds them, which is the same on every device.
//
// 32-bit moments are "first/KEY" and "second/KEY", shaped like the matrix that PEFT calls KEY. The blocks of
// 8-bit moments run across matrices and their padding, so these are stored whole: "first_codes" and
// "second_codes" [1, n], "scales" [2, blocks], and for each matrix "place/KEY", its first element and its row
// stride. With a moving average, "decayed/KEY" is Optimizer::decayed_sum.
namespace temper {

// Views of each of the adapter's matrices in a vector that is laid out like its values, under PEFT's keys.
std::map<std::string, Tensor> matrices_in(const Tensor& vector, const Optimizer& trainer);

TensorMap read_optimizer_state(Backend& backend, const Optimizer& trainer);

// A tensor that is missing or does not fit is an Error.
void write_optimizer_state(Backend& backend, const Optimizer& trainer, const TensorMap& state);

}  // namespace temper
