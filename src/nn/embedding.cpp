#include "nn/functional.h"

namespace temper::nn {

Var gather_rows(Tape& tape, const Var& table, const Tensor& index) {
  const Tensor out = tape.activation(index.cols, table.value.cols);
  tape.run(ops::GatherRows{table.value, index, out});
  const auto backward = [index, entries = table.value.rows, of_table = table.gradient](
                            Tape& t, const Gradient& of_out) {
    const Tensor grad_table = t.activation(entries, of_out->cols);
    t.run(ops::Clear{grad_table});
    t.run(ops::GatherRowsBackward{take(of_out), index, grad_table});
    t.add_gradient(of_table, grad_table);
  };
  return tape.result(out, table.gradient != nullptr, backward);
}

Var embed(Tape& tape, const Parameter& table, const Tensor& index, float scale) {
  const Tensor out = tape.activation(index.cols, table.working.cols);
  tape.run(ops::GatherRows{table.working, index, out});
  if (scale != 1) tape.run(ops::ScaleBiasCap{.x = out, .scale = scale});
  return tape.result(out, static_cast<bool>(table.grad), [=](Tape& t, const Gradient& of_out) {
    const Tensor grad = t.take_exclusive(of_out);
    if (scale != 1) t.run(ops::ScaleBiasCap{.x = grad, .scale = scale});
    t.run(ops::GatherRowsBackward{grad, index, table.grad});
  });
}

}  // namespace temper::nn
