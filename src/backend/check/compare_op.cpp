#include "backend/check/compare_op.h"

#include <fmt/format.h>

#include <cmath>

#include "backend/check/operand_values.h"
#include "backend/check/tolerance.h"

namespace temper {

std::optional<std::string> compare_op(ops::Op op, Backend& tested, Backend& trusted) {
  const OperandValues before = read_operands(tested, op);
  tested.run(op);
  const OperandValues wanted = run_on_copies(op, before, trusted);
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
