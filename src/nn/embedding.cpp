#include "nn/embedding.h"

namespace temper::nn {

Var gather_rows(Tape& tape, const Var& table, const Tensor& index) {
  Var out = tape.result(tape.activation(index.cols, table.value.cols), table.gradient != nullptr);
  tape.run(ops::GatherRows{table.value, index, out.value});
  if (!out.gradient) return out;
  tape.record([index, entries = table.value.rows, of_table = table.gradient, of_out = out.gradient](Tape& t) {
    const Tensor grad_table = t.activation(entries, of_out->cols);
    t.run(ops::Clear{grad_table});
    t.run(ops::GatherRowsBackward{take(of_out), index, grad_table});
    t.add_gradient(of_table, grad_table);
  });
  return out;
}

Var embed(Tape& tape, const Parameter& table, const Tensor& index, float scale) {
  Var out = tape.result(tape.activation(index.cols, table.working.cols), static_cast<bool>(table.grad));
  tape.run(ops::GatherRows{table.working, index, out.value});
  if (scale != 1) tape.run(ops::ScaleBiasCap{.x = out.value, .scale = scale});
  if (!out.gradient) return out;
  tape.record([grad_table = table.grad, index, scale, of_out = out.gradient](Tape& t) {
    const Tensor grad = t.take_exclusive(of_out);
    if (scale != 1) t.run(ops::ScaleBiasCap{.x = grad, .scale = scale});
    t.run(ops::GatherRowsBackward{grad, index, grad_table});
  });
  return out;
}

}  // namespace temper::nn
