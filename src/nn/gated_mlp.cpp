#include "nn/functional.h"

#include "nn/fp8.h"
#include "nn/lora.h"

namespace temper::nn {
namespace {

// The backward step overwrites the value of `both`.
Var swiglu(Tape& tape, const Var& both, Columns gate, Columns up, ops::Activation activation) {
  const Tensor g = gate.of(both.value);
  const Tensor u = up.of(both.value);
  const Tensor out = tape.like(g);
  tape.run(ops::SwiGlu{g, u, out, {}, activation});
  return tape.result(out, both.gradient != nullptr, [=](Tape& t, const Gradient& of_out) {
    t.run(ops::SwiGluBackward{g, u, take(of_out), g, u, {}, {}, {}, activation});
    t.add_gradient(both.gradient, both.value);
  });
}

// The widest matrices of a layer are here, so LoRA's thin products over them are fused with SwiGLU, whose
// result is not kept: the backward step finds it again.
struct Fused {
  const Linear& gate_up;
  const Linear& down;
  ops::Activation activation;
  Var x;
  ops::DropoutMask mask;
  std::shared_ptr<RoundedGradient> rounded;  // of the result

  Tensor both;                 // gate_up's output
  Tensor x_down, hidden_down;  // LoRA's down projections of x, and of SwiGLU's result

  const Projection& gate() const { return gate_up.projections[0]; }
  const Projection& up() const { return gate_up.projections[1]; }
  ops::DropoutMask hidden_mask() const { return down.projections[0].lora->own(mask); }

  Tensor forward(Tape& tape, const Tensor& addend, Result result) {
    x_down = lora_down(tape, gate_up, x.value);
    both = output_of(tape, gate_up, x, x_down);
    x.fp8 = {};
    hidden_down = tape.activation(both.rows, down.lora.rank());
    // The result comes first, or `hidden` would leave a gap below it in every layer.
    const Tensor y = result == Result::kWanted ? tape.activation(both.rows, down.out()) : Tensor();
    const Tensor hidden = tape.activation(both.rows, down.in());
    tape.run(ops::SwiGlu{gate().columns.of(both),
                         up().columns.of(both),
                         hidden,
                         {down.lora.a.working, hidden_down, down.lora.scale_with(mask), hidden_mask()},
                         activation});
    if (!y) return {};
    if (tape.layout().spare_columns == 0 || uses_fp8(tape, down, hidden))
      return output_of(tape, down, {hidden}, hidden_down, addend, y);
    const Tensor adjacent = tape.beside(hidden, hidden_down.cols);
    tape.run(ops::Copy{hidden_down, adjacent});
    return output_of(tape, down, {hidden}, adjacent, addend, y);
  }

  // Turns `both` into its gradient, and returns that of x_down.
  Tensor back_through_swiglu(Tape& tape, const Var& dy) const {
    const Tensor grad_hidden_down = lora_up_backward(tape, down, hidden_down, dy.value, mask);
    Tensor grad_x_down = tape.beside(both, x_down.cols);
    const Tensor of_gate = gate().columns.of(both);
    const Tensor of_up = up().columns.of(both);
    tape.run(
        ops::SwiGluBackward{.gate = of_gate,
                            .up = of_up,
                            .grad_out = input_gradient(tape, down, dy, grad_hidden_down, mask),
                            .grad_gate = of_gate,
                            .grad_up = of_up,
                            .gate_lora = fused_up_backward(gate_up, *gate().lora, x_down, grad_x_down, mask),
                            .up_lora = fused_up_backward(gate_up, *up().lora, x_down, grad_x_down, mask),
                            .out_lora = {grad_hidden_down, down.lora.a.grad, hidden_mask()},
                            .activation = activation});
    return grad_x_down;
  }

  void backward(Tape& tape, const Gradient& of_y) const {
    const Tensor grad_x_down = back_through_swiglu(tape, take_rounded(of_y, rounded));
    lora_down_backward(tape, gate_up, x.value, grad_x_down, mask);
    if (x.gradient) tape.add_gradient(x.gradient, input_gradient(tape, gate_up, {both}, grad_x_down, mask));
  }
};

}  // namespace

Var gated_mlp(Tape& tape, const Linear& gate_up, const Linear& down, ops::Activation activation, const Var& x,
              const Var& addend, Result result) {
  Fused fused{gate_up, down, activation, x, down.lora.mask(tape), rounded_gradient_for(tape, down, x.value)};
  const int64_t rank = down.lora.rank();
  if (rank == 0 || rank > ops::kMaxFusedRank || gate_up.lora.rank() != 2 * rank) {
    const auto [gate, up] = gate_up.halves();
    const Var hidden = swiglu(tape, linear(tape, gate_up, x), gate, up, activation);
    return linear(tape, down, hidden, addend, result);
  }
  const Tensor y = fused.forward(tape, addend.value, result);
  Var out = tape.result(y, true, [fused, of_addend = addend.gradient](Tape& t, const Gradient& of_y) {
    t.add_gradient(of_addend, *of_y);
    fused.backward(t, of_y);
  });
  out.rounded_gradient = fused.rounded;
  return out;
}

}  // namespace temper::nn
