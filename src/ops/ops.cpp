#include "ops/ops.h"

namespace temper::ops {
namespace {

Operands given_or_not(Op& op) {
  return std::visit([](auto& each) { return each.operands(); }, op);
}

}  // namespace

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
      [&](const auto& each) {
        if constexpr (requires { each.cost(read); }) {
          return each.cost(read);
        } else {
          return each.cost();
        }
      },
      op);
}

Operands operands_of(Op& op) {
  Operands operands = given_or_not(op);
  std::erase_if(operands, [](const Operand& operand) { return !*operand.tensor; });
  return operands;
}

void check(const Op& op, DType activation) {
  const Operands operands = given_or_not(const_cast<Op&>(op));  // only read
  const ShapeCheck c{name_of(op), operands, activation};
  std::visit([&](const auto& each) { each.check(c); }, op);
  for (const auto& [name, tensor, access] : operands) {
    if (*tensor && tensor->on_host) c.refuse("{} {} is in the host's memory", {name, *tensor});
  }
}

}  // namespace temper::ops
