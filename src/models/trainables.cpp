#include "models/trainables.h"

#include <algorithm>

namespace temper {

TensorMap Trainables::read(Field field) const {
  return read(
      [&](size_t /*group*/, const nn::Parameter& matrix) { return backend.read_floats(matrix.*field); });
}

TensorMap Trainables::read(
    const std::function<std::vector<float>(size_t, const nn::Parameter&)>& values_of) const {
  TensorMap tensors = constants;
  for (size_t i = 0; i < groups.size(); ++i) {
    for (const auto& [key, matrix] : groups[i].named())
      tensors[key] = HostTensor::from_floats(values_of(i, matrix), {matrix.value.rows, matrix.value.cols});
  }
  for (const auto& [alias, key] : aliases) tensors[alias] = tensors.at(key);
  return tensors;
}

void Trainables::write(Weights& source) const {
  for (const nn::ParameterGroup& group : groups) {
    for (const auto& [key, matrix] : group.named()) {
      const HostTensor stored = source.take(key, {matrix.value.rows, matrix.value.cols});
      backend.write(matrix.value, stored.type, stored.data);
    }
    group.refresh_working_copy(backend);
  }
}

void Trainables::restore(TensorMap tensors, const Path& file) const {
  std::erase_if(tensors, [&](const auto& each) {
    return constants.contains(each.first) || aliases.contains(each.first);
  });
  const auto stored = stored_weights(std::move(tensors), file);
  write(*stored);
  stored->finish();
}

void Trainables::for_each_piece(Field field, const std::function<void(const Tensor&)>& visit) const {
  constexpr int64_t kPieceValues = 1 << 20;
  for (const nn::ParameterGroup& group : groups) {
    const Tensor& vector = group.all().*field;
    for (int64_t first = 0; first < vector.cols; first += kPieceValues)
      visit(vector.slice_cols(first, std::min(kPieceValues, vector.cols - first)));
  }
}

}  // namespace temper
