#include "nn/functions.h"

#include <algorithm>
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

// Fills `logits` and `tokens`. The choice is made in f32, as in generation: bf16 would tie too many.
void find_logits_and_likeliest(Tape& tape, const Tensor& rows, const Tensor& head, int64_t chunk,
                               const Tensor& logits, const Tensor& tokens) {
  const auto scratch = [&](int64_t cols) {
    return tape.backend().scratch(DType::kF32, chunk, cols).slice_rows(0, rows.rows);
  };
  const Tensor exact = logits.type == DType::kF32 ? logits : scratch(logits.cols);
  const Tensor greedy = scratch(ops::kSampleSettings);
  tape.run(ops::Matmul{.a = rows, .b = head, .out = exact});
  tape.run(ops::Clear{greedy});  // a temperature of 0
  tape.run(ops::Sample{exact, greedy, tokens});
  if (logits.type != DType::kF32) tape.run(ops::Copy{exact, logits});
}

}  // namespace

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

Var add_in_place(Tape& tape, const Var& x, const Var& y) {
  if (x.value) tape.run(ops::Copy{y.value, x.value, true});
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

void cross_entropy_of_head(Tape& tape, const Var& hidden, const Parameter& head, float soft_cap,
                           const Targets& targets) {
  const bool trained = hidden.gradient != nullptr;
  const Tensor grad = trained ? tape.like(hidden.value) : Tensor();
  const Tensor room = tape.backend().scratch(hidden.value.type, targets.chunk, head.working.rows);
  for (int64_t first = 0; first < hidden.value.rows; first += targets.chunk) {
    const Columns part{first, std::min(targets.chunk, hidden.value.rows - first)};
    const Tensor logits = room.slice_rows(0, part.count);
    const Tensor rows = hidden.value.slice_rows(first, part.count);
    if (targets.likeliest) {
      find_logits_and_likeliest(tape, rows, head.working, targets.chunk, logits, part.of(targets.likeliest));
    } else {
      tape.run(ops::Matmul{.a = rows, .b = head.working, .out = logits});
    }
    tape.run(ops::CrossEntropy{logits, part.of(targets.labels), part.of(targets.losses),
                               trained ? part.of(targets.gradient_scales) : Tensor(), soft_cap});
    if (!trained) continue;
    tape.run(ops::Matmul{.layout = ops::Layout::kNN,
                         .a = logits,
                         .b = head.working,
                         .out = grad.slice_rows(first, part.count)});
    if (head.grad)
      tape.run(ops::Matmul{
          .layout = ops::Layout::kTN, .a = logits, .b = rows, .out = head.grad, .accumulate = true});
  }
  tape.add_gradient(hidden.gradient, grad);
}

}  // namespace temper::nn
