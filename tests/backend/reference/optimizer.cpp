#include "backend/reference/loops.h"

namespace temper::reference {
namespace {

// As bitsandbytes finds it: the nearest, and then a step away from zero if that has lost the sign.
int64_t moment_code_of(double x, const std::array<float, 256>& values) {
  int64_t code = 0;
  for (int64_t i = 1; i < 256; ++i) code = std::abs(values[i] - x) < std::abs(values[code] - x) ? i : code;
  if ((values[code] < 0) != (x < 0)) code += x > 0 ? 1 : -1;
  return code;
}

// AdamW's first or second moment, whichever way it is stored.
struct Moment {
  Moment(const ops::AdamW& op, int which)
      : stored(which == 0 ? op.first_moment : op.second_moment),
        scales(op.moment_scales ? op.moment_scales.slice_rows(which, 1) : Tensor()),
        code(dynamic_code_values(which == 0)),
        values(factor(stored, false)) {
    for (int64_t i = 0; scales && i < stored.cols; ++i)
      values[i] = code.at(static_cast<size_t>(values[i])) * get(scales, 0, i / ops::kMomentBlock);
  }

  void store() const {
    if (!scales) return assign(stored, [&](int64_t, int64_t i) { return values[i]; });
    std::vector<double> largest(scales.cols);
    for (int64_t i = 0; i < stored.cols; ++i)
      largest[i / ops::kMomentBlock] = std::max(largest[i / ops::kMomentBlock], std::abs(values[i]));
    assign(scales, [&](int64_t, int64_t block) { return largest[block]; });
    assign(stored, [&](int64_t, int64_t i) {
      return moment_code_of(values[i] == 0 ? 0 : values[i] / largest[i / ops::kMomentBlock], code);
    });
  }

  Tensor stored, scales;
  std::array<float, 256> code;
  std::vector<double> values;
};

}  // namespace

void run_op(const ops::SumOfSquares& op) {
  set(op.out, 0, 0, sum(op.x.cols, [&](int64_t i) { return get(op.x, 0, i) * get(op.x, 0, i); }));
}

void run_op(const ops::AdamW& op) {
  const double norm = std::sqrt(get(op.norm_squared, 0, 0));
  if (!std::isfinite(norm)) return run_op(ops::Clear{op.grads});
  Moment firsts(op, 0), seconds(op, 1);
  const double clip = op.max_norm > 0 ? std::min(1.0, op.max_norm / (norm + 1e-6)) : 1;
  const double beta1 = op.beta1, beta2 = op.beta2, rate = op.learning_rate;
  for (int64_t i = 0; i < op.values.cols; ++i) {
    const double grad = clip * get(op.grads, 0, i);
    const double first = beta1 * firsts.values[i] + (1 - beta1) * grad;
    const double second = beta2 * seconds.values[i] + (1 - beta2) * grad * grad;
    const double direction = first / (1 - std::pow(beta1, op.step)) /
                             (std::sqrt(second / (1 - std::pow(beta2, op.step))) + op.epsilon);
    firsts.values[i] = first;
    seconds.values[i] = second;
    set(op.values, 0, i, get(op.values, 0, i) * (1 - rate * op.weight_decay) - rate * direction);
    if (op.working) set(op.working, 0, i, get(op.values, 0, i));
  }
  firsts.store();
  seconds.store();
  run_op(ops::Clear{op.grads});
}

}  // namespace temper::reference
