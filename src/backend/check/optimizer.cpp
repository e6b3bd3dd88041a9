#include "backend/check/optimizer.h"

#include "quant/moment_code.h"

namespace temper::cases {
namespace {

struct SumOfSquaresCase {
  int64_t count;

  ops::Op make(CaseTensors& t) const {
    return ops::SumOfSquares{spiked_input(t, kF32, 1, count), t.output(kF32, 1, 1)};
  }
};

void add_cases(CasesOf<ops::SumOfSquares>& cases) {
  for (const int64_t count : {1, 172, 70001}) cases.add(fmt::format("{}", count), SumOfSquaresCase{count});
}

void add_like(Cases& cases, const ops::SumOfSquares& /*op*/) { cases.make<SumOfSquaresCase>(5001); }

void add_errors(ErrorModel& m, const ops::SumOfSquares& op) {
  m.add_relative("out", sum_error(op.x.cols), m.wanted.at("out"));
}

void add_cases(CasesOf<ops::AdamW>& cases) {
  cases.add("first_step", AdamWCase{.count = 33, .step = 1});
  cases.add("clipped_decay_working",
            AdamWCase{.count = 20001, .max_norm = 1, .decay = 0.5F, .working = true});
  cases.add("within_max_norm", AdamWCase{.count = 1, .max_norm = 5});
  cases.add("infinite_norm", AdamWCase{.count = 70,
                                       .norm_squared = FloatLimits::infinity(),
                                       .max_norm = 1,
                                       .decay = 0.5F,
                                       .working = true});
  cases.add("nan_norm", AdamWCase{.count = 31, .norm_squared = FloatLimits::quiet_NaN()});
  cases.add("8_bit_first_step", AdamWCase{.count = 1030, .step = 1, .coded = true});
  cases.add("8_bit_clipped_decay_working",
            AdamWCase{.count = 20001, .max_norm = 1, .decay = 0.5F, .working = true, .coded = true});
  cases.add("8_bit_part_of_a_block", AdamWCase{.count = 33, .coded = true});
  cases.add("8_bit_infinite_norm", AdamWCase{.count = 2300,
                                             .norm_squared = FloatLimits::infinity(),
                                             .max_norm = 1,
                                             .decay = 0.5F,
                                             .working = true,
                                             .coded = true});
  cases.add("8_bit_nan_norm",
            AdamWCase{.count = 300, .norm_squared = FloatLimits::quiet_NaN(), .coded = true});
}

void add_like(Cases& cases, const ops::AdamW& op) {
  cases.make<AdamWCase>(5001, 7, 9.0F, 1.0F, 0.5F, op.working, op.moment_scales);
}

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

}  // namespace

TEMPER_OPTIMIZER_OPS(TEMPER_DEFINE_CHECKS)

}  // namespace temper::cases
