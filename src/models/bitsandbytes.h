#pragma once

#include <optional>
#include <string>
#include <vector>

#include "formats/safetensors.h"
#include "models/json_fields.h"

// Checkpoints that Transformers saved with bitsandbytes, where one matrix is several tensors.
namespace temper {

// An Error unless config.json's "quantization_config" is absent or describes such a checkpoint.
void check_quantization_config(const JsonFields& config);

// How the weight `name` is quantised, if it is. Only names and types are looked at.
std::optional<DType> bitsandbytes_type(const TensorMap& tensors, const std::string& name);

// Joins the parts of a weight that bitsandbytes_type() knows, and removes them from `tensors`. Errors name
// the tensor but not the file.
HostTensor take_bitsandbytes(TensorMap& tensors, const std::string& name, int64_t rows, int64_t cols);

}  // namespace temper
