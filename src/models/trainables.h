#pragma once

#include <functional>
#include <map>

#include "checkpoints/weights.h"
#include "nn/parameters.h"

namespace temper {

// Named parameters in flat groups: all that the optimiser, checkpoints and ranks see of what is trained.
struct Trainables {
  using Field = Tensor nn::Parameter::*;

  Backend& backend;
  std::vector<nn::ParameterGroup> groups;
  TensorMap constants;                         // frozen, but stored with the parameters
  std::map<std::string, std::string> aliases;  // a tied matrix's second key, and its first
  // Optional: where each layer's matrices end in the first group, which starts with them.
  std::vector<int64_t> layer_ends;
  // While it is set, a backward pass calls it as soon as it has given its last op for a layer's gradients.
  mutable std::function<void(int64_t layer)> after_layer;

  // In f32 under their keys, with the constants and aliases.
  TensorMap read(Field field = &nn::Parameter::value) const;
  // The same with other values, which `values_of` gives for a parameter in groups[group].
  TensorMap read(
      const std::function<std::vector<float>(size_t group, const nn::Parameter&)>& values_of) const;
  // Sets every parameter. One that `source` lacks, or has in another shape, is an Error.
  void write(Weights& source) const;
  // The same from what read() gave and `file` held, in which a tensor too many is an Error as well.
  void restore(TensorMap tensors, const Path& file) const;
  // Goes through the groups' vectors in pieces that are small enough to copy to the host.
  void for_each_piece(Field field, const std::function<void(const Tensor&)>& visit) const;
};

// A way to tune a model, attached to its linear layers.
class Tuning {
 public:
  virtual ~Tuning() = default;

  virtual const Trainables& trainables() const = 0;
  // Writes the tune that has these values, which are as from Trainables::read().
  virtual void save(const Path& folder, TensorMap values) const = 0;
};

}  // namespace temper
