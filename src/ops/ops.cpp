#include "ops/ops.h"

namespace temper::ops {

const OpInfo& info_of(const Op& op) {
  return *std::visit([](const auto& each) { return &each.kInfo; }, op);
}

std::string kind_of(const Op& op) {
  std::string kind;
  std::visit(
      [&](const auto& each) {
        if constexpr (requires { each.kind(); }) kind = each.kind();
      },
      op);
  return std::string(name_of(op)) + (kind.empty() ? "" : " ") + kind;
}

Cost cost_of(const Op& op, const ReadIntegers& read) {
  return std::visit(
      [&](const auto& each) -> Cost {
        if constexpr (requires { each.cost(read); }) return each.cost(read);
        if constexpr (requires { each.cost(); }) return each.cost();
        return {};
      },
      op);
}

std::vector<Operand> operands_of(Op& op) {
  std::vector<Operand> operands;
  operands.reserve(16);  // one allocation for any op
  Signature signature{name_of(op), kF32, &operands};
  std::visit([&](auto& each) { each.describe(signature); }, op);
  return operands;
}

void check(const Op& op, DType activation) {
  Signature signature{name_of(op), activation};
  std::visit([&](auto& each) { each.describe(signature); }, const_cast<Op&>(op));  // only read
}

}  // namespace temper::ops
