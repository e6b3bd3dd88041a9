#include "train/optimizer.h"

#include <cmath>

#include "base/integers.h"

namespace temper {

Optimizer::Optimizer(const Trainables& trainables, const OptimizerOptions& options, bool eight_bit_moments)
    : trainables_(trainables),
      backend_(trainables.backend),
      decay_(static_cast<float>(options.average_decay)),
      norm_squared_(backend_.allocate(DType::kF32, 1, 1)) {
  if (trainables.groups.size() > 1) group_norm_squared_ = backend_.allocate(DType::kF32, 1, 1);
  const DType moment = eight_bit_moments ? DType::kU8 : DType::kF32;
  for (const nn::ParameterGroup& parameters : trainables.groups) {
    const nn::Parameter& all = parameters.all();
    const int64_t count = all.value.cols;
    ops::AdamW adamw{.values = all.value,
                     .grads = all.grad,
                     .first_moment = backend_.allocate(moment, 1, count),
                     .second_moment = backend_.allocate(moment, 1, count),
                     .working = parameters.has_working_copy() ? all.working : Tensor(),
                     .norm_squared = norm_squared_,
                     .max_norm = static_cast<float>(options.max_grad_norm),
                     .beta1 = static_cast<float>(options.beta1),
                     .beta2 = static_cast<float>(options.beta2),
                     .epsilon = static_cast<float>(options.epsilon),
                     .weight_decay = static_cast<float>(options.weight_decay)};
    if (eight_bit_moments)
      adamw.moment_scales = backend_.allocate(DType::kF32, 2, ceil_div(count, ops::kMomentBlock));
    groups_.push_back({parameters, adamw, decay_ > 0 ? backend_.allocate(DType::kF32, 1, count) : Tensor()});
  }
}

void Optimizer::start_average() {
  for (const auto& [parameters, adamw, decayed_sum] : groups_) {
    if (!decayed_sum) continue;
    backend_.run(ops::Copy{adamw.values, decayed_sum, true});
    backend_.run(ops::ScaleBiasCap{.x = decayed_sum, .scale = 1 / (1 - decay_)});
  }
}

double Optimizer::update(double learning_rate) {
  backend_.run(ops::SumOfSquares{groups_.front().adamw.grads, norm_squared_});
  for (size_t i = 1; i < groups_.size(); ++i) {
    backend_.run(ops::SumOfSquares{groups_[i].adamw.grads, group_norm_squared_});
    backend_.run(ops::Copy{group_norm_squared_, norm_squared_, true});
  }
  for (Group& group : groups_) {
    group.adamw.learning_rate = static_cast<float>(learning_rate);
    group.adamw.step = steps_applied_ + 1;
    backend_.run(group.adamw);
  }
  const double norm = std::sqrt(backend_.read_floats(norm_squared_).front());
  for (const auto& [parameters, adamw, decayed_sum] : groups_) {
    if (!decayed_sum || !std::isfinite(norm)) continue;
    backend_.run(ops::ScaleBiasCap{.x = decayed_sum, .scale = decay_});
    backend_.run(ops::Copy{adamw.values, decayed_sum, true});
  }
  return norm;
}

double Optimizer::step(double learning_rate) {
  const double norm = update(learning_rate);
  if (std::isfinite(norm)) ++steps_applied_;
  return norm;
}

TensorMap Optimizer::result() const {
  if (decay_ == 0) return trainables_.read();
  return trainables_.read([&](size_t group, const nn::Parameter& matrix) {
    const auto& [parameters, adamw, decayed_sum] = groups_[group];
    std::vector<float> values = backend_.read_floats(parameters.view_in(decayed_sum, matrix));
    for (float& value : values) value *= 1 - decay_;
    return values;
  });
}

}  // namespace temper
