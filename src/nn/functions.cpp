#include "nn/functions.h"

#include <algorithm>

#include "base/integers.h"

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

Var add_in_place(Tape& tape, const Var& x, const Var& y) {
  tape.run(ops::Copy{y.value, x.value, true});
  Var sum = tape.result(x.value, x.gradient || y.gradient);
  if (!sum.gradient) return sum;
  tape.record([of_x = x.gradient, of_y = y.gradient, of_sum = sum.gradient](Tape& t) {
    const Tensor grad = take(of_sum);
    t.add_gradient(of_x, grad);
    t.add_gradient(of_y, grad);
  });
  return sum;
}

Normed add_rms_norm(Tape& tape, const Var& x, const Var& residual, const Tensor& weight, float epsilon) {
  const bool trained = x.gradient || residual.gradient;
  Normed normed{tape.result(residual.value ? tape.like(x.value) : x.value, trained),
                tape.result(tape.like(x.value), trained)};
  tape.run(ops::RmsNorm{x.value, residual.value, weight, residual.value ? normed.sum.value : Tensor(),
                        normed.out.value, epsilon});
  if (!normed.out.gradient) return normed;
  tape.record([sum = normed.sum, weight, epsilon, of_out = normed.out.gradient, of_x = x.gradient,
               of_residual = residual.gradient](Tape& t) {
    const Tensor grad = t.like(sum.value);
    t.run(ops::RmsNormBackward{sum.value, weight, take(of_out), take(sum.gradient), grad, epsilon});
    t.add_gradient(of_x, grad);
    t.add_gradient(of_residual, grad);
  });
  return normed;
}

Var rope_in_place(Tape& tape, const Var& x, ops::Rope rotation) {
  ops::Rope forward = rotation;
  forward.x = x.value;
  tape.run(forward);
  Var out = tape.result(x.value, x.gradient != nullptr);
  if (!out.gradient) return out;
  rotation.inverse = !rotation.inverse;
  tape.record([rotation, of_x = x.gradient, of_out = out.gradient](Tape& t) {
    ops::Rope backward = rotation;
    backward.x = t.take_exclusive(of_out);
    t.run(backward);
    t.add_gradient(of_x, backward.x);
  });
  return out;
}

Var attention(Tape& tape, const Var& q, const Var& k, const Var& v, ops::Attention pattern) {
  ops::Attention op = std::move(pattern);
  op.q = q.value;
  op.k = k.value;
  op.v = v.value;
  op.out = tape.like(op.q);
  op.log_sum_exp = tape.per_token(DType::kF32, op.heads(), op.q.rows);
  tape.run(op);
  Var out = tape.result(op.out, q.gradient || k.gradient || v.gradient);
  if (!out.gradient) return out;
  tape.record([op, of_q = q.gradient, of_k = k.gradient, of_v = v.gradient, of_out = out.gradient](Tape& t) {
    const ops::AttentionBackward backward{op, take(of_out), t.like(op.q), t.like(op.k), t.like(op.v)};
    t.run(backward);
    t.add_gradient(of_q, backward.grad_q);
    t.add_gradient(of_k, backward.grad_k);
    t.add_gradient(of_v, backward.grad_v);
  });
  return out;
}

Var swiglu(Tape& tape, const Var& gate, const Var& up) {
  Var out = tape.result(tape.like(gate.value), gate.gradient || up.gradient);
  tape.run(ops::SwiGlu{gate.value, up.value, out.value});
  if (!out.gradient) return out;
  tape.record([gate, up, of_out = out.gradient](Tape& t) {
    t.run(ops::SwiGluBackward{gate.value, up.value, take(of_out), gate.value, up.value});
    t.add_gradient(gate.gradient, gate.value);
    t.add_gradient(up.gradient, up.value);
  });
  return out;
}

Tensor cross_entropy_of_head(Tape& tape, const Var& hidden, const Tensor& head, const Tensor& labels,
                             float gradient_scale) {
  // Each chunk reads the head twice, so chunks need a few hundred rows; beyond 2048 they only cost memory.
  const int64_t chunk =
      std::min(std::clamp<int64_t>(round_up(tape.capacity() / 4, 128), 256, 2048), tape.capacity());
  const bool trained = hidden.gradient != nullptr;
  Tensor losses = tape.per_token(DType::kF32, 1, labels.cols);
  const Tensor grad = trained ? tape.like(hidden.value) : Tensor();
  const Tensor scales = tape.per_token(DType::kF32, 1, labels.cols);
  tape.backend().write(scales, std::vector<float>(labels.cols, gradient_scale));
  const Tensor room = tape.backend().scratch(hidden.value.type, chunk, head.rows);
  for (int64_t first = 0; first < labels.cols; first += chunk) {
    const int64_t rows = std::min(chunk, labels.cols - first);
    const Tensor logits = room.slice_rows(0, rows);
    tape.run(ops::Matmul{.a = hidden.value.slice_rows(first, rows), .b = head, .out = logits});
    tape.run(ops::CrossEntropy{logits, labels.slice_cols(first, rows), losses.slice_cols(first, rows),
                               trained ? scales.slice_cols(first, rows) : Tensor()});
    if (trained)
      tape.run(ops::Matmul{
          .layout = ops::Layout::kNN, .a = logits, .b = head, .out = grad.slice_rows(first, rows)});
  }
  tape.add_gradient(hidden.gradient, grad);
  return losses;
}

}  // namespace temper::nn
