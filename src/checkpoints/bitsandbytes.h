#pragma once

#include <optional>
#include <string>

#include "base/json_fwd.h"
#include "formats/safetensors.h"

// Checkpoints that Transformers saved with bitsandbytes, where one matrix is several tensors.
namespace temper {

// How the weight `name` is quantised, if it is. Only names and types are looked at.
std::optional<DType> bitsandbytes_type(const TensorMap& tensors, const std::string& name);

// Joins the parts of a weight that bitsandbytes_type() knows, and removes them from `tensors`. Errors name
// the tensor but not the file.
HostTensor take_bitsandbytes(TensorMap& tensors, const std::string& name, const std::vector<int64_t>& shape);

// Splits a kNF4 matrix into the tensors that stand for the weight `name`. Transformers decodes them to
// `decoded_type`, such as "bfloat16". A matrix without data gives only their types and shapes.
TensorMap bitsandbytes_parts(const std::string& name, const HostTensor& matrix,
                             std::string_view decoded_type);

// config.json's "quantization_config" for a checkpoint whose projections are in kNF4.
Json bitsandbytes_config(std::string_view decoded_type);

}  // namespace temper
