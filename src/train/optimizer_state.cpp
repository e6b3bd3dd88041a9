// The optimiser's state as a checkpoint holds it, which is the same on every device.
//
// 32-bit moments are "first/KEY" and "second/KEY", shaped like the parameter KEY. The blocks of 8-bit moments
// run across matrices and their padding, so a group's are stored whole: "first_codes" and "second_codes"
// [1, n] and "scales" [2, blocks], with "/1" and so on after them for later groups. "place/KEY" then has a
// matrix's first element and its row stride. With a moving average, "decayed/KEY" is Group::decayed_sum.

#include <array>
#include <cstring>

#include "base/error.h"
#include "train/optimizer.h"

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

// Where on the device each stored tensor belongs.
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
  for (const auto& [name, view] : state_views()) {
    const auto bytes = std::make_shared<std::vector<char>>(view.rows * view.cols * size_of(view.type));
    backend_.read(view, view.type, bytes->data());
    state[name] = {view.type, {view.rows, view.cols}, bytes->data(), bytes};
  }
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
