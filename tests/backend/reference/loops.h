#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include "backend/reference_backend.h"
#include "quant/quantize.h"

// The reference's ops, and what their loops share.
namespace temper::reference {

#define TEMPER_DECLARE_REFERENCE(Name) void run_op(const ops::Name& op);
TEMPER_ALL_OPS(TEMPER_DECLARE_REFERENCE)

template <class T>
T& element(const Tensor& t, int64_t row, int64_t col) {
  return reinterpret_cast<T*>(static_cast<char*>(t.buffer.get()) + t.offset)[row * t.stride + col];
}

inline int64_t integer(const Tensor& t, int64_t i) { return element<int32_t>(t, 0, i); }

inline double rounded(DType type, double value) {
  return type == DType::kBF16 ? bf16_to_float(float_to_bf16(static_cast<float>(value))) : value;
}

// Sets each element in turn to value_at(row, col).
template <class ValueAt>
void assign(const Tensor& t, ValueAt value_at) {
  for (int64_t row = 0; row < t.rows; ++row) {
    for (int64_t col = 0; col < t.cols; ++col) set(t, row, col, value_at(row, col));
  }
}

template <class Term>
double sum(int64_t count, Term term) {
  double total = 0;
  for (int64_t i = 0; i < count; ++i) total += term(i);
  return total;
}

// 0 where a value is dropped, and 1 elsewhere.
double kept(const ops::DropoutMask& mask, int64_t row, int64_t col);

// A matrix of sums that is stored once they are complete.
struct Sums {
  explicit Sums(const Tensor& to) : to(to), values(to.rows * to.cols) {}
  double& operator()(int64_t row, int64_t col) { return values[row * to.cols + col]; }
  void store() {
    assign(to, [&](int64_t row, int64_t col) { return (*this)(row, col); });
  }

  Tensor to;
  std::vector<double> values;
};

// A dense matrix of zeros, in memory of its own.
inline Tensor temporary(DType type, int64_t rows, int64_t cols) {
  const auto values = std::make_shared<std::vector<float>>(rows * cols);
  return {{values, values->data()}, 0, type, rows, cols, cols};
}

// The matrix itself, or if it is quantised its values, rounded to `type`.
inline Tensor dense(const Tensor& t, DType type) {
  if (!is_quantized(t.type)) return t;
  Tensor values = temporary(DType::kF32, t.rows, t.cols);
  dequantize(t.type, &element<char>(t, 0, 0), t.rows, t.cols, 0, t.rows, &element<float>(values, 0, 0));
  assign(values, [&](int64_t row, int64_t col) { return rounded(type, get(values, row, col)); });
  return values;
}

// The elements as [outer, k], whichever way they are stored.
inline std::vector<double> factor(const Tensor& t, bool k_first) {
  std::vector<double> values(t.rows * t.cols);
  for (int64_t r = 0; r < t.rows; ++r) {
    for (int64_t c = 0; c < t.cols; ++c) values[k_first ? c * t.rows + r : r * t.cols + c] = get(t, r, c);
  }
  return values;
}

inline double rms(const Tensor& x, int64_t row, double epsilon) {
  return std::sqrt(sum(x.cols, [&](int64_t c) { return get(x, row, c) * get(x, row, c); }) / x.cols +
                   epsilon);
}

inline double get_or(const Tensor& t, int64_t row, int64_t col, double missing) {
  return t ? get(t, row, col) : missing;
}

inline double log_sum_exp(const std::vector<double>& x) {
  const double largest = *std::max_element(x.begin(), x.end());
  return largest + std::log(sum(std::ssize(x), [&](int64_t i) { return std::exp(x[i] - largest); }));
}

inline double capped(double z, double cap) { return cap > 0 ? cap * std::tanh(z / cap) : z; }
// From the capped value.
inline double cap_slope(double value, double cap) { return cap > 0 ? 1 - value * value / (cap * cap) : 1; }

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// An activation is its argument times this.
inline double gate_factor(ops::Activation activation, double x) {
  if (activation == ops::Activation::kSilu) return sigmoid(x);
  if (activation == ops::Activation::kGelu) return std::erfc(-x / std::numbers::sqrt2) / 2;
  return 1 / (1 + std::exp(-std::sqrt(8 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

// Of the activation.
inline double slope(ops::Activation activation, double x) {
  const double factor = gate_factor(activation, x);
  if (activation == ops::Activation::kGelu)
    return factor + x * std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi);
  const double inner =
      activation == ops::Activation::kSilu ? 1 : std::sqrt(8 / std::numbers::pi) * (1 + 3 * 0.044715 * x * x);
  return factor * (1 + x * gate_factor(activation, -x) * inner);
}

// SwiGlu's result, and its derivatives.
struct Gated {
  double value, by_gate, by_up;
};

inline Gated gated(ops::Activation activation, double gate, double up) {
  if (activation == ops::Activation::kSigmoid)
    return {sigmoid(gate) * up, sigmoid(gate) * sigmoid(-gate) * up, sigmoid(gate)};
  if (activation != ops::Activation::kClampedSilu) {
    const double activated = gate * gate_factor(activation, gate);
    return {activated * up, slope(activation, gate) * up, activated};
  }
  const double g = std::min(gate, 7.0), u = std::clamp(up, -7.0, 7.0), activated = g * sigmoid(1.702 * g);
  return {activated * (u + 1), g == gate ? slope(ops::Activation::kSilu, 1.702 * g) * (u + 1) : 0,
          u == up ? activated : 0};
}

}  // namespace temper::reference
