#include "backend/check/operand_values.h"

#include <fmt/format.h>

#include <cmath>

#include "backend/check/family.h"

namespace temper {

void cases::ErrorModel::add_default() {
  int64_t terms = 1;
  for (const auto& [name, matrix] : before) terms = std::max({terms, matrix.rows, matrix.cols});
  for (auto& [name, error] : errors) {
    for (int64_t row = 0; row < error.rows; ++row)
      std::fill_n(&error(row, 0), error.cols,
                  (act_rounding + sum_error(terms)) * largest_in_row(wanted.at(name), row));
  }
}

OperandValues tolerances_of(ops::Op op, DType activation, const OperandValues& before,
                            const OperandValues& wanted) {
  std::vector<ops::Operand> written = ops::operands_of(op);
  std::erase_if(written, [](const ops::Operand& operand) { return operand.access == ops::Access::kRead; });

  OperandValues errors;
  for (const auto& [name, tensor, access] : written) {
    errors[name] = {tensor->rows, tensor->cols, std::vector<double>(tensor->rows * tensor->cols)};
  }
  cases::ErrorModel model{cases::rounding_of(activation), before, wanted, errors};
  std::visit([&](const auto& each) { cases::checks_of(each).add_errors(model, each); }, op);

  for (const auto& [name, tensor, access] : written) {
    if (!is_float(tensor->type)) continue;
    const std::vector<double>& want = wanted.at(name).values;
    std::vector<double>& error = errors.at(name).values;
    for (size_t i = 0; i < error.size(); ++i) {
      error[i] += cases::rounding_of(tensor->type) * (std::abs(want[i]) + error[i]) + cases::kNegligible;
    }
  }
  return errors;
}

std::optional<std::string> compare_op(ops::Op op, Backend& tested, Backend& trusted) {
  const OperandValues before = read_operands(tested, op);
  tested.run(op);
  OperandValues wanted = run_on_copies(op, before, trusted);
  // A rounding that is fused is exact, of the result as the tested backend has found it.
  std::visit(
      [&](const auto& each) {
        if constexpr (requires { each.rounding(); }) {
          if (!each.fp8) return;
          const OperandValues rounded =
              run_on_copies(each.rounding(), read_operands(tested, each.rounding()), trusted);
          for (const char* name : {"fp8.words", "fp8.scales"}) wanted.at(name) = rounded.at(name);
        }
      },
      op);
  const OperandValues tolerances = tolerances_of(op, tested.activation_type(), before, wanted);

  for (const ops::Operand& operand : ops::operands_of(op)) {
    if (operand.access == ops::Access::kRead) continue;
    const bool is_code = operand.tensor->type == DType::kU8;
    const HostMatrix got = read_matrix(tested, *operand.tensor);
    const HostMatrix& want = wanted.at(operand.name);
    const HostMatrix& tolerance = tolerances.at(operand.name);
    for (int64_t i = 0; i < std::ssize(got.values); ++i) {
      const double difference = std::abs(got.values[i] - want.values[i]);
      if (got.values[i] == want.values[i]) continue;
      if (is_code ? got.values[i] == want.values[i] + tolerance.values[i]
                  : std::isfinite(difference) && difference <= tolerance.values[i])
        continue;
      return fmt::format("{}[{}, {}] is {:.8g} where {} gives {:.8g} (tolerance {:.2g})", operand.name,
                         i / got.cols, i % got.cols, got.values[i], trusted.info().id, want.values[i],
                         tolerance.values[i]);
    }
  }
  return std::nullopt;
}

}  // namespace temper
