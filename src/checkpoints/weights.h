#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/files.h"
#include "checkpoints/module.h"
#include "formats/safetensors.h"

namespace temper {

// Hands a model its tensors, one at a time.
class Weights {
 public:
  virtual ~Weights() = default;

  // Whether the tensor is stored, in any form, or was until it was taken. Weights that make up their tensors
  // have them all.
  virtual bool has(const std::string& /*name*/) const { return true; }
  // The type that take() will give, found without reading the tensor's values. If the tensor is missing, it
  // is a floating-point type, and take() reports the problem.
  virtual DType type_of(const std::string& /*name*/) const { return DType::kBF16; }
  // An Error unless the tensor is there with that shape, in a floating-point type. A matrix that is stored
  // quantised comes so instead, and a stack of them, [E, out, in], as one of [E * out, in]. The embeddings
  // and the head are decoded unless their rows are blocks, as GGUF's are. An adapter's tensors must be
  // floats.
  virtual HostTensor take(const std::string& name, const std::vector<int64_t>& shape) = 0;
  // An Error if any tensor was not taken: the loaded model would differ from the stored one.
  virtual void finish() {}
};

// Whether two tensors have the same type, shape and bytes.
bool are_equal(const HostTensor& a, const HostTensor& b);

// Decodes to f32 `count` rows of a matrix of floats or of any quantised type, from `first` on, with no gaps.
void decode_rows(const HostTensor& matrix, int64_t first, int64_t count, float* to);

// A quantised matrix in f32, or any other as it is.
HostTensor decoded(const HostTensor& matrix);

// The place in Hugging Face's order of a row of Q or K in Meta's and GGUF's. RoPE pairs a head's neighbouring
// rows in Meta's order, and row i with row i + head_size / 2 in Hugging Face's.
constexpr int64_t row_in_halves(int64_t row, int64_t head_size) {
  const int64_t within = row % head_size;
  return row - within + within / 2 + within % 2 * (head_size / 2);
}

// Whether stored_weights() gives some of these tensors as rows of blocks that are copies, where a GGUF file's
// would be views of the file.
bool has_repacked_weights(const TensorMap& tensors);

// `source` names the file or folder in messages.
std::unique_ptr<Weights> stored_weights(TensorMap tensors, const Path& source);

// Noise of the size that Transformers starts from, for benchmarks. `types` has the matrices that are not
// bf16.
std::unique_ptr<Weights> random_weights(uint64_t seed, std::map<std::string, DType> types = {});

}  // namespace temper
