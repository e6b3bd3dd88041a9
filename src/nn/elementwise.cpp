#include "nn/functional.h"

#include "base/integers.h"

namespace temper::nn {
namespace {

struct JoinedPart {
  Gradient gradient;
  int64_t width;  // of the matrix
  Columns from, to;
};

void add_to_columns(Tape& tape, const JoinedPart& part, const Tensor& grad) {
  const bool is_first = !*part.gradient, is_whole = part.from.count == part.width;
  *part.gradient = is_first ? tape.activation(grad.rows, part.width) : tape.take_exclusive(part.gradient);
  if (is_first && !is_whole) tape.run(ops::Clear{*part.gradient});
  tape.run(ops::Copy{part.to.of(grad), part.from.of(*part.gradient), !is_first});
}

}  // namespace

Var scale_in_place(Tape& tape, const Var& x, float factor) {
  tape.run(ops::ScaleBiasCap{.x = x.value, .scale = factor});
  return tape.result(x.value, x.gradient != nullptr,
                     [factor, of_x = x.gradient](Tape& t, const Gradient& of_out) {
                       const Tensor grad = t.take_exclusive(of_out);
                       t.run(ops::ScaleBiasCap{.x = grad, .scale = factor});
                       t.add_gradient(of_x, grad);
                     });
}

Var join_columns(Tape& tape, const std::vector<ColumnsOf>& parts) {
  std::vector<JoinedPart> joined;
  for (const auto& [matrix, columns] : parts) {
    const int64_t first = joined.empty() ? 0 : round_up(joined.back().to.end(), kRowAlignment);
    joined.push_back({matrix.gradient, matrix.value.cols, columns, {first, columns.count}});
  }
  const Tensor out = tape.activation(parts.front().matrix.value.rows, joined.back().to.end());
  for (size_t i = 0; i < parts.size(); ++i)
    tape.run(ops::Copy{joined[i].from.of(parts[i].matrix.value), joined[i].to.of(out)});
  std::erase_if(joined, [](const JoinedPart& part) { return !part.gradient; });
  return tape.result(out, !joined.empty(), [joined](Tape& t, const Gradient& of_out) {
    const Tensor grad = take(of_out);
    for (const JoinedPart& part : joined) add_to_columns(t, part, grad);
  });
}

Var gated(Tape& tape, const Var& gate, const Var& x, ops::Activation activation) {
  const Tensor out = tape.like(x.value);
  tape.run(ops::SwiGlu{gate.value, x.value, out, {}, activation});
  return tape.result(out, gate.gradient || x.gradient, [=](Tape& t, const Gradient& of_out) {
    const Tensor grad_x = t.like(x.value);
    t.run(ops::SwiGluBackward{gate.value, x.value, take(of_out), gate.value, grad_x, {}, {}, {}, activation});
    t.add_gradient(gate.gradient, gate.value);
    t.add_gradient(x.gradient, grad_x);
  });
}

}  // namespace temper::nn
