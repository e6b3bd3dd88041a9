#include "nn/attention.h"

#include <array>

namespace temper::nn {
namespace {

void rotate(Tape& tape, const Tensor& qkv, const QkvColumns& columns, ops::Rope rotation) {
  const auto& [q, k, v] = columns;
  for (const Columns& part :
       q.end() == k.first ? std::vector{Columns{q.first, q.count + k.count}} : std::vector{q, k}) {
    rotation.x = part.of(qkv);
    tape.run(rotation);
  }
}

}  // namespace

Var norm_heads(Tape& tape, const Var& qkv, const QkvColumns& columns, const Tensor& q_weight,
               const Tensor& k_weight, float epsilon) {
  const std::array parts{std::pair{columns.q, q_weight}, std::pair{columns.k, k_weight}};
  Var out = tape.result(tape.like(qkv.value), qkv.gradient != nullptr);
  for (const auto& [part, weight] : parts)
    tape.run(ops::HeadNorm{part.of(qkv.value), weight, part.of(out.value), epsilon});
  tape.run(ops::Copy{columns.v.of(qkv.value), columns.v.of(out.value)});
  if (!out.gradient) return out;
  tape.record([qkv, parts, epsilon, of_out = out.gradient](Tape& t) {
    const Tensor grad = t.take_exclusive(of_out);
    for (const auto& [part, weight] : parts)
      t.run(ops::HeadNormBackward{part.of(qkv.value), weight, part.of(grad), part.of(grad), epsilon});
    t.add_gradient(qkv.gradient, grad);
  });
  return out;
}

Var rope_in_place(Tape& tape, const Var& qkv, const QkvColumns& columns, ops::Rope rotation) {
  rotate(tape, qkv.value, columns, rotation);
  Var out = tape.result(qkv.value, qkv.gradient != nullptr);
  if (!out.gradient) return out;
  rotation.inverse = !rotation.inverse;
  tape.record([rotation, columns, of_qkv = qkv.gradient, of_out = out.gradient](Tape& t) {
    const Tensor grad = t.take_exclusive(of_out);
    rotate(t, grad, columns, rotation);
    t.add_gradient(of_qkv, grad);
  });
  return out;
}

Var attention(Tape& tape, const Var& qkv, const QkvColumns& columns, ops::Attention pattern) {
  ops::Attention op = std::move(pattern);
  op.q = columns.q.of(qkv.value);
  op.k = columns.k.of(qkv.value);
  op.v = columns.v.of(qkv.value);
  op.out = tape.like(op.q);
  op.log_sum_exp = tape.per_token(DType::kF32, op.heads(), op.q.rows);
  tape.run(op);
  Var out = tape.result(op.out, qkv.gradient != nullptr);
  if (!out.gradient) return out;
  tape.record([op, columns, of_qkv = qkv.gradient, of_out = out.gradient](Tape& t) {
    const Tensor grad = t.activation(op.q.rows, columns.v.end());
    t.run(
        ops::AttentionBackward{op, take(of_out), columns.q.of(grad), columns.k.of(grad), columns.v.of(grad)});
    t.add_gradient(of_qkv, grad);
  });
  return out;
}

}  // namespace temper::nn
