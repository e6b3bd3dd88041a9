#include "train/optimizer.h"

#include <array>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "base/integers.h"

namespace temper {
namespace {

const HostTensor& stored_moment(const TensorMap& state, const std::string& name, DType type,
                                const std::vector<int64_t>& shape) {
  const auto found = state.find(name);
  if (found == state.end() || found->second.type != type || found->second.shape != shape)
    fail("the optimiser's \"{}\" is missing or does not fit this adapter", name);
  return found->second;
}

}  // namespace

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

// Where on the device each tensor of a checkpoint belongs. The stored form is the same on every device.
//
// 32-bit moments are "first/KEY" and "second/KEY", shaped like the parameter KEY. The blocks of 8-bit moments
// run across matrices and their padding, so a group's are stored whole: "first_codes" and "second_codes"
// [1, n] and "scales" [2, blocks], with "/1" and so on after them for later groups. "place/KEY" then has a
// matrix's first element and its row stride. With a moving average, "decayed/KEY" is Group::decayed_sum.
std::map<std::string, Tensor> Optimizer::state_views() const {
  std::map<std::string, Tensor> views;
  for (size_t i = 0; i < groups_.size(); ++i) {
    const Group& group = groups_[i];
    const auto add = [&](const char* prefix, const Tensor& vector) {
      for (const auto& [key, matrix] : group.parameters.named())
        views[prefix + key] = group.parameters.view_in(vector, matrix);
    };
    if (group.adamw.moment_scales) {
      const std::string suffix = i == 0 ? "" : fmt::format("/{}", i);
      views["first_codes" + suffix] = group.adamw.first_moment;
      views["second_codes" + suffix] = group.adamw.second_moment;
      views["scales" + suffix] = group.adamw.moment_scales;
    } else {
      add("first/", group.adamw.first_moment);
      add("second/", group.adamw.second_moment);
    }
    if (group.decayed_sum) add("decayed/", group.decayed_sum);
  }
  return views;
}

TensorMap Optimizer::places_of_matrices() const {
  TensorMap places;
  for (const Group& group : groups_) {
    if (!group.adamw.moment_scales) continue;
    for (const auto& [key, matrix] : group.parameters.named()) {
      // As bytes, since the numbers may exceed 32 bits: two little-endian 64-bit integers.
      const auto place = std::make_shared<std::array<int64_t, 2>>(
          std::array<int64_t, 2>{group.parameters.first_element(matrix), matrix.value.stride});
      places["place/" + key] = {DType::kU8, {2, sizeof(int64_t)}, place->data(), place};
    }
  }
  return places;
}

TensorMap Optimizer::read_state() const {
  TensorMap state = places_of_matrices();
  for (const auto& [name, view] : state_views()) state[name] = backend_.read(view);
  return state;
}

void Optimizer::write_state(const TensorMap& state, int64_t steps_applied) {
  for (const auto& [name, place] : places_of_matrices()) {
    if (std::memcmp(stored_moment(state, name, place.type, place.shape).data, place.data, place.bytes()) != 0)
      fail("the optimiser's \"{}\" is not where this release puts that matrix", name);
  }
  for (const auto& [name, view] : state_views())
    backend_.write(view, view.type, stored_moment(state, name, view.type, {view.rows, view.cols}).data);
  steps_applied_ = steps_applied;
}

}  // namespace temper
