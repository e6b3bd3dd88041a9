#include "nn/tape.h"

#include "base/error.h"
#include "base/integers.h"

namespace temper::nn {

int64_t ActivationLayout::stride_for(int64_t width) const {
  return round_up(width, kRowAlignment) + spare_columns;
}

Tensor Tape::activation(int64_t tokens, int64_t width) {
  return backend_.scratch(backend_.activation_type(), layout_.rows_for(tokens), layout_.stride_for(width))
      .slice_rows(0, tokens)
      .slice_cols(0, width);
}

Tensor Tape::beside(const Tensor& whole, int64_t width) {
  if (width > layout_.spare_columns) return activation(whole.rows, width);
  TEMPER_ASSERT(whole.stride == layout_.stride_for(whole.cols));
  Tensor with_spare = whole;
  with_spare.cols = whole.stride;
  return with_spare.slice_cols(whole.stride - layout_.spare_columns, width);
}

Tensor Tape::rows(DType type, int64_t tokens, int64_t width, int64_t each) {
  return backend_.scratch(type, layout_.rows_for(tokens) * each, width).slice_rows(0, tokens * each);
}

Tensor Tape::per_token(DType type, int64_t rows, int64_t tokens) {
  return backend_.scratch(type, rows, layout_.rows_for(tokens)).slice_cols(0, tokens);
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

}  // namespace temper::nn
