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

Parameters::Parameters(Backend& backend, int64_t size, bool trained) {
  const DType activation = backend.activation_type();
  all_.value = backend.allocate(DType::kF32, 1, size);
  all_.working = activation == DType::kF32 ? all_.value : backend.allocate(activation, 1, size);
  if (trained) all_.grad = backend.allocate(DType::kF32, 1, size);
}

int64_t Parameters::room_for(int64_t rows, int64_t cols) { return rows * round_up(cols, kRowAlignment); }

Parameter Parameters::take(int64_t rows, int64_t cols) {
  const int64_t first = taken_;
  taken_ += room_for(rows, cols);
  return each_of(all_, [&](const Tensor& whole) {
    const Tensor flat = whole.slice_cols(first, room_for(rows, cols));
    return Tensor{flat.buffer, flat.offset, flat.type, rows, cols, flat.cols / rows};
  });
}

void Parameters::refresh_working_copy(Backend& backend) const {
  if (!has_working_copy()) return;
  const auto copy = [&] { backend.run(ops::Copy{all_.value, all_.working}); };
  backend.prepare(copy);
  copy();
}

}  // namespace temper::nn
