#include "backend/reference/loops.h"

namespace temper::reference {

void run_op(const ops::Copy& op) {
  const Tensor from = dense(op.from, op.to.type);
  assign(op.to,
         [&](int64_t r, int64_t c) { return get(from, r, c) + (op.accumulate ? get(op.to, r, c) : 0); });
}

void run_op(const ops::Clear& op) {
  assign(op.out, [](int64_t, int64_t) { return 0; });
}

void run_op(const ops::GatherRows& op) {
  const Tensor table = dense(op.table, op.out.type);
  assign(op.out, [&](int64_t r, int64_t c) { return get(table, integer(op.index, r), c); });
}

void run_op(const ops::GatherRowsBackward& op) {
  assign(op.grad_table, [&](int64_t r, int64_t c) {
    return get(op.grad_table, r, c) + sum(op.index.cols, [&](int64_t i) {
             return integer(op.index, i) == r ? get(op.grad_out, i, c) : 0;
           });
  });
}

void run_op(const ops::SumRows& op) {
  assign(op.out, [&](int64_t r, int64_t c) {
    const int64_t first = integer(op.starts, r);
    return sum(integer(op.starts, r + 1) - first,
               [&](int64_t i) { return get(op.from, integer(op.members, first + i), c); });
  });
}

}  // namespace temper::reference
