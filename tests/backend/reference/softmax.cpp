#include "backend/reference/loops.h"

namespace temper::reference {

void run_op(const ops::Softmax& op) {
  std::vector<double> scores(op.x.cols);
  for (int64_t r = 0; r < op.x.rows; ++r) {
    for (int64_t c = 0; c < op.x.cols; ++c) scores[c] = get(op.x, r, c) + get_or(op.bias, r, c, 0);
    const double total = log_sum_exp(scores);
    for (int64_t c = 0; c < op.x.cols; ++c) set(op.out, r, c, std::exp(scores[c] - total));
  }
}

void run_op(const ops::CrossEntropy& op) {
  for (int64_t r = 0; r < op.logits.rows; ++r) {
    std::vector<double> logits = factor(op.logits.slice_rows(r, 1), false);
    for (double& logit : logits) logit = capped(logit, op.soft_cap);
    const double normaliser = log_sum_exp(logits);
    const int64_t label = integer(op.labels, r);
    set(op.losses, 0, r, normaliser - logits[label]);
    for (int64_t c = 0; op.gradient_scales && c < op.logits.cols; ++c) {
      set(op.logits, r, c,
          get(op.gradient_scales, 0, r) * (std::exp(logits[c] - normaliser) - (c == label ? 1 : 0)) *
              cap_slope(logits[c], op.soft_cap));
    }
  }
}

}  // namespace temper::reference
