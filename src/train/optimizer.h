#pragma once

#include "base/option.h"
#include "models/trainables.h"

namespace temper {

struct OptimizerOptions {
  double weight_decay = 0;
  double max_grad_norm = 1;  // 0 for no clipping
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double average_decay = 0;  // of a moving average of the values; 0 for none

  void declare(OptionTable& table) {
    const auto add = table.section({"Training"});
    add("weight-decay", weight_decay, "AdamW's weight decay", {.range = {0, 1e3}});
    add("max-grad-norm", max_grad_norm, "Clip gradients to this norm; 0 for never");
  }
};

// AdamW with gradient clipping, for parameters that must outlive it.
class Optimizer {
 public:
  Optimizer(const Trainables& trainables, const OptimizerOptions& options, bool eight_bit_moments);

  void dry_run() { update(0); }
  // Once, after Backend::prepare: the moving average starts at the values.
  void start_average();
  // Applies and clears the gradients, and returns their norm. If that is not finite, it only clears them.
  double step(double learning_rate);
  // What training has come to, as from Trainables::read(): the moving average if there is one.
  TensorMap result() const;

  // The moments and the average as a checkpoint holds them, which state_views() describes.
  TensorMap read_state() const;
  // A tensor that is missing or does not fit is an Error.
  void write_state(const TensorMap& state, int64_t steps_applied);

 private:
  struct Group {
    const nn::ParameterGroup& parameters;
    ops::AdamW adamw;
    Tensor decayed_sum;  // optional: the average over 1 - decay, which takes one op less to keep
  };

  double update(double learning_rate);
  std::map<std::string, Tensor> state_views() const;
  TensorMap places_of_matrices() const;

  const Trainables& trainables_;
  Backend& backend_;
  float decay_;
  Tensor norm_squared_;
  Tensor group_norm_squared_;  // only with several groups
  std::vector<Group> groups_;
  int64_t steps_applied_ = 0;
};

}  // namespace temper
