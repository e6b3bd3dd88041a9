#include "backend/check/norm.h"

namespace temper::cases {
namespace {

// As spiked_input, with a mean.
Tensor modulated_input(CaseTensors& t, int64_t rows, int64_t cols, ops::Norm norm) {
  return t.filled(t.act(), rows, cols, [&](int64_t row, int64_t col) {
    if (row == 0 && rows > 1 && norm == ops::Norm::kLayer) return kFarFromZero + t.random().symmetric(0.7F);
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
                         .scale = factor ? t.input(t.act(), 1, cols, 2) : Tensor(),
                         .shift = shift ? t.input(t.act(), 1, cols) : Tensor(),
                         .addend = addend ? t.input(t.act(), rows, cols) : Tensor(),
                         .out = t.output(t.act(), rows, cols),
                         .norm = norm,
                         .factor = factor.value_or(ops::Factor::kTanh),
                         .epsilon = kNormEpsilon};
  }
};

void add_cases(CasesOf<ops::Modulate>& cases) {
  using enum ops::Norm;
  using enum ops::Factor;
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
  const ModulateCase each{3,
                          op.x.cols,
                          op.norm,
                          op.scale ? std::optional(op.factor) : std::nullopt,
                          static_cast<bool>(op.weight),
                          static_cast<bool>(op.bias),
                          static_cast<bool>(op.shift),
                          static_cast<bool>(op.addend)};
  cases.add(
      joined(each.cols, op.norm, op.scale.rows, op.factor, each.weight, each.bias, each.shift, each.addend),
      each);
}

struct ModulateBackwardCase {
  int64_t rows, cols;
  ops::Norm norm;
  ops::Factor factor;
  bool weight = false, grad_other = false, grad_x = true, grad_scale = true, grad_shift = false;

  ops::Op make(CaseTensors& t) const {
    const ops::Modulate forward{.x = modulated_input(t, rows, cols, norm),
                                .weight = weight ? t.input(kF32, 1, cols, 2) : Tensor(),
                                .scale = t.input(t.act(), 1, cols, 2),
                                .norm = norm,
                                .factor = factor,
                                .epsilon = kNormEpsilon};
    return ops::ModulateBackward{
        .forward = forward,
        .grad_out =
            t.filled(t.act(), rows, cols, [&](int64_t, int64_t) { return 0.25F + t.random().symmetric(1); }),
        .grad_other = grad_other ? t.input(t.act(), rows, cols) : Tensor(),
        .grad_x = grad_x ? t.output(t.act(), rows, cols) : Tensor(),
        .grad_scale = grad_scale ? t.output(t.act(), 1, cols) : Tensor(),
        .grad_shift = grad_shift ? t.output(t.act(), 1, cols) : Tensor()};
  }
};

void add_cases(CasesOf<ops::ModulateBackward>& cases) {
  using enum ops::Norm;
  using enum ops::Factor;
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
  cases.make<ModulateBackwardCase>(kRows, forward.x.cols, forward.norm, forward.factor,
                                   static_cast<bool>(forward.weight), static_cast<bool>(op.grad_other),
                                   static_cast<bool>(op.grad_x), static_cast<bool>(op.grad_scale),
                                   static_cast<bool>(op.grad_shift));
}

// The size of weight * factor(scale). A tanh has an absolute error.
std::vector<double> gain_sizes(const ErrorModel& m, const ops::Modulate& op) {
  std::vector<double> sizes(op.x.cols);
  for (int64_t col = 0; col < op.x.cols; ++col) {
    sizes[col] = size_or(m, "weight", 0, col, 1);
    if (op.scale && op.factor != ops::Factor::kTanh)
      sizes[col] *= abs(m.before.at("scale")(0, col) + (op.factor == ops::Factor::kOnePlus ? 1 : 0));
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
    for (int64_t col = 0; op.forward.norm != ops::Norm::kNone && col < x.cols; ++col) {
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

TEMPER_MODULATE_OPS(TEMPER_DEFINE_CHECKS)

}  // namespace temper::cases
