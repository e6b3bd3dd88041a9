#include "nn/project.h"

#include "nn/functions.h"

namespace temper::nn {
namespace {

void project_at_once(Tape& tape, const Linear& layer, const Tensor& x, const Around& around) {
  ops::Project op{.x = x, .norm_weight = around.norm_weight, .epsilon = around.epsilon};
  if (layer.stacked_rank() > 0) {
    op.weights = {layer.stacked_a.working};
    op.out = tape.activation(x.rows, layer.stacked_rank());
    tape.run(op);
    op.t = op.out;
    op.lora_scale = layer.scale;
  }
  for (size_t i = 0; i < layer.projections.size(); ++i) {
    const Projection& projection = layer.projections[i];
    op.weights.at(i) = projection.weight;
    if (projection.lora) op.lora_b.at(i) = projection.lora->b.working;
  }
  op.bias = layer.bias;
  op.addend = around.addend;
  op.gate = around.gate;
  op.out = around.out;
  tape.run(op);
}

void project_in_steps(Tape& tape, const Linear& layer, Tensor x, const Around& around) {
  if (around.norm_weight) x = add_rms_norm(tape, {x}, {}, around.norm_weight, around.epsilon).out.value;
  const Tensor y =
      output_of(tape, layer, x, t_of(tape, layer, x), around.addend, around.gate ? Tensor() : around.out);
  if (!around.gate) return;
  const auto [gate, up] = layer.halves();
  tape.run(ops::SwiGlu{.gate = gate.of(y), .up = up.of(y), .out = around.out, .activation = *around.gate});
}

}  // namespace

Tensor project(Tape& tape, const Linear& layer, const Tensor& x, Around around) {
  if (!around.out) around.out = tape.activation(x.rows, around.gate ? layer.halves()[0].count : layer.out());
  // The op leaves no gaps between the projections' columns.
  const bool same_columns = layer.can_be_joined() || (around.gate && !layer.bias);
  if (x.rows <= tape.backend().max_projected_rows() && same_columns) {
    project_at_once(tape, layer, x, around);
  } else {
    project_in_steps(tape, layer, x, around);
  }
  return around.out;
}

}  // namespace temper::nn
