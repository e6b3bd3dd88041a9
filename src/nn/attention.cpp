#include "nn/functional.h"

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
  const Tensor out = tape.like(qkv.value);
  for (const auto& [part, weight] : parts)
    tape.run(ops::HeadNorm{part.of(qkv.value), weight, part.of(out), epsilon});
  tape.run(ops::Copy{columns.v.of(qkv.value), columns.v.of(out)});
  return tape.result(out, qkv.gradient != nullptr, [qkv, parts, epsilon](Tape& t, const Gradient& of_out) {
    const Tensor grad = t.take_exclusive(of_out);
    for (const auto& [part, weight] : parts)
      t.run(ops::HeadNormBackward{part.of(qkv.value), weight, part.of(grad), part.of(grad), epsilon});
    t.add_gradient(qkv.gradient, grad);
  });
}

Var rope_in_place(Tape& tape, const Var& qkv, const QkvColumns& columns, ops::Rope rotation) {
  rotate(tape, qkv.value, columns, rotation);
  rotation.inverse = !rotation.inverse;
  return tape.result(qkv.value, qkv.gradient != nullptr,
                     [=, of_qkv = qkv.gradient](Tape& t, const Gradient& of_out) {
                       const Tensor grad = t.take_exclusive(of_out);
                       rotate(t, grad, columns, rotation);
                       t.add_gradient(of_qkv, grad);
                     });
}

Var attention(Tape& tape, const Var& qkv, const QkvColumns& columns, ops::Attention pattern) {
  ops::Attention op = std::move(pattern);
  op.q = columns.q.of(qkv.value);
  op.k = columns.k.of(qkv.value);
  op.v = columns.v.of(qkv.value);
  op.out = tape.like(op.q);
  op.log_sum_exp = tape.per_token(DType::kF32, op.heads(), op.q.rows);
  tape.run(op);
  return tape.result(op.out, qkv.gradient != nullptr,
                     [=, of_qkv = qkv.gradient](Tape& t, const Gradient& of_out) {
                       const Tensor grad = t.activation(op.q.rows, columns.v.end());
                       t.run(ops::AttentionBackward{op, take(of_out), columns.q.of(grad), columns.k.of(grad),
                                                    columns.v.of(grad)});
                       t.add_gradient(of_qkv, grad);
                     });
}

}  // namespace temper::nn
