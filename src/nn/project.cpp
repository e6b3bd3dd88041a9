#include "nn/linear.h"

#include "nn/fp8.h"
#include "nn/functional.h"
#include "nn/lora.h"

namespace temper::nn {
namespace {

void project_at_once(Tape& tape, const Linear& layer, const Tensor& x, const Fusions& fusions) {
  ops::Project op{.x = x, .norm_weight = fusions.norm_weight, .epsilon = fusions.epsilon};
  if (layer.lora.rank() > 0) {
    op.weights = {layer.lora.a.working};
    op.out = tape.activation(x.rows, layer.lora.rank());
    tape.run(op);
    op.lora_down = op.out;
    op.lora_scale = layer.lora.scale;
  }
  for (size_t i = 0; i < layer.projections.size(); ++i) {
    const Projection& projection = layer.projections[i];
    op.weights.at(i) = projection.weight;
    if (projection.lora) op.lora_b.at(i) = projection.lora->b.working;
  }
  op.bias = layer.bias;
  op.addend = fusions.addend;
  op.gate = fusions.gate;
  op.out = fusions.out;
  tape.run(op);
}

void project_in_steps(Tape& tape, const Linear& layer, Var x, const Fusions& fusions) {
  if (fusions.norm_weight)
    x = add_rms_norm(tape, x, {}, fusions.norm_weight, fusions.epsilon, {.for_product = suits_fp8(layer)})
            .out;
  const Tensor y = output_of(tape, layer, x, lora_down(tape, layer, x.value), fusions.addend,
                             fusions.gate ? Tensor() : fusions.out);
  if (!fusions.gate) return;
  const auto [gate, up] = layer.halves();
  tape.run(ops::SwiGlu{.gate = gate.of(y), .up = up.of(y), .out = fusions.out, .activation = *fusions.gate});
}

}  // namespace

Tensor project(Tape& tape, const Linear& layer, const Tensor& x, Fusions fusions) {
  if (!fusions.out)
    fusions.out = tape.activation(x.rows, fusions.gate ? layer.halves()[0].count : layer.out());
  // The op leaves no gaps between the projections' columns.
  const bool same_columns = layer.is_contiguous() || (fusions.gate && !layer.bias);
  if (x.rows <= tape.backend().max_projected_rows() && same_columns && !uses_fp8(tape, layer, x)) {
    project_at_once(tape, layer, x, fusions);
  } else {
    project_in_steps(tape, layer, {x}, fusions);
  }
  return fusions.out;
}

}  // namespace temper::nn
