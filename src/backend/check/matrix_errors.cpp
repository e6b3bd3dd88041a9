#include "backend/check/error_model.h"

// The ops that move or multiply matrices.
namespace temper::tolerance {
namespace {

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

}  // namespace

void add_errors(ErrorModel& m, const ops::GatherRowsBackward& op) {
  const HostMatrix& grad_out = m.before.at("grad_out");
  const HostMatrix& table = m.before.at("grad_table");
  HostMatrix& error = m.errors.at("grad_table");
  for (int64_t i = 0; i < grad_out.rows; ++i) {
    const auto row = static_cast<int64_t>(m.before.at("index")(0, i));
    for (int64_t col = 0; col < grad_out.cols; ++col) {
      error(row, col) += sum_error(op.index.cols) * (abs(grad_out(i, col)) + abs(table(row, col)));
    }
  }
}

void add_errors(ErrorModel& m, const ops::Matmul& op) {
  const double relative = sum_error(op.depth() + op.extra_depth());
  // The magnitudes of a dot product's terms sum to at most the product of the two lengths.
  const auto add_product = [&](std::string_view a_name, std::string_view b_name) {
    const std::vector<double> a = norms(m.before.at(a_name), op.layout == ops::Layout::kTN);
    const std::vector<double> b = norms(m.before.at(b_name), op.layout != ops::Layout::kNT);
    m.add("out", [&](int64_t row, int64_t col) { return relative * abs(op.scale) * a[row] * b[col]; });
  };
  add_product("a", "b");
  if (op.extra_a) add_product("extra_a", "extra_b");
  if (op.accumulate) m.add_relative("out", relative, m.before.at("out"));
  if (op.addend) m.add_relative("out", relative, m.before.at("addend"));
}

}  // namespace temper::tolerance
