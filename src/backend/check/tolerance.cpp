#include "backend/check/tolerance.h"

#include "backend/check/error_model.h"

namespace temper {

OperandValues tolerances_of(ops::Op op, DType activation, const OperandValues& before,
                            const OperandValues& wanted) {
  std::vector<ops::Operand> written = ops::operands_of(op);
  std::erase_if(written, [](const ops::Operand& operand) { return operand.access == ops::Access::kRead; });

  OperandValues errors;
  for (const auto& [name, tensor, access] : written) {
    errors[name] = {tensor->rows, tensor->cols, std::vector<double>(tensor->rows * tensor->cols)};
  }
  tolerance::ErrorModel model{tolerance::rounding_of(activation), before, wanted, errors};
  std::visit([&](const auto& each) { tolerance::add_errors(model, each); }, op);

  for (const auto& [name, tensor, access] : written) {
    if (!is_float(tensor->type)) continue;
    const std::vector<double>& want = wanted.at(name).values;
    std::vector<double>& error = errors.at(name).values;
    for (size_t i = 0; i < error.size(); ++i) {
      error[i] +=
          tolerance::rounding_of(tensor->type) * (std::abs(want[i]) + error[i]) + tolerance::kNegligible;
    }
  }
  return errors;
}

}  // namespace temper
