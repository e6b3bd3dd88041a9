#pragma once

#include "models/lora_set.h"

// AdamW's moments as a checkpoint holds them, which is the same on every device.
//
// 32-bit moments are "first/KEY" and "second/KEY", shaped like the matrix that PEFT calls KEY. The blocks of
// 8-bit moments run across matrices and their padding, so these are stored whole: "first_codes" and
// "second_codes" [1, n], "scales" [2, blocks], and for each matrix "place/KEY", its first element and its row
// stride.
namespace temper {

TensorMap read_optimizer_state(Backend& backend, const LoraSet& adapter, const ops::AdamW& optimizer);

// A tensor that is missing or does not fit is an Error.
void write_optimizer_state(Backend& backend, const LoraSet& adapter, const ops::AdamW& optimizer,
                           const TensorMap& state);

}  // namespace temper
