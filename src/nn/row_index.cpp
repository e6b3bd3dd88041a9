#include "nn/row_index.h"

namespace temper::nn {

Tensor RowIndex::room(Tape& tape, const Tensor& x) const {
  if (!index) return tape.like(x);
  if (capacity == 0) return tape.activation(index.cols, x.cols);
  return tape.backend().scratch(x.type, capacity, x.cols).slice_rows(0, index.cols);
}

Tensor RowIndex::gather(Tape& tape, const Tensor& x) const {
  if (!index) return x;
  Tensor out = room(tape, x);
  tape.run(ops::GatherRows{x, index, out});
  return out;
}

void RowIndex::sum_into(Tape& tape, const Tensor& of_chosen, const Tensor& grad) const {
  if (index) tape.run(ops::SumRows{of_chosen, starts, members, grad});
}

Var gather_rows(Tape& tape, const Var& x, const RowIndex& rows) {
  if (!rows) return x;
  return tape.result(rows.gather(tape, x.value), x.gradient != nullptr,
                     [rows, count = x.value.rows, of_x = x.gradient](Tape& t, const Gradient& of_out) {
                       Tensor grad = t.activation(count, of_out->cols);
                       rows.sum_into(t, take(of_out), grad);
                       t.add_gradient(of_x, std::move(grad));
                     });
}

Tensor Paths::spread(Tape& tape, const Tensor& grad) const {
  Tensor spread = of_tokens.gradient_for(tape, grad);
  firsts.sum_into(tape, grad, spread);
  return spread;
}

}  // namespace temper::nn
