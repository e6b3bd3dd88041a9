#include "backend/reference/loops.h"

namespace temper::reference {

void run_op(const ops::Project& op) {
  const int64_t rows = op.x.rows, in = op.x.cols;
  const Tensor h = op.norm_weight ? temporary(op.x.type, rows, in) : op.x;
  if (op.norm_weight)
    run_op(ops::RmsNorm{.x = op.x, .weight = op.norm_weight, .out = h, .epsilon = op.epsilon});
  std::vector<std::vector<double>> y(rows);
  int64_t t_col = 0;
  for (size_t p = 0; p < op.weights.size(); ++p) {
    const Tensor w = dense(op.weights[p], DType::kF32), &b = op.lora_b[p];
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t j = 0; j < w.rows; ++j) {
        y[r].push_back(
            sum(in, [&](int64_t k) { return get(h, r, k) * get(w, j, k); }) +
            op.lora_scale *
                sum(b.cols, [&](int64_t k) { return get(op.lora_down, r, t_col + k) * get(b, j, k); }) +
            (op.bias ? get(op.bias, 0, std::ssize(y[r])) : 0));
      }
    }
    t_col += b.cols;
  }
  assign(op.out, [&](int64_t r, int64_t c) {
    if (op.gate) return gated(*op.gate, y[r][c], y[r][op.out.cols + c]).value;
    return y[r][c] + (op.addend ? get(op.addend, r, c) : 0);
  });
}

}  // namespace temper::reference
