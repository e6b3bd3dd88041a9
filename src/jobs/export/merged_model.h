#pragma once

#include <functional>
#include <optional>
#include <string>

#include "checkpoints/merged_tensor.h"
#include "models/language/decoder_config.h"
#include "models/language/model_spec.h"

namespace temper {

// Called after each module, with how many are written of how many.
using ExportProgress = std::function<void(size_t, size_t)>;

// By module and in the model's layout, for each that the adapter adapts. An Error names any tensor that is
// missing, misshapen or meant for no module.
std::map<std::string, LoraPair> lora_pairs(const Adapter& adapter, const DecoderConfig& config);

// Only these of a bias's values, which belong to a weight's rows; or all if `rows` is empty.
MergedTensor with_bias_rows(MergedTensor bias, std::vector<int64_t> rows);

// A base with its adapter, if it has one, a tensor at a time. Each can be taken once.
class MergedModel {
 public:
  // `quantize` rounds the projections first, as it did for training.
  MergedModel(ModelSpec model, std::optional<DType> quantize, Fidelity fidelity, int threads);

  // The base's, except that a head which no longer equals the embeddings is untied.
  const DecoderConfig& config() const { return config_; }
  int threads() const { return threads_; }
  // How many tensors the adapter changes.
  int64_t adapted_tensors() const { return adapted_tensors_; }

  // Of a module of all_modules(config()), in the model's order. What the adapter changes is rounded
  // stochastically.
  MergedTensor weight(const Module& module);
  MergedTensor bias(const Module& module);
  // The type of a weight that is neither adapted nor quantised by us.
  std::optional<DType> unchanged_type(const Module& module) const;
  // An Error if the base has a tensor that was not taken.
  void finish() { weights_->finish(); }

 private:
  std::unique_ptr<Weights> weights_;
  DecoderConfig config_;
  std::optional<DType> quantize_;
  Fidelity fidelity_;
  int threads_;
  Adapter settings_;  // without tensors
  std::map<std::string, LoraPair> pairs_;
  TensorMap tables_;  // by module: the embeddings and the head, if the adapter replaces either
  int64_t adapted_tensors_ = 0;
};

}  // namespace temper
