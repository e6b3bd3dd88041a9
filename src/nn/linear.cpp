#include "nn/linear.h"

#include <algorithm>

#include "nn/fp8.h"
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

Tensor output_of(Tape& tape, const Linear& layer, const Var& input, const Tensor& down, const Tensor& addend,
                 Tensor y) {
  const Tensor& x = input.value;
  if (!y) y = tape.activation(x.rows, layer.out());
  if (uses_fp8(tape, layer, x)) {
    if (down) lora_up(tape, layer, down, addend, y);
    if (!down && addend) tape.run(ops::Copy{addend, y});
    multiply_in_fp8(tape, layer, false, x, input.fp8, y, down || addend);
  } else if (const Tensor augmented = augmented_weight(tape, layer, x.rows)) {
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

namespace {

// With LoRA's share if `grad_down` is given.
void multiply_back(Tape& tape, const Linear& layer, const Tensor& dy, const Tensor& grad_down,
                   const Tensor& addend, bool accumulate, const Tensor& dx) {
  ops::Matmul op{.layout = ops::Layout::kNN, .out = dx, .accumulate = accumulate, .addend = addend};
  if (const Tensor augmented = augmented_weight(tape, layer, dy.rows)) {
    const Tensor left = augmented.slice_cols(0, layer.in());
    op.a = dy;
    op.b = left.slice_rows(0, layer.out());
    op.extra_a = grad_down;
    if (grad_down) op.extra_b = left.slice_rows(layer.out(), grad_down.cols);
    if (grad_down) tape.run(ops::Copy{layer.lora.a.working, op.extra_b});
    return tape.run(op);
  }
  for (const auto& [name, weight, columns, lora] : layer.projections) {
    op.a = columns.of(dy);
    op.b = weight;
    op.extra_a = lora && grad_down ? lora->stacked.of(grad_down) : Tensor();
    op.extra_b = lora && grad_down ? layer.lora.a_of(*lora).working : Tensor();
    tape.run(op);
    op.accumulate = true;
    op.addend = {};
  }
}

Var with_backward(Tape& tape, const Linear& layer, const Var& x, const Var& addend, const Tensor& down,
                  const Tensor& y) {
  const auto rounded = rounded_gradient_for(tape, layer, x.value);
  const auto backward = [&layer, down, rounded, mask = layer.lora.mask(tape),
                         input = down ? x.value : Tensor(), of_x = x.gradient,
                         of_addend = addend.gradient](Tape& back, const Gradient& of_y) {
    const Var dy = take_rounded(of_y, rounded);
    const Tensor grad_down = lora_up_backward(back, layer, down, dy.value, mask);
    if (down) lora_down_backward(back, layer, input, grad_down, mask);
    // What x's other users have contributed joins the product.
    if (of_x) back.add_gradient(of_x, input_gradient(back, layer, dy, grad_down, mask, take(of_x)));
    back.add_gradient(of_addend, dy.value);
  };
  Var out = tape.result(y, x.gradient || addend.gradient || down, backward);
  if (x.gradient) out.rounded_gradient = rounded;
  return out;
}

}  // namespace

Tensor input_gradient(Tape& tape, const Linear& layer, const Var& dy, const Tensor& grad_down,
                      const ops::DropoutMask& mask, const Tensor& addend) {
  Tensor dx = tape.activation(dy.value.rows, layer.in());
  const bool in_fp8 = uses_fp8(tape, layer, dy.value);
  // A's share cannot join a product in FP8, nor any once it has passed through a mask. Then it goes first.
  const bool goes_first = grad_down && (in_fp8 || mask.keys);
  if (goes_first) lora_input_gradient(tape, layer, grad_down, mask, addend, dx);
  if (in_fp8) {
    if (!goes_first && addend) tape.run(ops::Copy{addend, dx});
    multiply_in_fp8(tape, layer, true, dy.value, dy.fp8, dx, goes_first || addend);
  } else if (goes_first) {
    multiply_back(tape, layer, dy.value, {}, {}, true, dx);
  } else {
    multiply_back(tape, layer, dy.value, grad_down, addend, false, dx);
  }
  return dx;
}

std::shared_ptr<RoundedGradient> rounded_gradient_for(const Tape& tape, const Linear& layer,
                                                      const Tensor& x) {
  return tape.recording() && uses_fp8(tape, layer, x) ? std::make_shared<RoundedGradient>() : nullptr;
}

Var take_rounded(const Gradient& gradient, const std::shared_ptr<RoundedGradient>& rounded) {
  Var taken{take(gradient)};
  if (!rounded) return taken;
  const auto [exact, fp8] = std::exchange(*rounded, {});
  // Each block of the workspace has an owner of its own, even in a dry run.
  if (!exact.buffer.owner_before(taken.value.buffer) && !taken.value.buffer.owner_before(exact.buffer))
    taken.fp8 = fp8;
  return taken;
}

Var linear(Tape& tape, const Linear& layer, const Var& x, const Var& addend, Result result) {
  const Tensor down = lora_down(tape, layer, x.value);
  return with_backward(tape, layer, x, addend, down,
                       result == Result::kWanted ? output_of(tape, layer, x, down, addend.value) : Tensor());
}

Var linear_to_f32(Tape& tape, const Linear& layer, const Var& x) {
  const Tensor down = lora_down(tape, layer, x.value);
  const Tensor y = tape.rows(DType::kF32, x.value.rows, layer.out());
  return with_backward(tape, layer, x, {}, down, output_of(tape, layer, x, down, {}, y));
}

}  // namespace temper::nn
