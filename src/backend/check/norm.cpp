#include "backend/check/family.h"

namespace temper::cases {

void add_norm_gradient(HostMatrix& error, const HostMatrix& x, const HostMatrix& weight,
                       const HostMatrix& grad_out, double epsilon, double rounding) {
  const auto width = static_cast<double>(weight.cols);
  for (int64_t start = 0; start < std::ssize(x.values); start += weight.cols) {
    const int64_t row = start / x.cols, first = start % x.cols;
    const double variance = dot(x, row, first, x, row, first, weight.cols).value / width + epsilon;
    const auto grad = [&](int64_t i) { return abs(weight(0, i) * grad_out(row, first + i)); };
    double along = 0;
    for (int64_t i = 0; i < weight.cols; ++i) along += abs(x(row, first + i)) * grad(i) / width;
    for (int64_t i = 0; i < weight.cols; ++i) {
      const double terms = grad(i) + abs(x(row, first + i)) * along / variance;
      error(row, first + i) += rounding * terms / std::sqrt(variance);
    }
  }
}

namespace {

// Near the end of the range in which bf16 holds every whole number.
constexpr float kFarFromZero = 250;
constexpr float kNormEpsilon = 0.01F;

// How some values are normalised.
struct Spread {
  double mean = 0;
  double inverse = 1;
  double drift = 0;  // the size of the mean's terms, once normalised

  double normed(double x) const { return abs(x - mean) * inverse; }
  // What the relative error of a sum applies to. The mean's error moves the variance too.
  double size(double x) const { return normed(x) + drift * (1 + normed(x)); }
};

// The spread of a block of `x`.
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

struct NormCase {
  int64_t rows, cols;
  bool residual = false, backward = false;
  float epsilon = 1e-5F;
  bool scaled = false, addend = false, fp8 = false, branch_norm = false;

  ops::Op make(CaseTensors& t) const {
    const float scale = scaled ? 0.7F : 1;
    const auto input = [&] { return t.input(rows, cols); };
    const auto output = [&] { return t.output(rows, cols); };
    const Tensor x = spiked_input(t, t.act(), rows, cols);
    const Tensor weight = t.input(kF32, 1, cols, 2);
    const ops::Fp8Rows rounded = fp8 ? fp8_output(t, rows, cols) : ops::Fp8Rows();
    const ops::BranchNorm before{branch_norm ? t.input(kF32, 1, cols, 2) : Tensor(), 3 * epsilon};
    if (backward)
      return ops::RmsNormBackward{x,
                                  weight,
                                  input(),
                                  residual ? input() : Tensor(),
                                  output(),
                                  epsilon,
                                  scale,
                                  rounded,
                                  before,
                                  branch_norm ? input() : Tensor(),
                                  branch_norm ? output() : Tensor()};
    return ops::RmsNorm{x,        residual ? input() : Tensor(),
                        weight,   residual ? output() : Tensor(),
                        output(), epsilon,
                        scale,    addend ? input() : Tensor(),
                        rounded,  before};
  }
};

void add_cases(CasesOf<ops::RmsNorm>& cases) {
  cases.add_both_passes("1x1", NormCase{.rows = 1, .cols = 1, .epsilon = 0.1F});
  cases.add_both_passes("31x7_residual", NormCase{.rows = 31, .cols = 7, .residual = true, .epsilon = 0.1F});
  cases.add_both_passes("70x576_residual", NormCase{.rows = 70, .cols = 576, .residual = true});
  cases.add_both_passes("3x4100", NormCase{3, 4100});
  cases.add_both_passes("5x70_scaled", NormCase{.rows = 5, .cols = 70, .residual = true, .scaled = true});
  cases.add_both_passes("5x2064_fp8", NormCase{.rows = 5, .cols = 2064, .residual = true, .fp8 = true});
  cases.add_both_passes(
      "5x70_branch_norm",
      NormCase{
          .rows = 5, .cols = 70, .residual = true, .epsilon = 0.1F, .scaled = true, .branch_norm = true});
  cases.add_both_passes(
      "5x1152_branch_norm_fp8",
      NormCase{.rows = 5, .cols = 1152, .residual = true, .fp8 = true, .branch_norm = true});
  cases.add("5x70_addend", NormCase{.rows = 5, .cols = 70, .addend = true});
}

void add_like(Cases& cases, const ops::RmsNorm& op) {
  cases.make<NormCase>(3, op.x.cols, op.residual, false, 1e-5F, op.sum_scale != 1, op.addend, op.fp8.words,
                       op.branch_norm.weight);
}

void add_like(Cases& cases, const ops::RmsNormBackward& op) {
  cases.make<NormCase>(3, op.sum.cols, op.grad_sum, true, 1e-5F, op.sum_scale != 1, false, op.fp8.words,
                       op.branch);
}

void add_errors(ErrorModel& m, const ops::RmsNorm& op) {
  // Rounding s moves both an element and the root mean square.
  m.add_relative("out", sum_error(op.x.cols) + (op.residual ? 2 * m.act_rounding : 0), m.wanted.at("out"));
  if (op.addend) m.add_relative("out", sum_error(op.x.cols), m.before.at("addend"));
  if (!op.branch_norm.weight) return;
  // The normed branch is no larger than s and the residual together, and may cancel the residual.
  const HostMatrix &sum = m.wanted.at("sum"), &residual = m.before.at("residual"),
                   &weight = m.before.at("weight");
  const auto of_sum = [&](int64_t row, int64_t col) {
    return sum_error(sum.cols) * (abs(sum(row, col)) + abs(op.sum_scale * residual(row, col)));
  };
  m.add("sum", of_sum);
  std::vector<double> inverses(sum.rows);
  for (int64_t row = 0; row < sum.rows; ++row)
    inverses[row] = spread_of(sum, row, 1, 0, sum.cols, ops::Norm::kRms, op.epsilon).inverse;
  m.add("out",
        [&](int64_t row, int64_t col) { return of_sum(row, col) * inverses[row] * abs(weight(0, col)); });
}

void add_errors(ErrorModel& m, const ops::RmsNormBackward& op) {
  HostMatrix& of_grad_x = m.errors.at("grad_x");
  add_norm_gradient(of_grad_x, m.before.at("sum"), m.before.at("weight"), m.before.at("grad_out"), op.epsilon,
                    sum_error(op.sum.cols));
  if (!op.branch) return;
  const HostMatrix carried = m.once_rounded(m.wanted.at("grad_x"), of_grad_x).error;
  add_norm_gradient(m.errors.at("grad_branch"), m.before.at("branch"), m.before.at("branch_weight"), carried,
                    op.branch_norm.epsilon, 1);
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
                          .out = t.output(pixels, channels),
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

using enum ops::Norm;
using enum ops::Factor;

// As spiked_input, with a mean.
Tensor modulated_input(CaseTensors& t, int64_t rows, int64_t cols, ops::Norm norm) {
  return t.filled(t.act(), rows, cols, [&](int64_t row, int64_t col) {
    if (row == 0 && rows > 1 && norm == kLayer) return kFarFromZero + t.random().symmetric(0.7F);
    const bool is_spike = col == (row % 2 == 0 ? cols - 1 : 0);
    return 0.5F + (is_spike ? std::sqrt(static_cast<float>(cols)) / 4 : t.random().symmetric(1));
  });
}

// Under LayerNorm, the first row lies far from zero, where a variance from the mean square would be wrong.
struct ModulateCase {
  int64_t rows, cols;
  ops::Norm norm;
  std::optional<ops::Factor> factor;  // with a scale
  bool weight = false, bias = false, shift = false, addend = false;

  ops::Op make(CaseTensors& t) const {
    return ops::Modulate{.x = modulated_input(t, rows, cols, norm),
                         .weight = weight ? t.input(kF32, 1, cols, 2) : Tensor(),
                         .bias = bias ? t.input(kF32, 1, cols) : Tensor(),
                         .scale = factor ? t.input(1, cols, 2) : Tensor(),
                         .shift = shift ? t.input(1, cols) : Tensor(),
                         .addend = addend ? t.input(rows, cols) : Tensor(),
                         .out = t.output(rows, cols),
                         .norm = norm,
                         .factor = factor.value_or(kTanh),
                         .epsilon = kNormEpsilon};
  }
};

void add_cases(CasesOf<ops::Modulate>& cases) {
  cases.add("33x172_layer_shift",
            ModulateCase{.rows = 33, .cols = 172, .norm = kLayer, .factor = kOnePlus, .shift = true});
  cases.add("31x7_gate_addend",
            ModulateCase{.rows = 31, .cols = 7, .norm = kNone, .factor = kPlain, .addend = true});
  cases.add(
      "3x3840_rms_tanh_addend",
      ModulateCase{.rows = 3, .cols = 3840, .norm = kRms, .factor = kTanh, .weight = true, .addend = true});
  cases.add("3x4100_layer_weight_bias",
            ModulateCase{.rows = 3, .cols = 4100, .norm = kLayer, .weight = true, .bias = true});
  cases.add("1x1001_rms", ModulateCase{.rows = 1, .cols = 1001, .norm = kRms});
}

// Threads hold a whole row, so the width is the op's own.
void add_like(Cases& cases, const ops::Modulate& op) {
  const auto factor = op.scale ? std::optional(op.factor) : std::nullopt;
  cases.add(joined(op.x.cols, op.norm, op.scale, op.factor, op.weight, op.bias, op.shift, op.addend),
            ModulateCase{3, op.x.cols, op.norm, factor, as_field(op.weight), as_field(op.bias),
                         as_field(op.shift), as_field(op.addend)});
}

struct ModulateBackwardCase {
  int64_t rows, cols;
  ops::Norm norm;
  ops::Factor factor;
  bool weight = false, grad_other = false, grad_x = true, grad_scale = true, grad_shift = false;

  ops::Op make(CaseTensors& t) const {
    const ops::Modulate forward{.x = modulated_input(t, rows, cols, norm),
                                .weight = weight ? t.input(kF32, 1, cols, 2) : Tensor(),
                                .scale = t.input(1, cols, 2),
                                .norm = norm,
                                .factor = factor,
                                .epsilon = kNormEpsilon};
    return ops::ModulateBackward{
        .forward = forward,
        .grad_out =
            t.filled(t.act(), rows, cols, [&](int64_t, int64_t) { return 0.25F + t.random().symmetric(1); }),
        .grad_other = grad_other ? t.input(rows, cols) : Tensor(),
        .grad_x = grad_x ? t.output(rows, cols) : Tensor(),
        .grad_scale = grad_scale ? t.output(1, cols) : Tensor(),
        .grad_shift = grad_shift ? t.output(1, cols) : Tensor()};
  }
};

void add_cases(CasesOf<ops::ModulateBackward>& cases) {
  const auto backward = [&](std::string_view name, const ModulateBackwardCase& description) {
    cases.add(fmt::format("{}x{}_{}", description.rows, description.cols, name), description);
  };
  backward(
      "layer_other_shift",
      {.rows = 33, .cols = 172, .norm = kLayer, .factor = kOnePlus, .grad_other = true, .grad_shift = true});
  backward("rms_tanh", {.rows = 9, .cols = 3840, .norm = kRms, .factor = kTanh, .weight = true});
  backward("layer_no_sums",
           {.rows = 1, .cols = 2051, .norm = kLayer, .factor = kOnePlus, .grad_scale = false});
  // More rows than a large GPU has groups.
  backward("gate", {.rows = 700, .cols = 7, .norm = kNone, .factor = kPlain});
  backward("layer_sums_only",
           {.rows = 700, .cols = 24, .norm = kLayer, .factor = kPlain, .grad_x = false, .grad_shift = true});
}

void add_like(Cases& cases, const ops::ModulateBackward& op) {
  const ops::Modulate& forward = op.forward;
  cases.make<ModulateBackwardCase>(kRows, forward.x.cols, forward.norm, forward.factor, forward.weight,
                                   op.grad_other, op.grad_x, op.grad_scale, op.grad_shift);
}

// The size of weight * factor(scale). A tanh has an absolute error.
std::vector<double> gain_sizes(const ErrorModel& m, const ops::Modulate& op) {
  std::vector<double> sizes(op.x.cols);
  for (int64_t col = 0; col < op.x.cols; ++col) {
    sizes[col] = size_or(m, "weight", 0, col, 1);
    if (op.scale && op.factor != kTanh)
      sizes[col] *= abs(m.before.at("scale")(0, col) + (op.factor == kOnePlus ? 1 : 0));
  }
  return sizes;
}

std::vector<Spread> row_spreads(const HostMatrix& x, const ops::Modulate& op) {
  std::vector<Spread> spreads(x.rows);
  for (int64_t row = 0; row < x.rows; ++row)
    spreads[row] = spread_of(x, row, 1, 0, x.cols, op.norm, op.epsilon);
  return spreads;
}

void add_errors(ErrorModel& m, const ops::Modulate& op) {
  const HostMatrix& x = m.before.at("x");
  const std::vector<double> gains = gain_sizes(m, op);
  const std::vector<Spread> spreads = row_spreads(x, op);
  m.add("out", [&](int64_t row, int64_t col) {
    const double added =
        size_or(m, "bias", 0, col, 0) + size_or(m, "shift", 0, col, 0) + size_or(m, "addend", row, col, 0);
    return sum_error(x.cols) * spreads[row].size(x(row, col)) * gains[col] + 2 * kF32Step * added;
  });
}

void add_errors(ErrorModel& m, const ops::ModulateBackward& op) {
  const HostMatrix &x = m.before.at("x"), &grad_out = m.before.at("grad_out");
  const std::vector<double> gains = gain_sizes(m, op.forward);
  const std::vector<Spread> spreads = row_spreads(x, op.forward);
  const auto width = static_cast<double>(x.cols);
  for (int64_t row = 0; op.grad_x && row < x.rows; ++row) {
    const Spread& spread = spreads[row];
    const auto grad = [&](int64_t col) { return gains[col] * abs(grad_out(row, col)); };
    double mean = 0, along = 0, along_size = 0;
    for (int64_t col = 0; op.forward.norm != kNone && col < x.cols; ++col) {
      mean += grad(col) / width;
      along += grad(col) * spread.normed(x(row, col)) / width;
      along_size += grad(col) * spread.size(x(row, col)) / width;
    }
    for (int64_t col = 0; col < x.cols; ++col) {
      const double terms = (grad(col) + mean) * (1 + spread.drift) + spread.size(x(row, col)) * along +
                           spread.normed(x(row, col)) * along_size;
      m.errors.at("grad_x")(row, col) += sum_error(x.cols) * spread.inverse * terms;
    }
  }
  for (int64_t i = 0; op.grad_scale && i < std::ssize(x.values); ++i) {
    const int64_t row = i / x.cols, col = i % x.cols;
    const double grad = abs(grad_out(row, col));
    m.errors.at("grad_scale")(0, col) += (sum_error(x.rows) + sum_error(x.cols)) * grad *
                                         spreads[row].size(x(row, col)) * size_or(m, "weight", 0, col, 1);
    if (op.grad_shift) m.errors.at("grad_shift")(0, col) += sum_error(x.rows) * grad;
  }
}

}  // namespace

TEMPER_NORM_OPS(TEMPER_DEFINE_CHECKS)

}  // namespace temper::cases
