#include "nn/functional.h"

#include <array>

#include "base/error.h"
#include "base/integers.h"

namespace temper::nn {
namespace {

void rotate(Tape& tape, const Tensor& qkv, const QkvColumns& columns, const ops::Rope& rotation,
            const Tensor& q_table) {
  const auto run = [&](Columns part, const Tensor& table) {
    ops::Rope op = rotation;
    op.x = part.of(qkv);
    op.table = table;
    tape.run(op);
  };
  const auto& [q, k, v] = columns;
  if (q.end() == k.first && !q_table) return run({q.first, q.count + k.count}, rotation.table);
  run(q, q_table ? q_table : rotation.table);
  if (k.count > 0) run(k, rotation.table);
}

}  // namespace

QkvColumns QkvColumns::of_widths(int64_t q_width, int64_t kv_width) {
  const int64_t k_first = round_up(q_width, kRowAlignment);
  return {{0, q_width}, {k_first, kv_width}, {k_first + round_up(kv_width, kRowAlignment), kv_width}};
}

std::array<Var, 2> split_gates(Tape& tape, const Var& qkv, const QkvColumns& columns, int64_t head_size) {
  const QkvColumns plain = QkvColumns::of_widths(columns.q.count / 2, columns.k.count);
  const auto move = [=](Tape& t, const Tensor& with_gates, const Tensor& without, const Tensor& gates,
                        bool inverse) {
    t.run(ops::SplitHeads{columns.q.of(with_gates), plain.q.of(without), gates, head_size, inverse});
    for (const auto& [from, to] : {std::pair{columns.k, plain.k}, {columns.v, plain.v}})
      t.run(inverse ? ops::Copy{to.of(without), from.of(with_gates)}
                    : ops::Copy{from.of(with_gates), to.of(without)});
  };
  const int64_t tokens = qkv.value.rows;
  std::array parts{tape.result(tape.activation(tokens, plain.end()), qkv.gradient != nullptr),
                   tape.result(tape.activation(tokens, plain.q.count), qkv.gradient != nullptr)};
  move(tape, qkv.value, parts[0].value, parts[1].value, false);
  if (!parts[0].gradient) return parts;
  tape.record(
      [=, of_qkv = qkv.gradient, of_plain = parts[0].gradient, of_gates = parts[1].gradient](Tape& t) {
        const Tensor grad = t.activation(tokens, columns.end());
        move(t, grad, take(of_plain), take(of_gates), true);
        t.add_gradient(of_qkv, grad);
      });
  return parts;
}

Var norm_heads(Tape& tape, const Var& qkv, const QkvColumns& columns, const std::array<Tensor, 3>& weights,
               float epsilon, const HeadRotation& rotation) {
  const std::array parts{
      std::tuple{columns.q, weights[0], rotation.q_table ? rotation.q_table : rotation.table},
      std::tuple{columns.k, weights[1], rotation.table}, std::tuple{columns.v, weights[2], Tensor()}};
  const auto positions = [all = rotation.positions](const Tensor& table) { return table ? all : Tensor(); };
  const Tensor out = tape.like(qkv.value);
  for (const auto& [part, weight, table] : parts) {
    if (part.count == 0) continue;
    TEMPER_ASSERT(weight || !table);
    const Tensor from = part.of(qkv.value), to = part.of(out);
    tape.run(weight ? ops::Op(ops::HeadNorm{from, weight, to, epsilon, table, positions(table)})
                    : ops::Copy{from, to});
  }
  return tape.result(out, qkv.gradient != nullptr, [=](Tape& t, const Gradient& of_out) {
    const Tensor grad = t.take_exclusive(of_out);
    for (const auto& [part, weight, table] : parts) {
      if (weight && part.count > 0)
        t.run(ops::HeadNormBackward{part.of(qkv.value), weight, part.of(grad), part.of(grad), epsilon, table,
                                    positions(table)});
    }
    t.add_gradient(qkv.gradient, grad);
  });
}

Var rope_in_place(Tape& tape, const Var& qkv, const QkvColumns& columns, ops::Rope rotation,
                  const Tensor& q_table) {
  rotate(tape, qkv.value, columns, rotation, q_table);
  rotation.inverse = !rotation.inverse;
  return tape.result(qkv.value, qkv.gradient != nullptr,
                     [=, of_qkv = qkv.gradient](Tape& t, const Gradient& of_out) {
                       const Tensor grad = t.take_exclusive(of_out);
                       rotate(t, grad, columns, rotation, q_table);
                       t.add_gradient(of_qkv, grad);
                     });
}

// Gathered keys and values are not kept: the backward step gathers them again.
Var attention(Tape& tape, const Var& qkv, const QkvColumns& columns, ops::Attention pattern,
              const AttentionExtras& extras) {
  const bool apart = static_cast<bool>(extras.kv.value);
  const Var kv = apart ? extras.kv : qkv;
  const RowIndex keys = extras.keys;
  const Columns k{0, columns.k.count}, v{columns.v.first - columns.k.first, columns.v.count};
  const auto with_keys = [=](Tape& t, ops::Attention op) {
    const Tensor both = keys.gather(t, columns.kv().of(kv.value));
    op.k = k.of(both);
    op.v = v.of(both);
    return op;
  };
  ops::Attention op = std::move(pattern);
  op.q = columns.q.of(qkv.value);
  op.out = tape.like(op.q);
  op.log_sum_exp = tape.per_token(DType::kF32, op.heads(), op.q.rows);
  tape.run(with_keys(tape, op));
  if (extras.sinks) tape.run(ops::AddSinks{op.out, op.log_sum_exp, extras.sinks});
  return tape.result(op.out, qkv.gradient || kv.gradient, [=](Tape& t, const Gradient& of_out) {
    Tensor grad = t.like(qkv.value);
    Tensor grad_kv = apart ? t.like(kv.value) : Tensor();
    const Tensor of_kv = columns.kv().of(apart ? grad_kv : grad);
    const Tensor of_keys = keys.gradient_for(t, of_kv);
    t.run(ops::AttentionBackward{with_keys(t, op), take(of_out), columns.q.of(grad), k.of(of_keys),
                                 v.of(of_keys)});
    keys.sum_into(t, of_keys, of_kv);
    t.add_gradient(qkv.gradient, std::move(grad));
    if (apart) t.add_gradient(kv.gradient, std::move(grad_kv));
  });
}

}  // namespace temper::nn
