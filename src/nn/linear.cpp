#include "nn/linear.h"

// With t = scale * x A^T, a projection is y = x W^T + t B^T. Going back, with u = scale * dy B:
//   dB = dy^T t,   dA = u^T x,   dx = dy W + u A.
// The second terms of y and dx ride along with the first, so neither output is written twice.
namespace temper::nn {
namespace {

using enum ops::Layout;

Tensor part_of(const Tensor& stacked, const Lora& lora) {
  return stacked.slice_cols(lora.first, lora.b.value.cols);
}

struct Saved {
  Tensor x;  // only with LoRA
  Tensor t;
  Gradient of_x;
  std::vector<Gradient> of_outputs;
};

void linear_backward(Tape& tape, const Linear& layer, const Saved& saved) {
  const Tensor u = saved.t ? tape.like(saved.t) : Tensor();
  Tensor grad_x;
  for (size_t i = 0; i < layer.projections.size(); ++i) {
    if (!saved.of_outputs[i]) continue;
    const auto& [name, weight, lora] = layer.projections[i];
    ops::Matmul to_input{.layout = kNN, .a = take(saved.of_outputs[i]), .b = weight, .accumulate = i > 0};
    const Tensor& grad_y = to_input.a;
    if (lora) {
      to_input.extra_a = part_of(u, *lora);
      to_input.extra_b = layer.a_of(*lora).working;
      tape.run(ops::Matmul{
          .layout = kNN, .a = grad_y, .b = lora->b.working, .out = to_input.extra_a, .scale = layer.scale});
      tape.run(ops::Matmul{
          .layout = kTN, .a = grad_y, .b = part_of(saved.t, *lora), .out = lora->b.grad, .accumulate = true});
    }
    if (!saved.of_x) continue;
    if (!grad_x) grad_x = tape.activation(grad_y.rows, weight.cols);
    to_input.out = grad_x;
    tape.run(to_input);
  }
  if (u)
    tape.run(
        ops::Matmul{.layout = kTN, .a = u, .b = saved.x, .out = layer.stacked_a.grad, .accumulate = true});
  tape.add_gradient(saved.of_x, grad_x);
}

}  // namespace

std::vector<Var> linear(Tape& tape, const Linear& layer, const Var& x) {
  Saved saved{.of_x = x.gradient};
  if (const Tensor& a = layer.stacked_a.working) {
    saved.x = x.value;
    saved.t = tape.activation(x.value.rows, a.rows);
    tape.run(ops::Matmul{.a = x.value, .b = a, .out = saved.t, .scale = layer.scale});
  }
  std::vector<Var> outputs;
  for (const auto& [name, weight, lora] : layer.projections) {
    ops::Matmul product{.a = x.value, .b = weight, .out = tape.activation(x.value.rows, weight.rows)};
    if (lora) {
      product.extra_a = part_of(saved.t, *lora);
      product.extra_b = lora->b.working;
    }
    tape.run(product);
    outputs.push_back(tape.result(product.out, x.gradient || lora));
    saved.of_outputs.push_back(outputs.back().gradient);
  }
  if (tape.recording() && (saved.of_x || saved.t)) {
    tape.record([&layer, saved = std::move(saved)](Tape& t) { linear_backward(t, layer, saved); });
  }
  return outputs;
}

}  // namespace temper::nn
