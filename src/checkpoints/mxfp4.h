#pragma once

#include <optional>
#include <string>

#include "formats/safetensors.h"

// MXFP4 as gpt-oss stores it. A weight W of shape [..., in] is two tensors of u8:
//
//   W_blocks  [..., in / 32, 16]  two codes in each byte, of which the low one comes first
//   W_scales  [..., in / 32]      each block's exponent, plus 127
namespace temper {

// kMxfp4 if the weight `name` is stored in this way.
std::optional<DType> mxfp4_type(const TensorMap& tensors, const std::string& name);

// Joins the weight's parts, and removes them from `tensors`. Errors name the tensor but not the file.
HostTensor take_mxfp4(TensorMap& tensors, const std::string& name, const std::vector<int64_t>& shape);

// The kMxfp4 matrix of 16 bytes of `codes` for each of the `scales`, whose name is for messages.
HostTensor join_mxfp4(const HostTensor& codes, const HostTensor& scales, const std::string& scales_name);

}  // namespace temper
