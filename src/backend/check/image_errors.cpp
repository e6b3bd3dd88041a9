#include "backend/check/error_model.h"

// The ops that serve image models.
namespace temper::tolerance {
namespace {

// How some values are normalised.
struct Spread {
  double mean = 0;
  double inverse = 1;
  double drift = 0;  // the size of the mean's terms, once normalised

  double normed(double x) const { return abs(x - mean) * inverse; }
  // What the relative error of a sum applies to. The mean's error moves the variance too.
  double size(double x) const { return normed(x) + drift * (1 + normed(x)); }
};

// Of a block of `x`.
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

double size_or(const ErrorModel& m, std::string_view name, int64_t row, int64_t col, double missing) {
  const auto found = m.before.find(name);
  return found == m.before.end() ? missing : abs(found->second(row, col));
}

// Of weight * factor(scale). A tanh has an absolute error.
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

}  // namespace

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

void add_errors(ErrorModel& m, const ops::Activate& op) {
  const HostMatrix& x = m.before.at("x");
  m.add("out", [&](int64_t row, int64_t col) {
    return activated(op.activation, op.sharpness * x(row, col)).error / op.sharpness;
  });
}

void add_errors(ErrorModel& m, const ops::ActivateBackward& op) {
  const HostMatrix &x = m.before.at("x"), &grad_out = m.before.at("grad_out");
  m.add("grad_x", [&](int64_t row, int64_t col) {
    return activated(op.activation, x(row, col)).slope_error * abs(grad_out(row, col));
  });
}

// Rounding an exponential's argument moves both a weight and the total.
void add_errors(ErrorModel& m, const ops::Softmax& op) {
  const HostMatrix &x = m.before.at("x"), &out = m.wanted.at("out");
  std::vector<double> largest(x.rows);
  for (int64_t i = 0; i < std::ssize(x.values); ++i) {
    const int64_t row = i / x.cols;
    const double size = abs(x.values[i]) + size_or(m, "bias", row, i % x.cols, 0);
    if (std::isfinite(size)) largest[row] = std::max(largest[row], size);
  }
  m.add("out", [&](int64_t row, int64_t col) {
    return (sum_error(op.x.cols) + 4 * kF32Step * largest[row]) * out(row, col);
  });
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

}  // namespace temper::tolerance
