#pragma once

#include <string>
#include <utility>
#include <vector>

#include "quant/host_tensor.h"

namespace temper {

using OrderedTensors = std::vector<std::pair<std::string, HostTensor>>;

// All that a safetensors file has before the bytes of these tensors, whose data is not looked at.
std::string safetensors_header(const OrderedTensors& tensors);

}  // namespace temper
