#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "backend/check/case_tensors.h"
#include "backend/check/op_table.h"
#include "backend/check/operand_values.h"

namespace temper {
namespace {

// From the name, so that adding a case leaves the others as they were.
uint64_t seed_of(const std::string& name) {
  uint64_t seed = 0;
  for (const char letter : name) seed = Random(seed, letter).next();
  return seed;
}

// The bytes of the matrix that an operand lies in. Whatever belongs to no operand is a guard.
struct Snapshot {
  std::string_view name;
  Tensor view;
  Tensor whole;
  std::vector<Tensor> operands;  // all that lie in `whole`
  bool written = false;          // under its own name or, in place, under another
  std::vector<char> bytes;

  // The row and column in `part` of an element of `whole`, which may lie outside it.
  std::pair<int64_t, int64_t> place_in(const Tensor& part, int64_t element) const {
    const int64_t start = (part.offset - whole.offset) / size_of(whole.type);
    return {element / whole.cols - start / whole.stride, element % whole.cols - start % whole.stride};
  }

  bool is_in(const Tensor& part, int64_t element) const {
    const auto [row, col] = place_in(part, element);
    return row >= 0 && row < part.rows && col >= 0 && col < part.cols;
  }

  bool is_guard(int64_t element) const {
    return std::ranges::none_of(operands, [&](const Tensor& part) { return is_in(part, element); });
  }

  // "out[-1, 3]": counted from the view.
  std::string label(int64_t element) const {
    const auto [row, col] = place_in(view, element);
    return fmt::format("{}[{}, {}]", name, row, col);
  }

  std::string value(int64_t element) const {
    const char* const at = &bytes[element * size_of(whole.type)];
    if (whole.type == DType::kU8) return std::to_string(static_cast<uint8_t>(*at));
    if (whole.type == DType::kI32) {
      int32_t integer = 0;
      std::memcpy(&integer, at, sizeof(integer));
      return std::to_string(integer);
    }
    float number = 0;
    convert(whole.type, at, DType::kF32, &number, 1);
    return fmt::format("{}", number);
  }

  // The first element that differs from `other`'s, among those in the view or else among the guards.
  std::optional<int64_t> first_change(const Snapshot& other, bool inside) const {
    for (int64_t i = 0; i < std::ssize(bytes); ++i) {
      if (bytes[i] == other.bytes[i]) continue;
      const int64_t element = i / size_of(whole.type);
      if (inside ? is_in(view, element) : is_guard(element)) return element;
    }
    return std::nullopt;
  }
};

using Snapshots = std::vector<Snapshot>;

Snapshots take_snapshots(Backend& tested, const CaseTensors& tensors, ops::Op op) {
  const std::vector<ops::Operand> operands = ops::operands_of(op);
  Snapshots snapshots;
  for (const ops::Operand& operand : operands) {
    Snapshot each{operand.name, as_stored(*operand.tensor), tensors.whole_of(*operand.tensor)};
    for (const auto& [name, other, access] : operands) {
      if (other->buffer != each.view.buffer) continue;
      each.operands.push_back(as_stored(*other));
      if (access != ops::kRead && other->offset == each.view.offset) each.written = true;
    }
    each.bytes.resize(each.whole.rows * each.whole.cols * size_of(each.whole.type));
    tested.read(each.whole, each.whole.type, each.bytes.data());
    snapshots.push_back(std::move(each));
  }
  return snapshots;
}

// Puts the view back as it was, among guards that are finite: adding to NaN leaves no trace.
void restore_with_finite_guards(Backend& tested, Snapshot saved) {
  constexpr float kFiniteGuard = 0.375F;
  constexpr char kOtherGuardByte = 0x55;
  const DType type = saved.whole.type;
  for (int64_t i = 0; i < saved.whole.rows * saved.whole.cols; ++i) {
    if (!saved.is_guard(i)) continue;
    if (!is_float(type)) {
      saved.bytes[i * size_of(type)] = kOtherGuardByte;
    } else {
      convert(DType::kF32, &kFiniteGuard, type, &saved.bytes[i * size_of(type)], 1);
    }
  }
  tested.write(saved.whole, type, saved.bytes.data());
}

std::optional<std::string> find_damage(const Snapshots& before, const Snapshots& after) {
  for (size_t i = 0; i < before.size(); ++i) {
    const auto describe = [&](const char* what, int64_t at) {
      return fmt::format("{}, {}, changed from {} to {}", before[i].label(at), what, before[i].value(at),
                         after[i].value(at));
    };
    if (auto at = before[i].first_change(after[i], /*inside=*/false)) return describe("a guard", *at);
    if (before[i].written) continue;
    if (auto at = before[i].first_change(after[i], /*inside=*/true)) return describe("an input", *at);
  }
  return std::nullopt;
}

std::optional<std::string> find_unrepeated(const Snapshots& first, const Snapshots& second) {
  for (size_t i = 0; i < first.size(); ++i) {
    if (auto at = first[i].first_change(second[i], /*inside=*/true)) {
      return fmt::format("{} is {} in one run and {} in the next", first[i].label(*at), first[i].value(*at),
                         second[i].value(*at));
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
  const ops::Op op = op_case.make(tensors);
  tested.prepare([&] { tested.run(op); });
  const Snapshots start = take_snapshots(tested, tensors, op);
  if (auto difference = compare_op(op, tested, trusted)) return difference;
  const Snapshots first = take_snapshots(tested, tensors, op);
  if (auto damage = find_damage(start, first)) return damage;

  for (const Snapshot& saved : start) {
    if (saved.written) restore_with_finite_guards(tested, saved);
  }
  const Snapshots restart = take_snapshots(tested, tensors, op);
  tested.run(op);
  const Snapshots second = take_snapshots(tested, tensors, op);
  if (auto damage = find_damage(restart, second)) return damage;
  return find_unrepeated(first, second);
}

}  // namespace temper
