#pragma once

#include <vector>

#include "checkpoints/adapter.h"
#include "checkpoints/module.h"
#include "models/trainables.h"
#include "nn/functional.h"
#include "nn/linear.h"

namespace temper {

// An adapter for these projections as PEFT starts one: A is uniform within 1 / sqrt(in), and B is zero.
Adapter new_adapter(const std::vector<Module>& modules, int64_t rank, double alpha, uint64_t seed);
// The projections among `modules` that `targets` names, as in Adapter, or else all but the auxiliary ones. As
// in PEFT, gate_proj and up_proj also name experts' gate_up_proj. A target that names none is an Error.
std::vector<Module> target_modules(std::vector<Module> modules, const std::set<std::string>& targets);
// How many of an adapter's values training would change.
int64_t trained_parameters(const Adapter& adapter);

// LoRA: an adapter on the device, for a model's linear layers and tables, which must outlive it.
class LoraSet final : public Tuning {
 public:
  // A tensor that is missing, misshapen or meant for no projection is an Error. `tables` may be replaced
  // whole. If the base ties them, the first stands for all. `modules` are those of the layers, if PEFT may
  // have any of them otherwise: see checkpoints/adapter_layout.h.
  LoraSet(Backend& backend, std::vector<nn::Linear*> linears, Adapter adapter, bool trained,
          std::vector<nn::Table*> tables = {}, bool tied_tables = false, std::vector<Module> modules = {});

  const Trainables& trainables() const override { return trainables_; }
  void save(const Path& folder, TensorMap values) const override {
    write_adapter(folder, with(std::move(values)));
  }

  // The adapter's settings, with these tensors.
  Adapter with(TensorMap values) const;
  // The adapter as it is now or, with &nn::Parameter::grad, its gradients.
  Adapter read(Trainables::Field field = &nn::Parameter::value) const {
    return with(trainables_.read(field));
  }
  // Makes an adapter that is not trained act as another of the same modules, rank and scale. read() does not
  // see the change.
  void write(const Adapter& adapter) const;
  bool has_dropout() const { return settings_.dropout > 0; }

  // Notes where the next layer of the model ends, while this adapter is bound.
  void add_layer(const std::vector<nn::Linear*>& linears);

  // Makes the model use this adapter, or none at all.
  void bind() const;
  void unbind() const;
  // Call after bind() or write() where no other adapter shares the augmented weights. It runs ops.
  void reset_stored_b() const;

 private:
  struct Binding {
    nn::Parameter stacked_a;
    float scale = 0;
    std::vector<std::optional<nn::Lora>> loras;  // for each projection
  };

  void settle_tables(bool tied);
  Module module_of(const nn::Projection& projection) const;
  void lay_out();
  void lay_out(nn::ParameterGroup& group, const nn::Linear& linear, Binding& binding, uint32_t& stream) const;
  void lay_out_experts(nn::ParameterGroup& group, const nn::Linear& linear, Binding& binding) const;
  void load_frozen_tables(Weights& stored);
  bool trains(const nn::Table& table) const;
  bool is_alias(const nn::Table& table) const {
    return settings_.ties_whole_modules && &table != tables_.front();
  }

  std::vector<nn::Linear*> linears_;
  std::vector<Module> modules_;
  std::map<std::string, size_t> module_numbers_;
  std::vector<Binding> bindings_;  // for each linear layer
  std::vector<nn::Table*> tables_;
  std::vector<nn::Parameter> replacements_;  // for each table; empty where the base's serves
  Adapter settings_;                         // without its tensors
  bool trained_;
  Trainables trainables_;
};

}  // namespace temper
