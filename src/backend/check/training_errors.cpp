#include <array>

#include "backend/check/error_model.h"
#include "quant/moment_code.h"

// The loss and the optimiser.
namespace temper::tolerance {
namespace {

constexpr std::array kMoments{"first_moment", "second_moment"};

// AdamW's first or second moment, before it is stored.
Inexact new_moment(ErrorModel& m, const ops::AdamW& op, int which, double clip) {
  const HostMatrix &stored = m.before.at(kMoments.at(which)), &grads = m.before.at("grads");
  const double beta = which == 0 ? op.beta1 : op.beta2;
  Inexact moment{stored, stored};
  for (int64_t i = 0; i < stored.cols; ++i) {
    const double old = !op.moment_scales
                           ? stored(0, i)
                           : moment_code(which == 0).values.at(static_cast<size_t>(stored(0, i))) *
                                 m.before.at("moment_scales")(which, i / ops::kMomentBlock);
    moment.value(0, i) = beta * old + (1 - beta) * std::pow(clip * grads(0, i), which + 1);
    moment.error(0, i) = kFormulaError * ((which == 0 ? abs(old) : 0) + abs(moment.value(0, i)));
  }
  return moment;
}

// A code may be the next one up or down only if the moment is within its error of their boundary.
void allow_codes(ErrorModel& m, int which, const Inexact& moment) {
  const MomentCode& code = moment_code(which == 0);
  HostMatrix &of_scales = m.errors.at("moment_scales"), &steps = m.errors.at(kMoments.at(which));
  for (int64_t i = 0; i < steps.cols; ++i) {
    double& of_scale = of_scales(which, i / ops::kMomentBlock);
    of_scale = std::max(of_scale, moment.error(0, i));
  }
  for (int64_t i = 0; i < steps.cols; ++i) {
    const double scale = m.wanted.at("moment_scales")(which, i / ops::kMomentBlock);
    if (scale == 0) continue;
    const double x = moment.value(0, i) / scale;
    const double error = (moment.error(0, i) + abs(x) * of_scales(which, i / ops::kMomentBlock)) / scale;
    const auto wanted = static_cast<size_t>(m.wanted.at(kMoments.at(which))(0, i));
    const double below = x - code.floors.at(wanted);
    const double above = wanted < 255 ? code.floors.at(wanted + 1) - x : INFINITY;
    if (std::min(below, above) < error) steps(0, i) = below < above ? -1 : 1;
  }
}

}  // namespace

void add_errors(ErrorModel& m, const ops::CrossEntropy& op) {
  const HostMatrix& logits = m.before.at("logits");
  for (int64_t row = 0; row < logits.rows; ++row) {
    // An absolute error in a logarithm is a relative one in a probability.
    const double error =
        sum_error(logits.cols) + 4 * kF32Step * largest_in_row(logits, row) + 2 * cap_error(op.soft_cap);
    m.errors.at("losses")(0, row) = error;
    if (!op.gradient_scales) continue;
    const HostMatrix& gradient = m.wanted.at("logits");
    HostMatrix& of_gradient = m.errors.at("logits");
    const double scale = abs(m.before.at("gradient_scales")(0, row));
    // The cap's slope, 1 - tanh^2, cancels, so its error is a share of the probability.
    double total = 0;
    const auto weight = [&](int64_t col) {
      return std::exp(capped(logits(row, col), op.soft_cap) - op.soft_cap);
    };
    for (int64_t col = 0; op.soft_cap > 0 && col < logits.cols; ++col) total += weight(col);
    for (int64_t col = 0; col < logits.cols; ++col) {
      of_gradient(row, col) =
          error * abs(gradient(row, col)) + (total > 0 ? 2 * kFormulaError * scale * weight(col) / total : 0);
    }
    of_gradient(row, static_cast<int64_t>(m.before.at("labels")(0, row))) = error * scale;
  }
}

void add_errors(ErrorModel& m, const ops::SumOfSquares& op) {
  m.add_relative("out", sum_error(op.x.cols), m.wanted.at("out"));
}

void add_errors(ErrorModel& m, const ops::AdamW& op) {
  const double norm = std::sqrt(m.before.at("norm_squared")(0, 0));
  if (!std::isfinite(norm)) return;
  const double clip = op.max_norm > 0 ? std::min(1.0, op.max_norm / (norm + 1e-6)) : 1;
  const Inexact first = new_moment(m, op, 0, clip), second = new_moment(m, op, 1, clip);
  const HostMatrix& values = m.before.at("values");
  const double first_correction = 1 - std::pow(op.beta1, op.step);
  const double second_correction = 1 - std::pow(op.beta2, op.step);
  const auto of_value = [&](int64_t row, int64_t col) {
    const double denominator = std::sqrt(second.value(row, col) / second_correction) + op.epsilon;
    return 2 * kF32Step * abs(values(row, col)) +
           2 * op.learning_rate * first.error(row, col) / first_correction / denominator;
  };
  m.add("values", of_value);
  if (op.working) m.add("working", of_value);
  if (op.moment_scales) {
    allow_codes(m, 0, first);
    allow_codes(m, 1, second);
  } else {
    m.errors.at("first_moment") = first.error;
    m.errors.at("second_moment") = second.error;
  }
}

}  // namespace temper::tolerance
