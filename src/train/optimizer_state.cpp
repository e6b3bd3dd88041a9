#include "train/optimizer_state.h"

#include <array>
#include <cstring>

#include "base/error.h"

namespace temper {
namespace {

// Elements from the start of all parameters to one of their matrices.
int64_t first_element(const Tensor& matrix, const ops::AdamW& optimizer) {
  return (matrix.offset - optimizer.values.offset) / size_of(matrix.type);
}

// Where on the device each stored tensor belongs.
std::map<std::string, Tensor> moment_views(const Optimizer& trainer) {
  const ops::AdamW& optimizer = trainer.optimizer();
  std::map<std::string, Tensor> views;
  const auto add = [&](const char* prefix, const Tensor& vector) {
    for (const auto& [key, matrix] : matrices_in(vector, trainer)) views[prefix + key] = matrix;
  };
  if (optimizer.moment_scales) {
    views = {{"first_codes", optimizer.first_moment},
             {"second_codes", optimizer.second_moment},
             {"scales", optimizer.moment_scales}};
  } else {
    add("first/", optimizer.first_moment);
    add("second/", optimizer.second_moment);
  }
  if (trainer.decayed_sum()) add("decayed/", trainer.decayed_sum());
  return views;
}

TensorMap places_of_matrices(const Optimizer& trainer) {
  const ops::AdamW& optimizer = trainer.optimizer();
  TensorMap places;
  if (!optimizer.moment_scales) return places;
  for (const auto& [key, matrix] : trainer.adapter().matrices()) {
    // As bytes, since these may exceed 32 bits: two little-endian 64-bit integers.
    const auto place = std::make_shared<std::array<int64_t, 2>>(
        std::array<int64_t, 2>{first_element(matrix, optimizer), matrix.stride});
    places["place/" + key] = {DType::kU8, {2, sizeof(int64_t)}, place->data(), place};
  }
  return places;
}

const HostTensor& stored_moment(const TensorMap& state, const std::string& name, DType type,
                                const std::vector<int64_t>& shape) {
  const auto found = state.find(name);
  if (found == state.end() || found->second.type != type || found->second.shape != shape)
    fail("the optimiser's \"{}\" is missing or does not fit this adapter", name);
  return found->second;
}

}  // namespace

std::map<std::string, Tensor> matrices_in(const Tensor& vector, const Optimizer& trainer) {
  std::map<std::string, Tensor> views = trainer.adapter().matrices();
  for (auto& [key, view] : views) {
    view.offset = vector.offset + first_element(view, trainer.optimizer()) * size_of(vector.type);
    view.buffer = vector.buffer;
  }
  return views;
}

TensorMap read_optimizer_state(Backend& backend, const Optimizer& trainer) {
  TensorMap state = places_of_matrices(trainer);
  for (const auto& [name, view] : moment_views(trainer)) {
    const auto bytes = std::make_shared<std::vector<char>>(view.rows * view.cols * size_of(view.type));
    backend.read(view, view.type, bytes->data());
    state[name] = {view.type, {view.rows, view.cols}, bytes->data(), bytes};
  }
  return state;
}

void write_optimizer_state(Backend& backend, const Optimizer& trainer, const TensorMap& state) {
  for (const auto& [name, place] : places_of_matrices(trainer)) {
    if (std::memcmp(stored_moment(state, name, place.type, place.shape).data, place.data, place.bytes()) != 0)
      fail("the optimiser's \"{}\" is not where this release puts that matrix", name);
  }
  for (const auto& [name, view] : moment_views(trainer))
    backend.write(view, view.type, stored_moment(state, name, view.type, {view.rows, view.cols}).data);
}

}  // namespace temper
