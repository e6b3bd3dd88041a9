#include "backend/reference/loops.h"

namespace temper::reference {

void run_op(const ops::Matmul& op) {
  const bool a_k_first = op.layout == ops::Layout::kTN, b_k_first = op.layout != ops::Layout::kNT;
  const std::vector<double> a = factor(op.a, a_k_first), extra_a = factor(op.extra_a, a_k_first);
  const std::vector<double> b = factor(dense(op.b, op.a.type), b_k_first);
  const std::vector<double> extra_b = factor(op.extra_b, b_k_first);
  const int64_t depth = op.depth(), extra = op.extra_depth();
  assign(op.out, [&](int64_t m, int64_t n) {
    const double product =
        sum(depth, [&](int64_t k) { return a[m * depth + k] * b[n * depth + k]; }) +
        sum(extra, [&](int64_t k) { return extra_a[m * extra + k] * extra_b[n * extra + k]; });
    return op.scale * product + (op.accumulate ? get(op.out, m, n) : 0) +
           (op.addend ? get(op.addend, m, n) : 0);
  });
}

}  // namespace temper::reference
