#include "backend/check/family.h"

namespace temper::cases {
namespace {

// Scores are too large to go into an exponential as they are, and a bias masks some with minus infinity.
struct SoftmaxCase {
  int64_t rows, keys;
  bool bias = false;

  ops::Op make(CaseTensors& t) const {
    // A key at one end holds much of the weight.
    const Tensor x = t.filled(kF32, rows, keys, [&](int64_t row, int64_t col) {
      const bool is_spike = col == (row % 2 == 0 ? keys - 1 : 0);
      return (row % 3 == 1 ? -120.0F : 120.0F) +
             (is_spike ? std::log(static_cast<float>(keys)) : t.random().symmetric(4));
    });
    const auto bias_at = [&](int64_t row, int64_t col) {
      const bool is_masked = row % 4 == 0 && col < keys / 2;
      return is_masked ? -FloatLimits::infinity() : t.random().symmetric(2);
    };
    return ops::Softmax{x, bias ? t.filled(kF32, rows, keys, bias_at) : Tensor(), t.output(rows, keys)};
  }
};

void add_cases(CasesOf<ops::Softmax>& cases) {
  cases.add("33x172_bias", SoftmaxCase{33, 172, /*bias=*/true});
  cases.add("3x1", SoftmaxCase{3, 1});
  cases.add("2x20001", SoftmaxCase{2, 20001});
}

void add_like(Cases& cases, const ops::Softmax& op) {
  cases.make<SoftmaxCase>(3, op.x.cols <= 1024 ? 515 : 5001, op.bias);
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

struct CrossEntropyCase {
  int64_t rows, vocabulary;
  float centre = 0;  // of the logits; beyond 104 either way, exp(logit) is out of f32's range
  bool write_gradient = true;
  float soft_cap = 0;

  ops::Op make(CaseTensors& t) const {
    const Tensor logits = t.filled(t.act(), rows, vocabulary, [&](int64_t row, int64_t col) {
      const bool is_likely = row % 2 == 0 && col == vocabulary - 1;
      return centre + (is_likely ? 12 : t.random().symmetric(4));
    });
    return ops::CrossEntropy{logits, t.indices(rows, vocabulary), t.output(kF32, 1, rows),
                             write_gradient ? t.input(kF32, 1, rows) : Tensor(), soft_cap};
  }
};

void add_cases(CasesOf<ops::CrossEntropy>& cases) {
  cases.add("31x7", CrossEntropyCase{31, 7});
  cases.add("70x512_very_positive", CrossEntropyCase{70, 512, 120});
  cases.add("33x512_very_negative_loss_only", CrossEntropyCase{33, 512, -120, /*write_gradient=*/false});
  cases.add("31x515_capped", CrossEntropyCase{.rows = 31, .vocabulary = 515, .soft_cap = 5});
  cases.add("3x32000_very_negative", CrossEntropyCase{3, 32000, -120});
  cases.add("2x65537_very_negative", CrossEntropyCase{2, 65537, -120});
  cases.add("2x262208_very_negative", CrossEntropyCase{2, 262208, -120});
}

void add_like(Cases& cases, const ops::CrossEntropy& op) {
  cases.make<CrossEntropyCase>(3, op.logits.cols <= 1024 ? op.logits.cols : 163843, 0.0F, op.gradient_scales,
                               cap_like(op.soft_cap));
}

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

}  // namespace

TEMPER_SOFTMAX_OPS(TEMPER_DEFINE_CHECKS)

}  // namespace temper::cases
