#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/files.h"
#include "formats/safetensors.h"

namespace temper {

// Hands a model its tensors, one at a time.
class Weights {
 public:
  virtual ~Weights() = default;

  // An Error unless the tensor is there with that shape, in a floating-point type.
  virtual HostTensor take(const std::string& name, const std::vector<int64_t>& shape) = 0;
  // For a tensor that should be a copy of `original`, and need not be stored: true if it is stored and
  // differs. Otherwise it counts as taken.
  virtual bool differs(const std::string& /*name*/, const HostTensor& /*original*/) { return false; }
  // An Error if any tensor was not taken: the model would be another than the one stored.
  virtual void finish() {}
};

// `source` names the file or folder in messages.
std::unique_ptr<Weights> stored_weights(TensorMap tensors, const Path& source);

// bf16 noise of the size that Transformers starts from, for benchmarks.
std::unique_ptr<Weights> random_weights(uint64_t seed);

}  // namespace temper
