#pragma once

#include <optional>
#include <string>

#include "base/host_tensor.h"

namespace temper {

// A module's LoRA matrices, in floating point.
struct LoraPair {
  HostTensor a;  // [rank, in]
  HostTensor b;  // [out, rank]
};

// The tensor `factor * (base + scale * B A + addend)`, which is worked out a few rows at a time.
struct MergedTensor {
  std::string name;  // for messages
  HostTensor base;   // of any type
  std::optional<LoraPair> lora;
  float scale = 1;
  float addend = 0;
  float factor = 1;

  // The sums are in f32, and rounded to `type` once. A value that `type` cannot hold is an Error. The bytes
  // do not depend on `threads`, where 0 means one for each core.
  HostTensor as(DType type, int threads) const;
};

}  // namespace temper
