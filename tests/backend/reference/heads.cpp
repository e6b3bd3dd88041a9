#include "backend/reference/loops.h"

namespace temper::reference {

void run_op(const ops::HeadNorm& op) {
  const Tensor out = temporary(DType::kF32, op.x.rows, op.x.cols);
  for (int64_t col = 0; col < op.x.cols; col += op.weight.cols) {
    const auto head = [&](const Tensor& t) { return t.slice_cols(col, op.weight.cols); };
    run_op(ops::RmsNorm{.x = head(op.x), .weight = op.weight, .out = head(out), .epsilon = op.epsilon});
  }
  if (op.table) run_op(ops::Rope{out, op.table, op.positions, op.weight.cols});
  run_op(ops::Copy{out, op.out});
}

void run_op(const ops::HeadNormBackward& op) {
  const Tensor grad = temporary(DType::kF32, op.x.rows, op.x.cols);
  run_op(ops::Copy{op.grad_out, grad});
  if (op.table) run_op(ops::Rope{grad, op.table, op.positions, op.weight.cols, ops::Pairing::kHalves, true});
  for (int64_t col = 0; col < op.x.cols; col += op.weight.cols) {
    const auto head = [&](const Tensor& t) { return t.slice_cols(col, op.weight.cols); };
    run_op(ops::RmsNormBackward{head(op.x), op.weight, head(grad), {}, head(op.grad_x), op.epsilon});
  }
}

void run_op(const ops::Rope& op) {
  const int64_t pairs = op.table.cols / 2;
  const bool halves = op.pairing == ops::Pairing::kHalves;
  for (int64_t r = 0; r < op.x.rows; ++r) {
    for (int64_t head = 0; head < op.x.cols; head += op.head_size) {
      for (int64_t i = 0; i < pairs; ++i) {
        const double cos = get(op.table, integer(op.positions, r), i);
        const double sin = get(op.table, integer(op.positions, r), pairs + i) * (op.inverse ? -1 : 1);
        const int64_t first = head + (halves ? i : 2 * i), second = first + (halves ? pairs : 1);
        const double u = get(op.x, r, first), v = get(op.x, r, second);
        set(op.x, r, first, u * cos - v * sin);
        set(op.x, r, second, v * cos + u * sin);
      }
    }
  }
}

void run_op(const ops::StoreKeys& op) {
  const Tensor k = temporary(op.k.type, op.k.rows, op.k.cols);
  run_op(ops::Copy{op.k, k});
  for (const auto& [x, norm, table] :
       {std::tuple{op.q, op.q_norm, op.q_table ? op.q_table : op.table}, {k, op.k_norm, op.table}}) {
    if (norm) run_op(ops::HeadNorm{x, norm, x, op.epsilon});
    if (table) run_op(ops::Rope{x, table, op.positions, op.head_size});
  }
  for (int64_t r = 0; r < k.rows; ++r) {
    run_op(ops::Copy{k.slice_rows(r, 1), op.keys.slice_rows(integer(op.slots, r), 1)});
    run_op(ops::Copy{op.v.slice_rows(r, 1), op.values.slice_rows(integer(op.slots, r), 1)});
  }
}

void run_op(const ops::SplitHeads& op) {
  for (int64_t head = 0; head < op.joined.cols / op.head_size; ++head) {
    const Tensor joined = op.joined.slice_cols(head * op.head_size, op.head_size);
    const Tensor apart = (head % 2 == 0 ? op.even : op.odd).slice_cols(head / 2 * op.head_size, op.head_size);
    run_op(op.inverse ? ops::Copy{apart, joined} : ops::Copy{joined, apart});
  }
}

}  // namespace temper::reference
