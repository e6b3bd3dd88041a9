#include "nn/tape.h"

namespace temper::nn {

Tensor Tape::activation(int64_t tokens, int64_t width) {
  return backend_.scratch(backend_.activation_type(), capacity_, width).slice_rows(0, tokens);
}

Tensor Tape::per_token(DType type, int64_t rows, int64_t tokens) {
  return backend_.scratch(type, rows, capacity_).slice_cols(0, tokens);
}

Var Tape::result(Tensor value, bool trained) const {
  return {std::move(value), recording_ && trained ? std::make_shared<Tensor>() : nullptr};
}

void Tape::add_gradient(const Gradient& gradient, Tensor contribution) {
  if (!gradient) return;
  if (!*gradient) {
    *gradient = std::move(contribution);
    return;
  }
  *gradient = take_exclusive(gradient);
  run(ops::Copy{contribution, *gradient, true});
}

Tensor Tape::take_exclusive(const Gradient& gradient) {
  Tensor value = take(gradient);
  if (value.buffer.use_count() == 1) return value;
  Tensor copy = like(value);
  run(ops::Copy{value, copy});
  return copy;
}

void Tape::backward() {
  while (!steps_.empty()) {
    const auto step = std::move(steps_.back());
    steps_.pop_back();
    step(*this);
  }
}

Var Tape::recompute(const Var& x, const std::function<Var(Tape&, const Var&)>& function) {
  Tape forgetful(backend_, capacity_, false);
  Var y = result(function(forgetful, {x.value, nullptr}).value, true);
  if (!y.gradient) return y;
  record([x, function, gradient = y.gradient](Tape& tape) {
    Tape again(tape.backend(), tape.capacity(), true);
    const Gradient inner = function(again, x).gradient;
    again.add_gradient(inner, take(gradient));
    again.backward();
  });
  return y;
}

}  // namespace temper::nn
