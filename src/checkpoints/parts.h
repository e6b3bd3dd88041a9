#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/safetensors.h"

// For readers of quantised checkpoints, where one weight is several tensors. Errors name the tensor but not
// the file.
namespace temper {

// Another tensor of the weight's module.
std::string sibling(const std::string& weight, const char* leaf);

// Removes a tensor from `tensors`. An Error if it is missing, or has not that type and shape.
HostTensor take_part(TensorMap& tensors, const std::string& name);
HostTensor take_part(TensorMap& tensors, const std::string& name, DType type,
                     const std::vector<int64_t>& shape);

[[noreturn]] void reject_part(const std::string& name, const HostTensor& part, std::string_view wanted);

// The values of a part of floats. An Error unless all are finite.
std::vector<float> finite_values(const std::string& name, const HostTensor& part);

// `shape` with other extents in place of its last.
std::vector<int64_t> with_last(std::vector<int64_t> shape, std::initializer_list<int64_t> extents);

}  // namespace temper
