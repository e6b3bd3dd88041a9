#include "nn/linear.h"

#include <algorithm>

#include "nn/lora.h"

namespace temper::nn {

std::array<Columns, 2> Linear::halves() const {
  if (projections.size() == 2) return {projections[0].columns, projections[1].columns};
  return {{{0, out() / 2}, {out() / 2, out() / 2}}};
}

bool Linear::is_contiguous() const {
  return std::all_of(projections.begin(), projections.end() - 1,
                     [](const Projection& p) { return p.columns.count % kRowAlignment == 0; });
}

Tensor output_of(Tape& tape, const Linear& layer, const Tensor& x, const Tensor& down, const Tensor& addend,
                 Tensor y) {
  if (!y) y = tape.activation(x.rows, layer.out());
  if (const Tensor augmented = augmented_weight(tape, layer, x.rows)) {
    tape.run(ops::Matmul{.a = x,
                         .b = augmented.slice_rows(0, layer.out()).slice_cols(0, layer.in()),
                         .extra_a = down,
                         .extra_b = down ? current_b(tape, layer, augmented) : Tensor(),
                         .out = y,
                         .addend = addend});
  } else {
    for (const auto& [name, weight, columns, lora] : layer.projections) {
      tape.run(ops::Matmul{.a = x,
                           .b = weight,
                           .extra_a = lora ? lora->stacked.of(down) : Tensor(),
                           .extra_b = lora ? lora->b.working : Tensor(),
                           .out = columns.of(y),
                           .addend = addend ? columns.of(addend) : Tensor()});
    }
  }
  if (layer.bias) tape.run(ops::ScaleBiasCap{y, layer.bias});
  return y;
}

Tensor input_gradient(Tape& tape, const Linear& layer, const Tensor& dy, const Tensor& grad_down,
                      const Tensor& addend) {
  Tensor dx = tape.activation(dy.rows, layer.in());
  if (const Tensor augmented = augmented_weight(tape, layer, dy.rows)) {
    const Tensor left = augmented.slice_cols(0, layer.in());
    const Tensor a = grad_down ? left.slice_rows(layer.out(), grad_down.cols) : Tensor();
    if (a) tape.run(ops::Copy{layer.lora.a.working, a});
    tape.run(ops::Matmul{.layout = ops::Layout::kNN,
                         .a = dy,
                         .b = left.slice_rows(0, layer.out()),
                         .extra_a = grad_down,
                         .extra_b = a,
                         .out = dx,
                         .addend = addend});
    return dx;
  }
  for (const auto& [name, weight, columns, lora] : layer.projections) {
    tape.run(ops::Matmul{.layout = ops::Layout::kNN,
                         .a = columns.of(dy),
                         .b = weight,
                         .extra_a = lora && grad_down ? lora->stacked.of(grad_down) : Tensor(),
                         .extra_b = lora && grad_down ? layer.lora.a_of(*lora).working : Tensor(),
                         .out = dx,
                         .accumulate = columns.first > 0,
                         .addend = columns.first > 0 ? Tensor() : addend});
  }
  return dx;
}

namespace {

Var with_backward(Tape& tape, const Linear& layer, const Var& x, const Var& addend, const Tensor& down,
                  const Tensor& y) {
  const auto backward = [&layer, down, input = down ? x.value : Tensor(), of_x = x.gradient,
                         of_addend = addend.gradient](Tape& back, const Gradient& of_y) {
    const Tensor dy = take(of_y);
    const Tensor grad_down = lora_up_backward(back, layer, down, dy);
    // With dropout, A's share of dx passes through the mask, and so cannot join the large product.
    const bool drops = down && layer.lora.drops(back);
    if (down && !drops) lora_down_backward(back, layer, input, grad_down);
    // What x's other users have contributed joins the product.
    Tensor dx = of_x ? input_gradient(back, layer, dy, drops ? Tensor() : grad_down, take(of_x)) : Tensor();
    if (drops) lora_down_backward(back, layer, input, grad_down, dx);
    back.add_gradient(of_x, std::move(dx));
    back.add_gradient(of_addend, dy);
  };
  return tape.result(y, x.gradient || addend.gradient || down, backward);
}

}  // namespace

Var linear(Tape& tape, const Linear& layer, const Var& x, const Var& addend, Result result) {
  const Tensor down = lora_down(tape, layer, x.value);
  return with_backward(
      tape, layer, x, addend, down,
      result == Result::kWanted ? output_of(tape, layer, x.value, down, addend.value) : Tensor());
}

Var linear_to_f32(Tape& tape, const Linear& layer, const Var& x) {
  const Tensor down = lora_down(tape, layer, x.value);
  const Tensor y = tape.rows(DType::kF32, x.value.rows, layer.out());
  return with_backward(tape, layer, x, {}, down, output_of(tape, layer, x.value, down, {}, y));
}

}  // namespace temper::nn
