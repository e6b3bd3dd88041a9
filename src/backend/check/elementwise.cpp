#include <numbers>

#include "backend/check/family.h"

namespace temper::cases {

double gated_factor(ops::Activation activation, double up) {
  return activation == kClampedSilu
             ? std::clamp<double>(up, -ops::kClampedSiluLimit, ops::kClampedSiluLimit) + 1
             : up;
}

Activated activated(ops::Activation activation, double gate) {
  if (activation == kSigmoid) {
    const double sigmoid = 1 / (1 + std::exp(-gate)), relative = kFormulaError + 2 * kF32Step * abs(gate);
    return {sigmoid, relative * sigmoid, 2 * relative * sigmoid};
  }
  if (activation == kClampedSilu) {
    constexpr double kSharpness = ops::kClampedSiluSharpness;
    const Activated sharp = activated(kSilu, kSharpness * std::min<double>(gate, ops::kClampedSiluLimit));
    return {sharp.value / kSharpness, sharp.error, 2 * sharp.slope_error};
  }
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

namespace {

struct ScaleBiasCapCase {
  int64_t rows, cols;
  bool bias = false, f32 = false;
  float scale = 1, soft_cap = 0;

  // The first column is far beyond any cap.
  ops::Op make(CaseTensors& t) const {
    const Tensor x = t.filled(f32 ? kF32 : t.act(), rows, cols, [&](int64_t, int64_t col) {
      return t.random().symmetric(col == 0 ? 1e4F : 4);
    });
    return ops::ScaleBiasCap{x, bias ? t.input(kF32, 1, cols) : Tensor(), scale, soft_cap};
  }
};

void add_cases(CasesOf<ops::ScaleBiasCap>& cases) {
  cases.add("70x172_bias", ScaleBiasCapCase{.rows = 70, .cols = 172, .bias = true});
  cases.add("33x7_scaled", ScaleBiasCapCase{.rows = 33, .cols = 7, .scale = 45.25F});
  cases.add(
      "2x20001_f32_bias_scaled_capped",
      ScaleBiasCapCase{.rows = 2, .cols = 20001, .bias = true, .f32 = true, .scale = -0.5F, .soft_cap = 3});
}

void add_like(Cases& cases, const ops::ScaleBiasCap& op) {
  cases.make<ScaleBiasCapCase>(kRows, 172, op.bias, is_f32(op.x), op.scale == 1 ? 1 : 0.5F,
                               cap_like(op.soft_cap));
}

void add_errors(ErrorModel& m, const ops::ScaleBiasCap& op) {
  const HostMatrix& x = m.before.at("x");
  m.add("x", [&](int64_t row, int64_t col) {
    const double terms = abs(op.scale * x(row, col)) + (op.bias ? abs(m.before.at("bias")(0, col)) : 0);
    return 2 * kF32Step * terms + cap_error(op.soft_cap);
  });
}

struct ActivateCase {
  int64_t rows, cols;
  ops::Activation activation;
  bool in_place = false, backward = false;
  float bound = 6, sharpness = 1;

  ops::Op make(CaseTensors& t) const {
    const Tensor x = t.input(rows, cols, bound);
    const Tensor result = in_place ? x : t.output(rows, cols);
    if (backward) return ops::ActivateBackward{x, t.input(rows, cols), result, activation};
    return ops::Activate{x, result, activation, sharpness};
  }
};

void add_cases(CasesOf<ops::Activate>& cases) {
  cases.add_both_passes("33x172_gelu_tanh", ActivateCase{33, 172, kGeluTanh});
  cases.add_both_passes("31x7_in_place_gelu", ActivateCase{31, 7, kGelu, /*in_place=*/true});
  cases.add_both_passes("1x3001_saturated",
                        ActivateCase{.rows = 1, .cols = 3001, .activation = kSilu, .bound = 150});
  cases.add("33x24_sharp", ActivateCase{.rows = 33, .cols = 24, .activation = kSilu, .sharpness = 1.702F});
}

void add_like(Cases& cases, const ops::Activate& op) {
  for (const bool in_place : {false, true})
    cases.make<ActivateCase>(kRows, 172, op.activation, in_place, false, 6.0F, op.sharpness);
}

void add_like(Cases& cases, const ops::ActivateBackward& op) {
  for (const bool in_place : {false, true})
    cases.make<ActivateCase>(kRows, 172, op.activation, in_place, true);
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

}  // namespace

TEMPER_ELEMENTWISE_OPS(TEMPER_DEFINE_CHECKS)

}  // namespace temper::cases
