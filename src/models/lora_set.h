#pragma once

#include <vector>

#include "models/adapter.h"
#include "models/decoder_config.h"
#include "nn/linear.h"

namespace temper {

// An adapter for every projection, as PEFT starts one: A is uniform within 1 / sqrt(in), and B is zero.
Adapter new_adapter(const DecoderConfig& config, int64_t rank, double alpha, uint64_t seed);

// An adapter on the device, attached to a model's linear layers, which must outlive it.
class LoraSet {
 public:
  // A tensor that is missing, misshapen or meant for no projection is an Error.
  LoraSet(Backend& backend, std::vector<nn::Linear*> linears, Adapter adapter, bool trained);

  const nn::Parameters& parameters() const { return parameters_; }
  int64_t parameter_count() const { return count_; }

  // The adapter as it is now or, with &nn::Parameter::grad, its gradients.
  Adapter read(Tensor nn::Parameter::* which = &nn::Parameter::value) const;
  // Views of each A and B in parameters().all().value, without padding, under PEFT's keys.
  std::map<std::string, Tensor> matrices() const;

 private:
  // Calls visit(PEFT's key, the matrix without its padding) for each A and B.
  template <class Visit>
  void for_each_matrix(Tensor nn::Parameter::* which, Visit visit) const;

  Backend& backend_;
  std::vector<nn::Linear*> linears_;
  Adapter settings_;  // without tensors
  nn::Parameters parameters_;
  int64_t count_ = 0;
};

}  // namespace temper
