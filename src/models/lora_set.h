#pragma once

#include <vector>

#include "checkpoints/adapter.h"
#include "models/language/decoder_config.h"
#include "nn/linear.h"

namespace temper {

// An adapter as PEFT starts one: A is uniform within 1 / sqrt(in), and B is zero. It is for the projections
// that `targets` names, as in Adapter, or else for all. A target that names none is an Error.
Adapter new_adapter(const DecoderConfig& config, int64_t rank, double alpha, uint64_t seed,
                    const std::set<std::string>& targets = {});
// The same for all of these projections, of any model.
Adapter new_adapter(const std::vector<Module>& modules, int64_t rank, double alpha, uint64_t seed);

// An adapter on the device, for a model's linear layers, which must outlive it.
class LoraSet {
 public:
  // A tensor that is missing, misshapen or meant for no projection is an Error. `config` is for an adapter
  // that may replace a decoder's embeddings.
  LoraSet(Backend& backend, std::vector<nn::Linear*> linears, Adapter adapter, bool trained,
          const DecoderConfig& config = {});

  // Makes an adapter that is not trained act as another of the same modules, rank and scale. read() does not
  // see it.
  void write(const Adapter& adapter) const;

  // Makes the layers use this adapter, or none at all.
  void bind() const;
  void unbind() const;
  // Call after bind() or write() where no other adapter shares the augmented weights. It runs ops.
  void reset_stored_b() const;

  const nn::Parameters& parameters() const { return parameters_; }
  int64_t parameter_count() const { return count_; }
  bool has_dropout() const { return settings_.dropout > 0; }
  // Empty unless the adapter replaces them. Where they are tied, both are the same matrix.
  const nn::Parameter& embedding() const { return embedding_; }
  const nn::Parameter& head() const { return head_; }

  // The adapter as it is now or, with &nn::Parameter::grad, its gradients.
  Adapter read(Tensor nn::Parameter::* which = &nn::Parameter::value) const;
  // Views of each matrix in parameters().all().value, without padding, under PEFT's keys.
  std::map<std::string, Tensor> matrices() const;

 private:
  struct Binding {
    nn::Parameter stacked_a;
    std::vector<std::optional<nn::Lora>> loras;  // for each projection
  };

  void lay_out(const DecoderConfig& config, bool trained);
  // Calls visit(PEFT's key, the matrix without its padding) for each matrix among the parameters.
  template <class Visit>
  void for_each_matrix(Tensor nn::Parameter::* which, Visit visit) const;

  Backend& backend_;
  std::vector<nn::Linear*> linears_;
  std::vector<Binding> bindings_;  // for each of those
  Adapter settings_;               // with no tensors but the frozen tables of one that is trained
  nn::Parameters parameters_;
  nn::Parameter embedding_, head_;  // among the parameters only if they are trained
  int64_t count_ = 0;
};

}  // namespace temper
