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
std::map<std::string, Tensor> moment_views(const LoraSet& adapter, const ops::AdamW& optimizer) {
  if (optimizer.moment_scales) {
    return {{"first_codes", optimizer.first_moment},
            {"second_codes", optimizer.second_moment},
            {"scales", optimizer.moment_scales}};
  }
  std::map<std::string, Tensor> views;
  for (const auto& [key, matrix] : adapter.matrices()) {
    for (const auto& [prefix, moment] :
         {std::pair{"first/", optimizer.first_moment}, {"second/", optimizer.second_moment}}) {
      Tensor& view = views[prefix + key] = matrix;
      view.buffer = moment.buffer;
      view.offset = moment.offset + first_element(matrix, optimizer) * size_of(moment.type);
    }
  }
  return views;
}

TensorMap places_of_matrices(const LoraSet& adapter, const ops::AdamW& optimizer) {
  TensorMap places;
  if (!optimizer.moment_scales) return places;
  for (const auto& [key, matrix] : adapter.matrices()) {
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

TensorMap read_optimizer_state(Backend& backend, const LoraSet& adapter, const ops::AdamW& optimizer) {
  TensorMap state = places_of_matrices(adapter, optimizer);
  for (const auto& [name, view] : moment_views(adapter, optimizer)) {
    const auto bytes = std::make_shared<std::vector<char>>(view.rows * view.cols * size_of(view.type));
    backend.read(view, view.type, bytes->data());
    state[name] = {view.type, {view.rows, view.cols}, bytes->data(), bytes};
  }
  return state;
}

void write_optimizer_state(Backend& backend, const LoraSet& adapter, const ops::AdamW& optimizer,
                           const TensorMap& state) {
  for (const auto& [name, place] : places_of_matrices(adapter, optimizer)) {
    if (std::memcmp(stored_moment(state, name, place.type, place.shape).data, place.data, place.bytes()) != 0)
      fail("the optimiser's \"{}\" is not where this release puts that matrix", name);
  }
  for (const auto& [name, view] : moment_views(adapter, optimizer))
    backend.write(view, view.type, stored_moment(state, name, view.type, {view.rows, view.cols}).data);
}

}  // namespace temper
