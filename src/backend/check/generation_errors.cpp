#include <string>

#include "backend/check/error_model.h"

// The ops that serve generation, but for attention.
namespace temper::tolerance {
namespace {

// Project's h.
Inexact projected_values(const ErrorModel& m, const ops::Project& op) {
  const HostMatrix& x = m.before.at("x");
  Inexact h{x, {x.rows, x.cols, std::vector<double>(x.values.size())}};
  for (int64_t row = 0; op.norm_weight && row < x.rows; ++row) {
    const HostMatrix& weight = m.before.at("norm_weight");
    const double root =
        std::sqrt(dot(x, row, 0, x, row, 0, x.cols).value / static_cast<double>(x.cols) + op.epsilon);
    for (int64_t col = 0; col < x.cols; ++col) {
      h.value(row, col) *= weight(0, col) / root;
      h.error(row, col) = (m.act_rounding + sum_error(x.cols)) * abs(h.value(row, col));
    }
  }
  return h;
}

// How far `count` values may move when rounded to multiples of a 127th of the largest. That step may itself
// be kept in 16 bits. Values that are already multiples of a power of two in this way stay as they are.
double eight_bit_error(const double* values, int64_t count) {
  double step = 0;
  for (int64_t i = 0; i < count; ++i) step = std::max(step, abs(values[i]) / 127);
  int exponent = 0;
  const bool exact = std::frexp(step, &exponent) == 0.5 &&
                     std::all_of(values, values + count, [&](double x) { return std::fmod(x, step) == 0; });
  return exact ? 0 : step * (0.5 + 127 * 0x1p-11);
}

// h as a quantised weight may see it. The weight's own values may or may not be rounded to act.
Inexact coarsened(const ErrorModel& m, Inexact h) {
  const int64_t cols = h.value.cols;
  for (int64_t row = 0; row < h.value.rows; ++row) {
    const auto of_block = [&](int64_t first, int64_t size) {
      return eight_bit_error(&h.value(row, first), std::min(size, cols - first));
    };
    for (int64_t first = 0; first < cols; first += 32) {
      const double error = std::max(of_block(first, 32), of_block(first / 256 * 256, 256));
      for (int64_t col = first; col < std::min(first + 32, cols); ++col)
        h.error(row, col) += error + m.act_rounding * abs(h.value(row, col));
    }
  }
  return h;
}

// Project's y.
Inexact projections(const ErrorModel& m, const ops::Project& op) {
  const Inexact h = projected_values(m, op), coarse = coarsened(m, h);
  const int64_t rows = op.x.rows, in = op.x.cols, outs = op.out.cols * (op.gate ? 2 : 1);
  const HostMatrix zeros{rows, outs, std::vector<double>(rows * outs)};
  Inexact y{zeros, zeros};
  int64_t first = 0, t_col = 0;
  for (size_t p = 0; p < op.weights.size() && op.weights[p]; ++p) {
    const HostMatrix& w = m.before.at("weights[" + std::to_string(p) + "]");
    const HostMatrix* const b = op.lora_b[p] ? &m.before.at("lora_b[" + std::to_string(p) + "]") : nullptr;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t j = 0; j < w.rows; ++j) {
        const Dot product = dot(h.value, row, 0, w, j, 0, in);
        const Dot lora = b != nullptr ? dot(m.before.at("lora_down"), row, t_col, *b, j, 0, b->cols) : Dot();
        const double bias = op.bias ? m.before.at("bias")(0, first + j) : 0;
        y.value(row, first + j) = product.value + op.lora_scale * lora.value + bias;
        // Twice the sum's error again: the norm's root is common to all terms, and a block's offset may be
        // summed apart from its codes.
        y.error(row, first + j) =
            product_error(is_quantized(op.weights[p].type) ? coarse : h, row, w, j) +
            sum_error(in) * (2 * product.magnitude + abs(op.lora_scale) * lora.magnitude + abs(bias));
      }
    }
    first += w.rows;
    t_col += op.lora_b[p].cols;
  }
  return y;
}

}  // namespace

void add_errors(ErrorModel& m, const ops::Project& op) {
  Inexact y = projections(m, op);
  if (!op.gate) {
    m.errors.at("out") = y.error;
    if (op.addend) m.add_relative("out", sum_error(op.x.cols), m.before.at("addend"));
    return;
  }
  y = m.once_rounded(y.value, y.error);
  m.add("out", [&](int64_t row, int64_t col) {
    const double gate = y.value(row, col), moved = y.error(row, col);
    const auto at = [&](double x) { return activated(*op.gate, x).value; };
    // No activation's second derivative reaches 1, which bounds what lies between the two ends.
    const double of_gate = std::max(abs(at(gate - moved) - at(gate)), abs(at(gate + moved) - at(gate))) +
                           moved * moved / 8 + activated(*op.gate, gate).error;
    const double up = y.value(row, op.out.cols + col), of_up = y.error(row, op.out.cols + col);
    return of_gate * (abs(up) + of_up) + abs(at(gate)) * of_up;
  });
}

// The norm's result may be rounded before the rotation, which spreads a pair's errors over both its values.
void add_errors(ErrorModel& m, const ops::StoreKeys& op) {
  const double relative = 4 * kF32Step + (op.q_norm ? m.act_rounding + sum_error(op.head_size) : 0);
  const int64_t pairs = op.table.cols / 2;
  const auto add_row = [&](std::string_view name, int64_t row) {
    const HostMatrix& wanted = m.wanted.at(name);
    HostMatrix& error = m.errors.at(name);
    for (int64_t col = 0; col < wanted.cols; ++col) {
      const int64_t i = col % op.head_size;
      const double other = i < 2 * pairs ? wanted(row, i < pairs ? col + pairs : col - pairs) : 0;
      error(row, col) = relative * std::hypot(wanted(row, col), other);
    }
  };
  for (int64_t row = 0; row < op.q.rows; ++row) {
    add_row("q", row);
    add_row("keys", static_cast<int64_t>(m.before.at("slots")(0, row)));
  }
}

void add_errors(ErrorModel& m, const ops::LogitPenalty& op) {
  for (int64_t j = 0; j < op.ids.cols; ++j) {
    const auto id = static_cast<int64_t>(m.before.at("ids")(0, j));
    m.errors.at("logits")(0, id) =
        kFormulaError * (abs(m.wanted.at("logits")(0, id)) + abs(m.before.at("shifts")(0, j)));
  }
}

}  // namespace temper::tolerance
