#include "backend/reference/loops.h"

namespace temper::reference {
namespace {

Tensor expert_of(const Tensor& all, int64_t experts, int64_t expert) {
  return all ? all.slice_rows(expert * (all.rows / experts), all.rows / experts) : all;
}

// Calls visit(expert, its first row, its rows of `wide`) for each expert that has any.
template <class Visit>
void for_each_expert(const ops::ExpertRows& rows, const Tensor& wide, Visit visit) {
  for (int64_t expert = 0; expert < rows.experts(); ++expert) {
    const int64_t first = integer(rows.starts, expert), count = integer(rows.starts, expert + 1) - first;
    if (count == 0) continue;
    const Tensor own = temporary(wide.type, count, wide.cols);
    assign(own, [&](int64_t row, int64_t col) {
      return get(wide, rows.tokens ? integer(rows.tokens, first + row) : first + row, col);
    });
    visit(expert, first, own);
  }
}

}  // namespace

void run_op(const ops::ExpertMatmul& op) {
  const Tensor b = dense(op.b, op.a.type);
  for_each_expert(op.rows, op.a, [&](int64_t expert, int64_t first, const Tensor& a) {
    const Tensor out = op.out.slice_rows(first, a.rows), rest = temporary(DType::kF32, a.rows, out.cols);
    assign(rest, [&](int64_t row, int64_t col) {
      return op.scale * get_or(op.bias, expert, col, 0) + (op.accumulate ? get(out, row, col) : 0);
    });
    ops::Matmul one{.layout = op.layout,
                    .a = a,
                    .b = expert_of(b, op.rows.experts(), expert),
                    .out = out,
                    .scale = op.scale,
                    .addend = rest};
    if (op.extra_a) {
      one.extra_a = op.extra_a.slice_rows(first, a.rows);
      one.extra_b = expert_of(op.extra_b, op.rows.experts(), expert);
      if (op.layout == ops::Layout::kNT) one.extra_b = one.extra_b.slice_rows(op.extra_offset, out.cols);
    }
    run_op(one);
  });
}

void run_op(const ops::ExpertLoraGradient& op) {
  for_each_expert(op.rows, op.wide, [&](int64_t expert, int64_t first, const Tensor& wide) {
    const Tensor thin = op.thin.slice_rows(first, wide.rows);
    run_op(ops::Matmul{.layout = ops::Layout::kTN,
                       .a = op.of_b ? wide : thin,
                       .b = op.of_b ? thin : wide,
                       .out = expert_of(op.grad, op.rows.experts(), expert),
                       .accumulate = true});
  });
}

void run_op(const ops::ExpertSwiGluBackward& op) {
  const int64_t width = op.hidden.cols;
  assign(op.grad_weights, [&](int64_t token, int64_t j) {
    const int64_t row = element<int32_t>(op.rows, token, j);
    const double weight = get(op.weights, token, j);
    for (int64_t col = 0; col < op.lora_down.cols; ++col)
      set(op.lora_down, row, col, weight * get(op.lora_down, row, col));
    return sum(width, [&](int64_t col) {
      const Gated at = gated(op.activation, get(op.gate_up, row, col), get(op.gate_up, row, width + col));
      const double grad = get(op.hidden, row, col);
      set(op.gate_up, row, col, weight * grad * at.by_gate);
      set(op.gate_up, row, width + col, weight * grad * at.by_up);
      set(op.hidden, row, col, weight * at.value);
      return grad * at.value;
    });
  });
}

void run_op(const ops::ExpertProject& op) {
  const std::array weights{dense(op.weights[0], DType::kF32), dense(op.weights[1], DType::kF32)};
  const int64_t parts = op.weights[1] ? 2 : 1, rank = op.lora_down.cols, used = op.choices.cols;
  for (int64_t route = 0; route < op.out.rows; ++route) {
    const int64_t expert = element<int32_t>(op.choices, route / used, route % used);
    ops::Project one{.x = op.x.slice_rows(route / op.routes_of_input(), 1),
                     .norm_weight = op.norm_weight,
                     .lora_down = temporary(DType::kF32, 1, parts * rank),
                     .bias = expert_of(op.bias, op.experts, expert),
                     .out = op.out.slice_rows(route, 1),
                     .epsilon = op.epsilon,
                     .lora_scale = op.lora_scale,
                     .gate = op.gate};
    assign(one.lora_down, [&](int64_t /*row*/, int64_t col) { return get(op.lora_down, route, col % rank); });
    for (int64_t p = 0; p < parts; ++p) {
      one.weights[p] = expert_of(weights[p], op.experts, expert);
      one.lora_b[p] = expert_of(op.lora_b, op.experts * parts, expert * parts + p);
    }
    run_op(one);
  }
}

}  // namespace temper::reference
