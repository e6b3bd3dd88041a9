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

  // The type that take() will give, found without reading the tensor's values. If the tensor is missing, it
  // is a floating-point type, and take() reports the problem.
  virtual DType type_of(const std::string& /*name*/) const { return DType::kBF16; }
  // An Error unless the tensor is there with that shape, in a floating-point type. Only a layer's projection
  // (`*_proj.weight`) may instead come quantised.
  virtual HostTensor take(const std::string& name, const std::vector<int64_t>& shape) = 0;
  // An Error if any tensor was not taken: the model would be another than the one stored.
  virtual void finish() {}
};

// In type, shape and bytes.
bool are_equal(const HostTensor& a, const HostTensor& b);

// `source` names the file or folder in messages.
std::unique_ptr<Weights> stored_weights(TensorMap tensors, const Path& source);

// bf16 noise of the size that Transformers starts from, for benchmarks.
std::unique_ptr<Weights> random_weights(uint64_t seed);

}  // namespace temper
