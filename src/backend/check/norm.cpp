#include "backend/check/norm.h"

namespace temper::cases {

void add_norm_gradient(ErrorModel& m, const HostMatrix& x, double epsilon) {
  const HostMatrix &weight = m.before.at("weight"), &grad_out = m.before.at("grad_out");
  HostMatrix& error = m.errors.at("grad_x");
  const auto width = static_cast<double>(weight.cols);
  for (int64_t start = 0; start < std::ssize(x.values); start += weight.cols) {
    const int64_t row = start / x.cols, first = start % x.cols;
    const double variance = dot(x, row, first, x, row, first, weight.cols).value / width + epsilon;
    const auto grad = [&](int64_t i) { return abs(weight(0, i) * grad_out(row, first + i)); };
    double along = 0;
    for (int64_t i = 0; i < weight.cols; ++i) along += abs(x(row, first + i)) * grad(i) / width;
    for (int64_t i = 0; i < weight.cols; ++i) {
      const double terms = grad(i) + abs(x(row, first + i)) * along / variance;
      error(row, first + i) += sum_error(weight.cols) * terms / std::sqrt(variance);
    }
  }
}

Spread spread_of(const HostMatrix& x, int64_t row, int64_t rows, int64_t col, int64_t cols, ops::Norm norm,
                 double epsilon) {
  if (norm == ops::Norm::kNone) return {};
  const auto mean_of = [&](auto term) {
    double total = 0;
    for (int64_t i = 0; i < rows * cols; ++i) total += term(x(row + i / cols, col + i % cols));
    return total / static_cast<double>(rows * cols);
  };
  const bool centred = norm == ops::Norm::kLayer;
  const double mean = centred ? mean_of([](double value) { return value; }) : 0;
  const double inverse =
      1 / std::sqrt(mean_of([&](double value) { return std::pow(value - mean, 2); }) + epsilon);
  return {mean, inverse, centred ? inverse * mean_of([](double value) { return abs(value); }) : 0};
}

namespace {

struct NormCase {
  int64_t rows, cols;
  bool residual = false, backward = false;
  float epsilon = 1e-5F;

  ops::Op make(CaseTensors& t) const {
    const auto input = [&] { return t.input(t.act(), rows, cols); };
    const auto output = [&] { return t.output(t.act(), rows, cols); };
    const Tensor x = spiked_input(t, t.act(), rows, cols);
    const Tensor weight = t.input(kF32, 1, cols, 2);
    if (backward)
      return ops::RmsNormBackward{x, weight, input(), residual ? input() : Tensor(), output(), epsilon};
    return ops::RmsNorm{
        x, residual ? input() : Tensor(), weight, residual ? output() : Tensor(), output(), epsilon};
  }
};

void add_cases(CasesOf<ops::RmsNorm>& cases) {
  cases.add_both_passes("1x1", NormCase{.rows = 1, .cols = 1, .epsilon = 0.1F});
  cases.add_both_passes("31x7_residual", NormCase{.rows = 31, .cols = 7, .residual = true, .epsilon = 0.1F});
  cases.add_both_passes("70x576_residual", NormCase{.rows = 70, .cols = 576, .residual = true});
  cases.add_both_passes("3x4100", NormCase{3, 4100});
}

void add_like(Cases& cases, const ops::RmsNorm& op) {
  cases.make<NormCase>(3, small_width(op.x.cols), static_cast<bool>(op.residual));
}

void add_like(Cases& cases, const ops::RmsNormBackward& op) {
  cases.make<NormCase>(3, small_width(op.sum.cols), static_cast<bool>(op.grad_sum), true);
}

void add_errors(ErrorModel& m, const ops::RmsNorm& op) {
  // Rounding s moves both an element and the root mean square.
  m.add_relative("out", sum_error(op.x.cols) + (op.residual ? 2 * m.act_rounding : 0), m.wanted.at("out"));
}

void add_errors(ErrorModel& m, const ops::RmsNormBackward& op) {
  add_norm_gradient(m, m.before.at("sum"), op.epsilon);
}

// Groups and their channels differ in mean and in size. The first group lies far from zero.
struct GroupNormCase {
  int64_t pixels, channels, groups;
  bool silu = false;

  ops::Op make(CaseTensors& t) const {
    const int64_t size = channels / groups;
    const Tensor x = t.filled(t.act(), pixels, channels, [&](int64_t pixel, int64_t channel) {
      const int64_t group = channel / size;
      if (group == 0 && groups > 1) return kFarFromZero + t.random().symmetric(0.7F);
      const bool is_spike = pixel == (group % 2 == 0 ? pixels - 1 : 0);
      const float value = is_spike ? std::sqrt(static_cast<float>(pixels)) / 2 : t.random().symmetric(1);
      return std::ldexp(value + static_cast<float>(channel % 3), -static_cast<int>(group % 4));
    });
    return ops::GroupNorm{.x = x,
                          .weight = t.input(kF32, 1, channels, 2),
                          .bias = t.input(kF32, 1, channels),
                          .out = t.output(t.act(), pixels, channels),
                          .groups = groups,
                          .epsilon = kNormEpsilon,
                          .silu = silu};
  }
};

void add_cases(CasesOf<ops::GroupNorm>& cases) {
  cases.add("70x128_groups32_silu", GroupNormCase{70, 128, 32, /*silu=*/true});
  cases.add("2111x12_groups4", GroupNormCase{2111, 12, 4});
  cases.add("33x7_groups7_silu", GroupNormCase{33, 7, 7, /*silu=*/true});
  cases.add("1x2100_groups1", GroupNormCase{1, 2100, 1});
}

void add_like(Cases& cases, const ops::GroupNorm& op) {
  cases.make<GroupNormCase>(140, op.x.cols, op.groups, op.silu);
}

void add_errors(ErrorModel& m, const ops::GroupNorm& op) {
  constexpr double kSteepestSilu = 1.1;
  const HostMatrix &x = m.before.at("x"), &weight = m.before.at("weight"), &bias = m.before.at("bias");
  const int64_t size = x.cols / op.groups;
  std::vector<Spread> spreads(op.groups);
  for (int64_t group = 0; group < op.groups; ++group)
    spreads[group] = spread_of(x, 0, x.rows, group * size, size, ops::Norm::kLayer, op.epsilon);
  m.add("out", [&](int64_t row, int64_t col) {
    const Spread& spread = spreads[col / size];
    const double error = sum_error(x.rows * size) * spread.size(x(row, col)) * abs(weight(0, col)) +
                         kF32Step * abs(bias(0, col));
    if (!op.silu) return error;
    const double affine = (x(row, col) - spread.mean) * spread.inverse * weight(0, col) + bias(0, col);
    return kSteepestSilu * error + activated(ops::Activation::kSilu, affine).error;
  });
}

}  // namespace

TEMPER_NORM_OPS(TEMPER_DEFINE_CHECKS)

}  // namespace temper::cases
