#pragma once

#include "base/option.h"
#include "models/lora_set.h"
#include "train/loss.h"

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

struct StepResult {
  Loss loss;
  double grad_norm = 0;  // before clipping. If it is not finite, the step changed nothing
  int64_t tokens = 0;
  double seconds = 0;
  double exchange_seconds = 0;  // of those, to add up the ranks' gradients

  double tokens_per_second() const { return static_cast<double>(tokens) / seconds; }
};

// AdamW on an adapter that is trained, for a model of any kind. Several ranks each have all of it, and apply
// the sum of their gradients.
class Optimizer {
 public:
  Optimizer(Backend& backend, const LoraSet& adapter, const Plan& plan, const OptimizerOptions& options,
            Ranks& ranks = Ranks::alone());

  const LoraSet& adapter() const { return adapter_; }
  // What the run has come to: the moving average if there is one, or else the adapter.
  Adapter result() const;

  // For checkpoints: AdamW's tensors, and how many steps have changed them.
  const ops::AdamW& optimizer() const { return update_; }
  void set_steps_applied(int64_t steps) { update_.step = steps + 1; }
  // Like optimizer().values, or empty: the average divided by 1 - decay, which takes one op less to keep.
  const Tensor& decayed_sum() const { return decayed_sum_; }
  // Goes through a vector like optimizer().values in pieces that are small enough to copy to the host.
  static void for_each_piece(const Tensor& vector, const std::function<void(const Tensor&)>& visit);

 protected:
  Ranks& ranks() const { return ranks_; }
  // Once, before the first step.
  void prepare(const std::function<void()>& dry_run_passes);
  // `add_gradients` finds this rank's, and the loss over all ranks, of a step with this many tokens.
  StepResult take_step(double learning_rate, int64_t tokens, const std::function<Loss()>& add_gradients);

 private:
  void add_up_gradients();
  double apply_gradients(double learning_rate);

  Backend& backend_;
  Ranks& ranks_;
  const LoraSet& adapter_;
  ops::AdamW update_;
  float decay_;
  Tensor decayed_sum_;
  std::vector<float> exchanged_;  // a piece of the gradients
};

}  // namespace temper
