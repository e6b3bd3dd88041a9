#include <fmt/format.h>

#include <algorithm>

#include "backend/check/case_tensors.h"
#include "backend/check/compare_op.h"
#include "backend/check/op_table.h"

namespace temper {
namespace {

using Snapshots = std::vector<CaseTensors::Snapshot>;

// From the name, so that adding a case leaves the others as they were.
uint64_t seed_of(const std::string& name) {
  uint64_t seed = 0;
  for (const char letter : name) seed = Random(seed, letter).next();
  return seed;
}

class CaseRun {
 public:
  CaseRun(const OpCase& op_case, Backend& tested, Backend& trusted)
      : tested_(tested),
        trusted_(trusted),
        tensors_(tested, trusted, seed_of(op_case.name)),
        op_(op_case.make(tensors_)),
        operands_(ops::operands_of(op_)) {}

  std::optional<std::string> check() {
    tested_.prepare([&] { tested_.run(op_); });
    const Snapshots start = snapshots();
    if (auto difference = compare_op(op_, tested_, trusted_)) return difference;
    const Snapshots first = snapshots();
    if (auto damage = find_damage(start, first)) return damage;

    for (size_t i = 0; i < operands_.size(); ++i) {
      if (is_written(operands_[i])) tensors_.restore_with_finite_guards(start[i]);
    }
    const Snapshots restart = snapshots();
    tested_.run(op_);
    const Snapshots second = snapshots();
    if (auto damage = find_damage(restart, second)) return damage;
    return find_unrepeated(first, second);
  }

 private:
  Snapshots snapshots() {
    Snapshots result;
    for (const ops::Operand& operand : operands_)
      result.push_back(tensors_.snapshot(*operand.tensor, operands_));
    return result;
  }

  // Under its own name or, in place, under another.
  bool is_written(const ops::Operand& operand) const {
    return std::any_of(operands_.begin(), operands_.end(), [&](const ops::Operand& other) {
      return other.access != ops::Access::kRead && other.tensor->buffer == operand.tensor->buffer &&
             other.tensor->offset == operand.tensor->offset;
    });
  }

  std::optional<std::string> find_damage(const Snapshots& before, const Snapshots& after) const {
    for (size_t i = 0; i < operands_.size(); ++i) {
      const auto describe = [&](const char* what, int64_t at) {
        return fmt::format("{}{}, {}, changed from {} to {}", operands_[i].name, before[i].position(at), what,
                           before[i].value(at), after[i].value(at));
      };
      if (auto at = before[i].first_change(after[i], /*inside=*/false)) return describe("a guard", *at);
      if (is_written(operands_[i])) continue;
      if (auto at = before[i].first_change(after[i], /*inside=*/true)) return describe("an input", *at);
    }
    return std::nullopt;
  }

  std::optional<std::string> find_unrepeated(const Snapshots& first, const Snapshots& second) const {
    for (size_t i = 0; i < operands_.size(); ++i) {
      if (auto at = first[i].first_change(second[i], /*inside=*/true)) {
        return fmt::format("{}{} is {} in one run and {} in the next", operands_[i].name,
                           first[i].position(*at), first[i].value(*at), second[i].value(*at));
      }
    }
    return std::nullopt;
  }

  Backend& tested_;
  Backend& trusted_;
  CaseTensors tensors_;
  ops::Op op_;
  std::vector<ops::Operand> operands_;  // they point into op_
};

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
  return CaseRun(op_case, tested, trusted).check();
}

}  // namespace temper
