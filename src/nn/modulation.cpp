#include "nn/functional.h"

namespace temper::nn {

Var modulate(Tape& tape, const Var& x, const Modulation& by, ops::Modulate op, const Var& addend) {
  const auto vector = [width = x.value.cols](const Tensor& row, int64_t number) {
    return row && number >= 0 ? row.slice_cols(number * width, width) : Tensor();
  };
  op.x = x.value;
  op.scale = vector(by.row.value, by.scale);
  ops::Modulate whole = op;
  whole.shift = vector(by.row.value, by.shift);
  whole.addend = addend.value;
  whole.out = tape.like(x.value);
  tape.run(whole);
  const auto backward = [op, by, vector, of_x = x.gradient, of_addend = addend.gradient](
                            Tape& t, const Gradient& of_out) {
    ops::ModulateBackward back{.forward = op, .grad_out = take(of_out)};
    if (const Gradient& of_row = by.row.gradient) {
      if (!*of_row) *of_row = t.like(by.row.value);
      back.grad_scale = vector(*of_row, by.scale);
      back.grad_shift = vector(*of_row, by.shift);
    }
    if (of_x) back.grad_other = std::exchange(*of_x, back.grad_x = t.like(op.x));
    if (back.grad_x || back.grad_scale) t.run(back);
    t.add_gradient(of_addend, back.grad_out);
  };
  return tape.result(whole.out, x.gradient || by.row.gradient || addend.gradient, backward);
}

Var activate(Tape& tape, const Var& x, ops::Activation activation, const Var& before) {
  const Columns first{0, before.value.cols};
  const Columns rest{first.end(), x.value.cols};
  const Tensor out = tape.activation(x.value.rows, rest.end());
  if (before.value) tape.run(ops::Copy{before.value, first.of(out)});
  tape.run(ops::Activate{x.value, rest.of(out), activation});
  const Gradient& of_before = before.gradient;
  return tape.result(out, x.gradient || of_before, [=](Tape& t, const Gradient& of_out) {
    const Tensor grad = take(of_out);
    if (of_before) t.add_gradient(of_before, first.of(grad));
    if (!x.gradient) return;
    t.run(ops::ActivateBackward{x.value, rest.of(grad), x.value, activation});
    t.add_gradient(x.gradient, x.value);
  });
}

Var copy_of(Tape& tape, const Var& x) {
  Var copy{tape.like(x.value), x.gradient};
  tape.run(ops::Copy{x.value, copy.value});
  return copy;
}

std::array<Var, 2> split_rows(Tape& tape, const Var& x, int64_t count) {
  const int64_t rest = x.value.rows - count;
  std::array parts{tape.result(x.value.slice_rows(0, count), x.gradient != nullptr),
                   tape.result(x.value.slice_rows(count, rest), x.gradient != nullptr)};
  if (!parts[0].gradient) return parts;
  tape.record([count, rest, width = x.value.cols, of_x = x.gradient, of_first = parts[0].gradient,
               of_rest = parts[1].gradient](Tape& t) {
    const Tensor grad = t.activation(count + rest, width);
    for (const auto& [from, to] : {std::pair{take(of_first), grad.slice_rows(0, count)},
                                   {take(of_rest), grad.slice_rows(count, rest)}})
      t.run(from ? ops::Op(ops::Copy{from, to}) : ops::Clear{to});
    t.add_gradient(of_x, grad);
  });
  return parts;
}

Var join_rows(Tape& tape, const std::array<Var, 2>& parts) {
  const auto& [first, second] = parts;
  const int64_t count = first.value.rows;
  const int64_t rest = second.value.rows;
  const Tensor out = tape.activation(count + rest, first.value.cols);
  tape.run(ops::Copy{first.value, out.slice_rows(0, count)});
  tape.run(ops::Copy{second.value, out.slice_rows(count, rest)});
  const Gradient &of_first = first.gradient, &of_second = second.gradient;
  return tape.result(out, of_first || of_second, [=](Tape& t, const Gradient& of_out) {
    const Tensor grad = take(of_out);
    t.add_gradient(of_first, grad.slice_rows(0, count));
    t.add_gradient(of_second, grad.slice_rows(count, rest));
  });
}

}  // namespace temper::nn
