#pragma once

#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include "quant/dtype.h"

namespace temper {

// A view of a storage. Its numbers count elements and are not negative, but may lie about the storage.
struct PickledTensor {
  DType type = DType::kF32;
  std::string_view storage;  // its key in the archive
  int64_t storage_count = 0;
  int64_t offset = 0;
  std::vector<int64_t> shape, strides;  // equally long
};

// Reads the pickle that torch.save writes for a dictionary of tensors. Nothing is imported or called: the few
// globals that such a pickle names are recognised, and any other is refused. The views point into `pickle`.
std::map<std::string_view, PickledTensor> parse_state_dict(std::string_view pickle);

}  // namespace temper
