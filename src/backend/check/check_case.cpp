#include <fmt/format.h>

#include <algorithm>

#include "backend/check/case_tensors.h"
#include "backend/check/compare_op.h"
#include "backend/check/op_table.h"

namespace temper {
namespace {

using Operands = std::vector<ops::Operand>;
using Snapshots = std::vector<CaseTensors::Snapshot>;

// From the name, so that adding a case leaves the others as they were.
uint64_t seed_of(const std::string& name) {
  uint64_t seed = 0;
  for (const char letter : name) seed = Random(seed, letter).next();
  return seed;
}

// Under its own name or, in place, under another.
bool is_written(const Operands& operands, const Tensor& tensor) {
  return std::ranges::any_of(operands, [&](const ops::Operand& other) {
    return other.access != ops::kRead && other.tensor->buffer == tensor.buffer &&
           other.tensor->offset == tensor.offset;
  });
}

std::optional<std::string> find_damage(const Operands& operands, const Snapshots& before,
                                       const Snapshots& after) {
  for (size_t i = 0; i < operands.size(); ++i) {
    const auto describe = [&](const char* what, int64_t at) {
      return fmt::format("{}{}, {}, changed from {} to {}", operands[i].name, before[i].position(at), what,
                         before[i].value(at), after[i].value(at));
    };
    if (auto at = before[i].first_change(after[i], /*inside=*/false)) return describe("a guard", *at);
    if (is_written(operands, *operands[i].tensor)) continue;
    if (auto at = before[i].first_change(after[i], /*inside=*/true)) return describe("an input", *at);
  }
  return std::nullopt;
}

std::optional<std::string> find_unrepeated(const Operands& operands, const Snapshots& first,
                                           const Snapshots& second) {
  for (size_t i = 0; i < operands.size(); ++i) {
    if (auto at = first[i].first_change(second[i], /*inside=*/true)) {
      return fmt::format("{}{} is {} in one run and {} in the next", operands[i].name, first[i].position(*at),
                         first[i].value(*at), second[i].value(*at));
    }
  }
  return std::nullopt;
}

}  // namespace

void prepare_cases(const std::vector<OpCase>& cases, Backend& tested, Backend& trusted) {
  int64_t workspace = 0;
  for (const OpCase& op_case : cases) {
    CaseTensors tensors(tested, trusted, 0);
    const ops::Op op = op_case.make(tensors);
    workspace = std::max(workspace, tested.dry_run([&] { tested.run(op); }));
  }
  tested.reserve(workspace);
}

std::optional<std::string> check_case(const OpCase& op_case, Backend& tested, Backend& trusted) {
  CaseTensors tensors(tested, trusted, seed_of(op_case.name));
  ops::Op op = op_case.make(tensors);
  const Operands operands = ops::operands_of(op);
  const auto snapshots = [&] {
    Snapshots result;
    for (const ops::Operand& operand : operands)
      result.push_back(tensors.snapshot(*operand.tensor, operands));
    return result;
  };

  tested.prepare([&] { tested.run(op); });
  const Snapshots start = snapshots();
  if (auto difference = compare_op(op, tested, trusted)) return difference;
  const Snapshots first = snapshots();
  if (auto damage = find_damage(operands, start, first)) return damage;

  for (size_t i = 0; i < operands.size(); ++i) {
    if (is_written(operands, *operands[i].tensor)) tensors.restore_with_finite_guards(start[i]);
  }
  const Snapshots restart = snapshots();
  tested.run(op);
  const Snapshots second = snapshots();
  if (auto damage = find_damage(operands, restart, second)) return damage;
  return find_unrepeated(operands, first, second);
}

}  // namespace temper
