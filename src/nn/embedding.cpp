#include "nn/functional.h"

namespace temper::nn {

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
