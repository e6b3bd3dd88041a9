#pragma once

#include <optional>
#include <string>

#include "base/json_fwd.h"
#include "formats/safetensors.h"

// The quantised weights of formats/mlx.h, once shape_mlx_codes() has shaped them.
namespace temper {

// The type of the weight `name`, if MLX quantised it. No type holds scales of f32, so that is then kF32.
std::optional<DType> mlx_type(const TensorMap& tensors, const std::string& name);

// Joins the weight's parts, and removes them from `tensors`. Errors name the tensor but not the file.
HostTensor take_mlx(TensorMap& tensors, const std::string& name, const std::vector<int64_t>& shape);

// The reverse, as a file has the parts: of a matrix in one of MLX's types or MXFP4, which has the weight's
// shape. Without data, they give only their types and shapes.
TensorMap mlx_parts(const std::string& name, const HostTensor& weight);

// What config.json's "quantization" says of such a type.
Json mlx_quantization_of(DType type);

}  // namespace temper
