#pragma once

#include <optional>
#include <string>

#include "formats/safetensors.h"

// FP8 checkpoints. A weight W of E4M3 codes is multiplied by W_scale_inv or, as compressed-tensors names it,
// W_scale. That has one scale for each matrix, row, or block of 128 x 128 or 1 x 128.
namespace temper {

// kFp8 if the weight `name` is stored in this way.
std::optional<DType> fp8_type(const TensorMap& tensors, const std::string& name);

// Joins the weight's parts, and removes them from `tensors`, with the scales of its module's input, since
// activations are not quantised. Errors name the tensor but not the file.
HostTensor take_fp8(TensorMap& tensors, const std::string& name, const std::vector<int64_t>& shape);

}  // namespace temper
