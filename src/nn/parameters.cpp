#include "nn/parameters.h"

#include "base/integers.h"

namespace temper::nn {
namespace {

template <class View>
Parameter each_of(const Parameter& whole, View view) {
  return {view(whole.value), view(whole.working), whole.grad ? view(whole.grad) : Tensor()};
}

}  // namespace

Parameter Parameter::slice_rows(int64_t first, int64_t count) const {
  return each_of(*this, [&](const Tensor& whole) { return whole.slice_rows(first, count); });
}

Parameter Parameter::slice_cols(int64_t first, int64_t count) const {
  return each_of(*this, [&](const Tensor& whole) { return whole.slice_cols(first, count); });
}

ParameterGroup::ParameterGroup(Backend& backend, int64_t size, bool trained) {
  const DType activation = backend.activation_type();
  all_.value = backend.allocate(DType::kF32, 1, size);
  all_.working = activation == DType::kF32 ? all_.value : backend.allocate(activation, 1, size);
  if (trained) all_.grad = backend.allocate(DType::kF32, 1, size);
}

int64_t ParameterGroup::room_for(int64_t rows, int64_t cols) { return rows * round_up(cols, kRowAlignment); }

Parameter ParameterGroup::take(int64_t rows, int64_t cols) {
  const int64_t first = taken_;
  taken_ += room_for(rows, cols);
  return each_of(all_, [&](const Tensor& whole) {
    const Tensor flat = whole.slice_cols(first, room_for(rows, cols));
    return Tensor{flat.buffer, flat.offset, flat.type, rows, cols, flat.cols / rows};
  });
}

int64_t ParameterGroup::first_element(const Parameter& matrix) const {
  return (matrix.value.offset - all_.value.offset) / size_of(DType::kF32);
}

Tensor ParameterGroup::view_in(const Tensor& vector, const Parameter& matrix) const {
  Tensor view = matrix.value;
  view.buffer = vector.buffer;
  view.offset += vector.offset - all_.value.offset;
  return view;
}

void ParameterGroup::refresh_working_copy(Backend& backend) const {
  if (!has_working_copy()) return;
  const auto copy = [&] { backend.run(ops::Copy{all_.value, all_.working}); };
  backend.prepare(copy);
  copy();
}

}  // namespace temper::nn
