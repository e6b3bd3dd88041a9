// Gives each variable a slot, by Jinja's rules: assigning makes a variable local to the whole frame, where
// it starts as a copy of the one outside.
#include <optional>

#include "text/jinja/syntax.h"

namespace temper::jinja {
namespace {

std::optional<Frame::Slot> find_slot(const Frame& innermost, std::string_view name) {
  int hops = 0;
  for (const Frame* frame = &innermost; frame; frame = frame->parent, ++hops) {
    if (const auto it = frame->slot_by_name.find(name); it != frame->slot_by_name.end()) {
      return Frame::Slot{name, Frame::Start::kOuter, hops, it->second};
    }
  }
  return std::nullopt;
}

void declare(const Program& program, Frame& frame, const Expression& variable, Frame::Use use) {
  const std::string_view name = variable.name;
  const std::optional<Frame::Slot> known = find_slot(frame, name);
  if (known && (known->hops == 0 || use == Frame::Use::kRead)) return;
  const bool is_special =
      name == "self" || (frame.in_macro && (name == "varargs" || name == "kwargs" || name == "caller"));
  if (is_special && use == Frame::Use::kRead) {
    fail_at(program.name, variable.line, fmt::format("'{}' is not supported", name));
  }
  // A frame whose first mention of a name is sure to assign it hides the input of that name from the start.
  Frame::Slot slot{name, Frame::Start::kUndefined};
  if (known && use != Frame::Use::kParameter) {
    slot = *known;
  } else if (use == Frame::Use::kRead || use == Frame::Use::kWriteUnderIf) {
    slot.start = Frame::Start::kInput;
  }
  frame.slot_by_name[name] = static_cast<int>(frame.slots.size());
  frame.slots.push_back(slot);
}

}  // namespace

void resolve_variables(Program& program) {
  for (Frame& frame : program.frames) {
    std::ranges::stable_partition(
        frame.mentions, [](const Frame::Mention& mention) { return mention.use == Frame::Use::kParameter; });
    for (const auto& [variable, use] : frame.mentions) declare(program, frame, *variable, use);
    for (const auto& [variable, use] : frame.mentions) {
      const Frame::Slot found = *find_slot(frame, variable->name);
      variable->hops = found.hops;
      variable->slot = found.slot;
    }
  }
}

}  // namespace temper::jinja
