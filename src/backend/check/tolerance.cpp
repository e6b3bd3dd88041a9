#include "backend/check/tolerance.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "backend/moment_code.h"

namespace temper {
namespace {

using std::abs;

// One f32 operation on each of the two backends, or one that truncates, as matrix units do.
constexpr double kF32Step = 0x1p-23;
// A short formula with an approximate exponential, division or root in it.
constexpr double kFormulaError = 16 * kF32Step;
// Backends may flush subnormal numbers to zero, and then multiply them.
constexpr double kNegligible = 1e-30;

constexpr std::array kMoments{"first_moment", "second_moment"};

// The relative error of storing a number.
double rounding_of(DType type) { return type == DType::kBF16 ? 0x1p-8 : kF32Step; }

// The error of an f32 sum, relative to the sum of its terms' magnitudes. Roundings add up as a random walk.
double sum_error(int64_t terms) { return kFormulaError + std::sqrt(static_cast<double>(terms)) * kF32Step; }

// The length of each row, or of each column.
std::vector<double> norms(const HostMatrix& matrix, bool of_columns) {
  std::vector<double> result(of_columns ? matrix.cols : matrix.rows);
  for (int64_t row = 0; row < matrix.rows; ++row) {
    for (int64_t col = 0; col < matrix.cols; ++col) {
      result[of_columns ? col : row] += matrix(row, col) * matrix(row, col);
    }
  }
  for (double& each : result) each = std::sqrt(each);
  return result;
}

double largest_in_row(const HostMatrix& matrix, int64_t row) {
  double largest = 0;
  for (int64_t col = 0; col < matrix.cols; ++col) largest = std::max(largest, abs(matrix(row, col)));
  return largest;
}

struct Dot {
  double value = 0;
  double magnitude = 0;  // of the terms
};

Dot dot(const HostMatrix& a, int64_t a_row, int64_t a_col, const HostMatrix& b, int64_t b_row, int64_t b_col,
        int64_t count) {
  Dot result;
  for (int64_t i = 0; i < count; ++i) {
    const double term = a(a_row, a_col + i) * b(b_row, b_col + i);
    result.value += term;
    result.magnitude += abs(term);
  }
  return result;
}

HostMatrix transposed(const HostMatrix& matrix) {
  HostMatrix result{matrix.cols, matrix.rows, matrix.values};
  for (int64_t i = 0; i < std::ssize(matrix.values); ++i)
    result(i % matrix.cols, i / matrix.cols) = matrix.values[i];
  return result;
}

// Fast exponentials round their argument, so the relative error grows with it.
double sigmoid_error(double gate) { return kFormulaError + 2 * kF32Step * abs(gate); }

// The matrix that a rider reads, and how far each element may be from that.
struct Inexact {
  HostMatrix value;
  HostMatrix error;

  Inexact transposed() const { return {temper::transposed(value), temper::transposed(error)}; }
};

// Of row i of x times row j of w. The errors of x are mostly roundings, whose sum exceeds four times the root
// of their bounds' squares less than once in 10^10.
double product_error(const Inexact& x, int64_t i, const HostMatrix& w, int64_t j) {
  double magnitude = 0, worst = 0, squares = 0;
  for (int64_t k = 0; k < w.cols; ++k) {
    const double bound = x.error(i, k) * abs(w(j, k));
    magnitude += abs(x.value(i, k) * w(j, k));
    worst += bound;
    squares += bound * bound;
  }
  return sum_error(w.cols) * magnitude + std::min(worst, 4 * std::sqrt(squares));
}

// Adds to `errors` what each op may lose before its results are stored.
class ErrorModel {
 public:
  ErrorModel(DType activation, const OperandValues& before, const OperandValues& wanted,
             OperandValues& errors)
      : act_rounding_(rounding_of(activation)), before_(before), wanted_(wanted), errors_(errors) {}

  void operator()(const ops::Copy&) {}
  void operator()(const ops::Clear&) {}
  void operator()(const ops::GatherRows&) {}

  void operator()(const ops::GatherRowsBackward& op) {
    const HostMatrix& grad_out = before_.at("grad_out");
    const HostMatrix& table = before_.at("grad_table");
    HostMatrix& error = errors_.at("grad_table");
    for (int64_t i = 0; i < grad_out.rows; ++i) {
      const auto row = static_cast<int64_t>(before_.at("index")(0, i));
      for (int64_t col = 0; col < grad_out.cols; ++col) {
        error(row, col) += sum_error(op.index.cols) * (abs(grad_out(i, col)) + abs(table(row, col)));
      }
    }
  }

  void operator()(const ops::Matmul& op) {
    const double relative = sum_error(op.depth() + op.extra_depth());
    // The magnitudes of a dot product's terms sum to at most the product of the two lengths.
    const auto add_product = [&](std::string_view a_name, std::string_view b_name) {
      const std::vector<double> a = norms(before_.at(a_name), op.layout == ops::Layout::kTN);
      const std::vector<double> b = norms(before_.at(b_name), op.layout != ops::Layout::kNT);
      add("out", [&](int64_t row, int64_t col) { return relative * abs(op.scale) * a[row] * b[col]; });
    };
    add_product("a", "b");
    if (op.extra_a) add_product("extra_a", "extra_b");
    if (op.accumulate) add_relative("out", relative, before_.at("out"));
    if (op.addend) add_relative("out", relative, before_.at("addend"));
  }

  void operator()(const ops::RmsNorm& op) {
    // Rounding s moves both an element and the root mean square.
    add_relative("out", sum_error(op.x.cols) + (op.residual ? 2 * act_rounding_ : 0), wanted_.at("out"));
  }

  void operator()(const ops::RmsNormBackward& op) {
    const HostMatrix& sum = before_.at("sum");
    const HostMatrix& weight = before_.at("weight");
    const HostMatrix& grad_out = before_.at("grad_out");
    HostMatrix& error = errors_.at("grad_x");
    const auto width = static_cast<double>(sum.cols);
    for (int64_t row = 0; row < sum.rows; ++row) {
      const double variance = dot(sum, row, 0, sum, row, 0, sum.cols).value / width + op.epsilon;
      double along = 0;
      for (int64_t col = 0; col < sum.cols; ++col) {
        along += abs(sum(row, col) * weight(0, col) * grad_out(row, col)) / width;
      }
      for (int64_t col = 0; col < sum.cols; ++col) {
        const double terms = abs(weight(0, col) * grad_out(row, col)) + abs(sum(row, col)) * along / variance;
        error(row, col) += sum_error(sum.cols) * terms / std::sqrt(variance);
      }
    }
  }

  void operator()(const ops::Rope&) {
    const HostMatrix& x = before_.at("x");
    HostMatrix& error = errors_.at("x");
    for (int64_t row = 0; row < x.rows; ++row) {
      const auto position = static_cast<int64_t>(before_.at("positions")(0, row));
      const double term = largest_in_row(x, row) * largest_in_row(before_.at("table"), position);
      std::fill_n(&error(row, 0), x.cols, 4 * kF32Step * term);
    }
  }

  void operator()(const ops::Attention& op) {
    const HostMatrix& v = before_.at("v");
    HostMatrix& out = errors_.at("out");
    HostMatrix& log_sum_exp = errors_.at("log_sum_exp");
    for_each_link(op, [&](const Link& link) {
      // Probabilities are rounded for the product with v. Both they and their denominator carry f32 errors.
      log_sum_exp(link.head, link.query) += link.probability * link.error;
      const double weight = link.probability * (2 * link.error + act_rounding_);
      for (int64_t i = 0; i < op.head_size; ++i) {
        out(link.query, link.q_col + i) += weight * abs(v(link.key, link.kv_col + i));
      }
    });
  }

  void operator()(const ops::AttentionBackward& op) {
    const HostMatrix &q = before_.at("q"), &k = before_.at("k"), &v = before_.at("v");
    const HostMatrix &out = before_.at("out"), &grad_out = before_.at("grad_out");
    HostMatrix &grad_q = errors_.at("grad_q"), &grad_k = errors_.at("grad_k"), &grad_v = errors_.at("grad_v");
    const int64_t size = op.forward.head_size;
    // Vendors' libraries round each head's part of grad_k and grad_v before they add up a group.
    const double by_head =
        op.forward.segments && op.forward.heads() != op.forward.kv_heads() ? act_rounding_ : 0;
    for_each_link(op.forward, [&](const Link& link) {
      const Dot grad_p = dot(grad_out, link.query, link.q_col, v, link.key, link.kv_col, size);
      const Dot mean = dot(grad_out, link.query, link.q_col, out, link.query, link.q_col, size);
      const double of_probability = link.probability * (link.error + act_rounding_);
      // The score's gradient, p (grad_p - mean), is rounded in its turn before it meets q and k.
      const double of_score =
          abs(op.forward.scale) *
          ((of_probability + link.probability * act_rounding_) * abs(grad_p.value - mean.value) +
           link.probability * sum_error(size) * (grad_p.magnitude + mean.magnitude));
      const double of_key =
          of_score + by_head * link.probability * abs(op.forward.scale * (grad_p.value - mean.value));
      const double of_value = of_probability + by_head * link.probability;
      for (int64_t i = 0; i < size; ++i) {
        grad_q(link.query, link.q_col + i) += of_score * abs(k(link.key, link.kv_col + i));
        grad_k(link.key, link.kv_col + i) += of_key * abs(q(link.query, link.q_col + i));
        grad_v(link.key, link.kv_col + i) += of_value * abs(grad_out(link.query, link.q_col + i));
      }
    });
  }

  void operator()(const ops::SwiGlu& op) {
    add_sigmoid_error("out");
    if (!op.of_out.a) return;
    const Inexact out = once_rounded(wanted_.at("out"), errors_.at("out"));
    const HostMatrix& a = before_.at("of_out.a");
    add("of_out.t",
        [&](int64_t row, int64_t j) { return abs(op.of_out.scale) * product_error(out, row, a, j); });
  }

  void operator()(const ops::SwiGluBackward& op) {
    add_sigmoid_error("grad_up");
    add_sigmoid_error("grad_gate");
    // silu's slope, sigmoid * (1 + gate * (1 - sigmoid)), cancels near gate = -1.28.
    const HostMatrix &gate = before_.at("gate"), &up = before_.at("up"), &grad_out = before_.at("grad_out");
    add("grad_gate", [&](int64_t row, int64_t col) {
      const double terms = (1 + abs(gate(row, col))) / (1 + std::exp(-gate(row, col)));
      return kFormulaError * terms * abs(up(row, col) * grad_out(row, col));
    });
    if (!op.of_out.u) return;
    add_rider("of_grad_gate", op.of_grad_gate,
              once_rounded(wanted_.at("grad_gate"), errors_.at("grad_gate")));
    add_rider("of_grad_up", op.of_grad_up, once_rounded(wanted_.at("grad_up"), errors_.at("grad_up")));

    HostMatrix value = gate, error = gate;
    for (size_t i = 0; i < gate.values.size(); ++i) {
      value.values[i] *= up.values[i] / (1 + std::exp(-gate.values[i]));
      error.values[i] = sigmoid_error(gate.values[i]) * abs(value.values[i]);
    }
    const Inexact out = once_rounded(value, error).transposed();
    const HostMatrix u = transposed(before_.at("of_out.u"));
    add("of_out.grad_a", [&](int64_t j, int64_t col) { return product_error(out, col, u, j); });
    add_relative("of_out.grad_a", sum_error(gate.rows), before_.at("of_out.grad_a"));
  }

  void operator()(const ops::LoraBackward& op) {
    const HostMatrix& dy = before_.at("grad_out");
    add_rider("lora", op.lora, {dy, {dy.rows, dy.cols, std::vector<double>(dy.values.size())}});
  }

  void operator()(const ops::CrossEntropy& op) {
    const HostMatrix& logits = before_.at("logits");
    for (int64_t row = 0; row < logits.rows; ++row) {
      // An absolute error in a logarithm is a relative one in a probability.
      const double error = sum_error(logits.cols) + 4 * kF32Step * largest_in_row(logits, row);
      errors_.at("losses")(0, row) = error;
      if (!op.gradient_scales) continue;
      const HostMatrix& gradient = wanted_.at("logits");
      HostMatrix& of_gradient = errors_.at("logits");
      for (int64_t col = 0; col < logits.cols; ++col) of_gradient(row, col) = error * abs(gradient(row, col));
      of_gradient(row, static_cast<int64_t>(before_.at("labels")(0, row))) =
          error * abs(before_.at("gradient_scales")(0, row));
    }
  }

  void operator()(const ops::SumOfSquares& op) {
    add_relative("out", sum_error(op.x.cols), wanted_.at("out"));
  }

  void operator()(const ops::AdamW& op) {
    const double norm = std::sqrt(before_.at("norm_squared")(0, 0));
    if (!std::isfinite(norm)) return;
    const double clip = op.max_norm > 0 ? std::min(1.0, op.max_norm / (norm + 1e-6)) : 1;
    const Inexact first = new_moment(op, 0, clip), second = new_moment(op, 1, clip);
    const HostMatrix& values = before_.at("values");
    const double first_correction = 1 - std::pow(op.beta1, op.step);
    const double second_correction = 1 - std::pow(op.beta2, op.step);
    const auto of_value = [&](int64_t row, int64_t col) {
      const double denominator = std::sqrt(second.value(row, col) / second_correction) + op.epsilon;
      return 2 * kF32Step * abs(values(row, col)) +
             2 * op.learning_rate * first.error(row, col) / first_correction / denominator;
    };
    add("values", of_value);
    if (op.working) add("working", of_value);
    if (op.moment_scales) {
      allow_codes(0, first);
      allow_codes(1, second);
    } else {
      errors_.at("first_moment") = first.error;
      errors_.at("second_moment") = second.error;
    }
  }

 private:
  // One query's view of one key.
  struct Link {
    int64_t head, query, key;
    int64_t q_col, kv_col;  // where the head starts
    double probability;
    double error;  // relative, of the probability in f32
  };

  template <class Visit>
  void for_each_link(const ops::Attention& op, Visit visit) {
    const HostMatrix &q = before_.at("q"), &k = before_.at("k"), &log_sum_exp = wanted_.at("log_sum_exp");
    for (int64_t query = 0; query < q.rows; ++query) {
      const auto begin = static_cast<int64_t>(before_.at("key_begin")(0, query));
      const auto end = static_cast<int64_t>(before_.at("key_end")(0, query));
      for (int64_t head = 0; head < op.heads(); ++head) {
        const int64_t q_col = head * op.head_size;
        const int64_t kv_col = head / (op.heads() / op.kv_heads()) * op.head_size;
        for (int64_t key = begin; key < end; ++key) {
          const Dot score = dot(q, query, q_col, k, key, kv_col, op.head_size);
          const double error = sum_error(op.head_size) * abs(op.scale) * score.magnitude +
                               sum_error(end - begin) + 4 * kF32Step * abs(log_sum_exp(head, query));
          visit(Link{head, query, key, q_col, kv_col,
                     std::exp(op.scale * score.value - log_sum_exp(head, query)), error});
        }
      }
    }
  }

  template <class ErrorAt>
  void add(std::string_view name, ErrorAt error_at) {
    HostMatrix& error = errors_.at(name);
    for (int64_t row = 0; row < error.rows; ++row) {
      for (int64_t col = 0; col < error.cols; ++col) error(row, col) += error_at(row, col);
    }
  }

  void add_relative(std::string_view name, double relative, const HostMatrix& to) {
    add(name, [&](int64_t row, int64_t col) { return relative * abs(to(row, col)); });
  }

  // AdamW's first or second moment, before it is stored.
  Inexact new_moment(const ops::AdamW& op, int which, double clip) const {
    const HostMatrix &stored = before_.at(kMoments.at(which)), &grads = before_.at("grads");
    const double beta = which == 0 ? op.beta1 : op.beta2;
    Inexact moment{stored, stored};
    for (int64_t i = 0; i < stored.cols; ++i) {
      const double old = !op.moment_scales
                             ? stored(0, i)
                             : moment_code(which == 0).values.at(static_cast<size_t>(stored(0, i))) *
                                   before_.at("moment_scales")(which, i / ops::kMomentBlock);
      moment.value(0, i) = beta * old + (1 - beta) * std::pow(clip * grads(0, i), which + 1);
      moment.error(0, i) = kFormulaError * ((which == 0 ? abs(old) : 0) + abs(moment.value(0, i)));
    }
    return moment;
  }

  // A code may be the next one up or down only if the moment is within its error of their boundary.
  void allow_codes(int which, const Inexact& moment) {
    const MomentCode& code = moment_code(which == 0);
    HostMatrix &of_scales = errors_.at("moment_scales"), &steps = errors_.at(kMoments.at(which));
    for (int64_t i = 0; i < steps.cols; ++i) {
      double& of_scale = of_scales(which, i / ops::kMomentBlock);
      of_scale = std::max(of_scale, moment.error(0, i));
    }
    for (int64_t i = 0; i < steps.cols; ++i) {
      const double scale = wanted_.at("moment_scales")(which, i / ops::kMomentBlock);
      if (scale == 0) continue;
      const double x = moment.value(0, i) / scale;
      const double error = (moment.error(0, i) + abs(x) * of_scales(which, i / ops::kMomentBlock)) / scale;
      const auto wanted = static_cast<size_t>(wanted_.at(kMoments.at(which))(0, i));
      const double below = x - code.floors.at(wanted);
      const double above = wanted < 255 ? code.floors.at(wanted + 1) - x : INFINITY;
      if (std::min(below, above) < error) steps(0, i) = below < above ? -1 : 1;
    }
  }

  Inexact once_rounded(const HostMatrix& value, HostMatrix error) const {
    for (size_t i = 0; i < error.values.size(); ++i) error.values[i] += act_rounding_ * abs(value.values[i]);
    return {value, std::move(error)};
  }

  void add_rider(const std::string& name, const ops::LoraOutputGradient& rider, const Inexact& dy) {
    const HostMatrix b = transposed(before_.at(name + ".b")), t = transposed(before_.at(name + ".t"));
    const Inexact columns = dy.transposed();
    add(name + ".u", [&](int64_t row, int64_t j) { return abs(rider.scale) * product_error(dy, row, b, j); });
    add(name + ".grad_b", [&](int64_t col, int64_t j) { return product_error(columns, col, t, j); });
    add_relative(name + ".grad_b", sum_error(t.cols), before_.at(name + ".grad_b"));
  }

  void add_sigmoid_error(std::string_view name) {
    const HostMatrix &gate = before_.at("gate"), &result = wanted_.at(name);
    add(name,
        [&](int64_t row, int64_t col) { return sigmoid_error(gate(row, col)) * abs(result(row, col)); });
  }

  double act_rounding_;
  const OperandValues& before_;
  const OperandValues& wanted_;
  OperandValues& errors_;
};

}  // namespace

OperandValues tolerances_of(ops::Op op, DType activation, const OperandValues& before,
                            const OperandValues& wanted) {
  std::vector<ops::Operand> written = ops::operands_of(op);
  std::erase_if(written, [](const ops::Operand& operand) { return operand.access == ops::Access::kRead; });

  OperandValues errors;
  for (const auto& [name, tensor, access] : written) {
    errors[name] = {tensor->rows, tensor->cols, std::vector<double>(tensor->rows * tensor->cols)};
  }
  std::visit(ErrorModel(activation, before, wanted, errors), op);

  for (const auto& [name, tensor, access] : written) {
    if (tensor->type == DType::kU8) continue;
    const std::vector<double>& want = wanted.at(name).values;
    std::vector<double>& error = errors.at(name).values;
    for (size_t i = 0; i < error.size(); ++i) {
      error[i] += rounding_of(tensor->type) * (abs(want[i]) + error[i]) + kNegligible;
    }
  }
  return errors;
}

}  // namespace temper
