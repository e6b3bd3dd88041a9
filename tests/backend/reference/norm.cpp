#include "backend/reference/loops.h"

namespace temper::reference {

void run_op(const ops::RmsNorm& op) {
  if (op.residual)
    assign(op.sum, [&](int64_t r, int64_t c) { return get(op.x, r, c) + get(op.residual, r, c); });
  const Tensor& s = op.residual ? op.sum : op.x;
  for (int64_t r = 0; r < s.rows; ++r) {
    const double root = rms(s, r, op.epsilon);
    for (int64_t c = 0; c < s.cols; ++c) set(op.out, r, c, get(s, r, c) / root * get(op.weight, 0, c));
  }
}

void run_op(const ops::RmsNormBackward& op) {
  const int64_t width = op.sum.cols;
  for (int64_t r = 0; r < op.sum.rows; ++r) {
    const double root = rms(op.sum, r, op.epsilon);
    const auto grad_normed = [&](int64_t c) { return get(op.grad_out, r, c) * get(op.weight, 0, c); };
    const double grad_root =
        sum(width, [&](int64_t c) { return -grad_normed(c) * get(op.sum, r, c) / (root * root); });
    for (int64_t c = 0; c < width; ++c) {
      const double others = op.grad_sum ? get(op.grad_sum, r, c) : 0;
      set(op.grad_x, r, c, grad_normed(c) / root + grad_root * get(op.sum, r, c) / (width * root) + others);
    }
  }
}

void run_op(const ops::GroupNorm& op) {
  const int64_t size = op.x.cols / op.groups;
  for (int64_t first = 0; first < op.x.cols; first += size) {
    const Statistics of_group = statistics_of(op.x.slice_cols(first, size), ops::Norm::kLayer, op.epsilon);
    assign(op.out.slice_cols(first, size), [&](int64_t r, int64_t c) {
      const double normed = (get(op.x, r, first + c) - of_group.mean) / of_group.root;
      const double affine = normed * get(op.weight, 0, first + c) + get(op.bias, 0, first + c);
      return op.silu ? affine * gate_factor(ops::Activation::kSilu, affine) : affine;
    });
  }
}

}  // namespace temper::reference
