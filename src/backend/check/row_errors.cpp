#include <numbers>

#include "backend/check/error_model.h"

// The ops that work on a row at a time, and LoRA's riders.
namespace temper::tolerance {
namespace {

// Of the gradient of a norm over each run of as many values as `weight` has.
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

// SwiGlu's result.
Inexact gated(const ErrorModel& m, ops::Activation activation) {
  Inexact out{m.before.at("up"), m.before.at("up")};
  const std::vector<double>& gate = m.before.at("gate").values;
  for (size_t i = 0; i < gate.size(); ++i) {
    const Activated each = activated(activation, gate[i]);
    out.error.values[i] = each.error * abs(out.value.values[i]);
    out.value.values[i] *= each.value;
  }
  return out;
}

void add_lora_errors(ErrorModel& m, const std::string& name, const ops::LoraOutputGradient& lora,
                     const Inexact& dy) {
  const HostMatrix b = transposed(m.before.at(name + ".b")), t = transposed(m.before.at(name + ".down"));
  const Inexact columns = dy.transposed();
  m.add(name + ".grad_down",
        [&](int64_t row, int64_t j) { return abs(lora.scale) * product_error(dy, row, b, j); });
  m.add(name + ".grad_b", [&](int64_t col, int64_t j) { return product_error(columns, col, t, j); });
  m.add_relative(name + ".grad_b", sum_error(t.cols), m.before.at(name + ".grad_b"));
}

}  // namespace

Activated activated(ops::Activation activation, double gate) {
  if (activation == ops::Activation::kSilu) {
    // Fast exponentials round their argument, so the relative error grows with it. The slope,
    // sigmoid * (1 + gate * (1 - sigmoid)), cancels near gate = -1.28.
    const double sigmoid = 1 / (1 + std::exp(-gate)), relative = kFormulaError + 2 * kF32Step * abs(gate);
    const double slope = sigmoid * (1 + gate * (1 - sigmoid));
    return {gate * sigmoid, relative * abs(gate * sigmoid),
            relative * abs(slope) + kFormulaError * (1 + abs(gate)) * sigmoid};
  }
  // 1 + erf and 1 + tanh cancel for a negative gate, which leaves an absolute error.
  const double odd =
      activation == ops::Activation::kGelu
          ? std::erf(gate / std::numbers::sqrt2)
          : std::tanh(std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * gate * gate * gate));
  return {gate * (1 + odd) / 2, kFormulaError * abs(gate), kFormulaError * (1 + abs(gate))};
}

void add_errors(ErrorModel& m, const ops::RmsNorm& op) {
  // Rounding s moves both an element and the root mean square.
  m.add_relative("out", sum_error(op.x.cols) + (op.residual ? 2 * m.act_rounding : 0), m.wanted.at("out"));
}

void add_errors(ErrorModel& m, const ops::RmsNormBackward& op) {
  add_norm_gradient(m, m.before.at("sum"), op.epsilon);
}

void add_errors(ErrorModel& m, const ops::HeadNorm& op) {
  m.add_relative("out", sum_error(op.weight.cols), m.wanted.at("out"));
}

void add_errors(ErrorModel& m, const ops::HeadNormBackward& op) {
  add_norm_gradient(m, m.before.at("x"), op.epsilon);
}

void add_errors(ErrorModel& m, const ops::Rope& /*op*/) {
  const HostMatrix& x = m.before.at("x");
  HostMatrix& error = m.errors.at("x");
  for (int64_t row = 0; row < x.rows; ++row) {
    const auto position = static_cast<int64_t>(m.before.at("positions")(0, row));
    const double term = largest_in_row(x, row) * largest_in_row(m.before.at("table"), position);
    std::fill_n(&error(row, 0), x.cols, 4 * kF32Step * term);
  }
}

void add_errors(ErrorModel& m, const ops::ScaleBiasCap& op) {
  const HostMatrix& x = m.before.at("x");
  m.add("x", [&](int64_t row, int64_t col) {
    const double terms = abs(op.scale * x(row, col)) + (op.bias ? abs(m.before.at("bias")(0, col)) : 0);
    return 2 * kF32Step * terms + cap_error(op.soft_cap);
  });
}

void add_errors(ErrorModel& m, const ops::Dropout& op) {
  m.add_relative("out", kFormulaError / (1 - op.probability), m.before.at("x"));
}

void add_errors(ErrorModel& m, const ops::SwiGlu& op) {
  m.errors.at("out") = gated(m, op.activation).error;
  if (!op.out_lora.a) return;
  const Inexact out = m.once_rounded(m.wanted.at("out"), m.errors.at("out"));
  const HostMatrix& a = m.before.at("out_lora.a");
  m.add("out_lora.down",
        [&](int64_t row, int64_t j) { return abs(op.out_lora.scale) * product_error(out, row, a, j); });
}

void add_errors(ErrorModel& m, const ops::SwiGluBackward& op) {
  const HostMatrix &gate = m.before.at("gate"), &up = m.before.at("up"), &grad_out = m.before.at("grad_out");
  m.add("grad_up", [&](int64_t row, int64_t col) {
    return activated(op.activation, gate(row, col)).error * abs(grad_out(row, col));
  });
  m.add("grad_gate", [&](int64_t row, int64_t col) {
    return activated(op.activation, gate(row, col)).slope_error * abs(up(row, col) * grad_out(row, col));
  });
  if (!op.out_lora.grad_down) return;
  add_lora_errors(m, "gate_lora", op.gate_lora,
                  m.once_rounded(m.wanted.at("grad_gate"), m.errors.at("grad_gate")));
  add_lora_errors(m, "up_lora", op.up_lora, m.once_rounded(m.wanted.at("grad_up"), m.errors.at("grad_up")));

  const auto [value, error] = gated(m, op.activation);
  const Inexact out = m.once_rounded(value, error).transposed();
  const HostMatrix u = transposed(m.before.at("out_lora.grad_down"));
  m.add("out_lora.grad_a", [&](int64_t j, int64_t col) { return product_error(out, col, u, j); });
  m.add_relative("out_lora.grad_a", sum_error(gate.rows), m.before.at("out_lora.grad_a"));
}

void add_errors(ErrorModel& m, const ops::LoraBackward& op) {
  const HostMatrix& dy = m.before.at("grad_out");
  add_lora_errors(m, "lora", op.lora, {dy, {dy.rows, dy.cols, std::vector<double>(dy.values.size())}});
}

}  // namespace temper::tolerance
