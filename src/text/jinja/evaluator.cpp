#include "text/jinja/evaluator.h"

namespace temper::jinja {

Scope& Evaluator::enter(const Frame* frame, Scope* parent) {
  Scope& scope = *arena_.make(Scope{frame, parent, arena_.allocate<Value>(frame->slots.size())});
  reset(scope);
  return scope;
}

void Evaluator::reset(Scope& scope) {
  arena_.step(1 + scope.frame->slots.size());
  Value* value = scope.slots;
  for (const Frame::Slot& slot : scope.frame->slots) new (value++) Value(start_of(slot, scope));
}

Value Evaluator::start_of(const Frame::Slot& slot, const Scope& scope) {
  if (slot.start == Frame::Start::kOuter) return scope.at(slot.hops, slot.slot);
  if (slot.start == Frame::Start::kUndefined) return Undefined{slot.name};
  const Value* input = inputs_.find(arena_, Str{slot.name});
  return input ? *input : find_global(slot.name);
}

Flow Evaluator::run(Statements body, Scope& scope, Writer& out) {
  const Arena::Level level(arena_);
  const bool may_fork = in_main_run() && !scope.parent;
  if (may_fork) still_to_run_.emplace_back();
  for (size_t i = 0; i < body.size(); ++i) {
    if (may_fork) still_to_run_.back() = body.subspan(i + 1);
    line_ = body[i]->line;
    arena_.step();
    if (const Flow flow = run(*body[i], scope, out); flow != Flow::kNext) return flow;
  }
  if (may_fork) still_to_run_.pop_back();
  return Flow::kNext;
}

Flow Evaluator::run(const Statement& statement, Scope& scope, Writer& out) {
  switch (statement.kind) {
    case Statement::Kind::kOutput:
      out.add(to_str(arena_, evaluate(*statement.value, scope)));
      break;
    case Statement::Kind::kIf:
      for (const Branch& branch : statement.branches) {
        if (!branch.condition || holds(*branch.condition, scope)) return run(branch.body, scope, out);
      }
      break;
    case Statement::Kind::kFor:
      return run_for(statement, scope, out);
    case Statement::Kind::kSet: {
      const bool to_variable = statement.target->kind == Expression::Kind::kVariable;
      const Value value = evaluate_open(*statement.value, scope);
      assign(*statement.target, to_variable ? value : close(value), scope);
      break;
    }
    case Statement::Kind::kBlock:
      return run_block(statement, scope, out);
    case Statement::Kind::kWith: {
      Scope& inner = enter(statement.branches[0].frame, &scope);
      assign(*statement.target, evaluate(*statement.value, scope), inner);
      return run(statement.branches[0].body, inner, out);
    }
    case Statement::Kind::kMacro:
      assign(*statement.target, Macro{&statement, &scope}, scope);
      break;
    case Statement::Kind::kBreak:
      return Flow::kBreak;
    case Statement::Kind::kContinue:
      return Flow::kContinue;
  }
  return Flow::kNext;
}

Flow Evaluator::run_block(const Statement& statement, Scope& scope, Writer& out) {
  Writer text(arena_);
  Scope& inner = enter(statement.branches[0].frame, &scope);
  if (const Flow flow = run(statement.branches[0].body, inner, text); flow != Flow::kNext) return flow;
  block_text_ = text.str();  // read at once: it is the innermost input of the filters
  const Value value = evaluate(*statement.value, inner);
  if (statement.target) {
    assign(*statement.target, value, scope);
  } else {
    out.add(expect_string(value));
  }
  return Flow::kNext;
}

Flow Evaluator::run_for(const Statement& statement, Scope& scope, Writer& out) {
  const Branch& filter = statement.branches[1];
  const Value source = evaluate_open(*statement.value, scope);
  // Forks share one loop. A second would make each of them as slow as a render of its own.
  if (open_list(source) && (!in_main_run() || scope.parent || filter.condition)) throw PrefixRun::Finished();
  Loop& loop = *arena_.make(Loop{&statement, filter.condition ? &enter(filter.frame, &scope) : nullptr});
  (filter.condition ? loop.pending : loop.items) = items_of(arena_, source);
  const Flow flow = run_passes(loop, source, enter(statement.branches[0].frame, &scope), out);
  if (open_list(source)) throw PrefixRun::Finished();
  return flow;
}

Flow Evaluator::run_passes(Loop& loop, const Value& source, Scope& inner, Writer& out, size_t first,
                           bool finished_any) {
  const Statement& statement = *loop.statement;
  const Branch& body = statement.branches[0];
  const Branch& otherwise = statement.branches[2];
  for (size_t i = first;; ++i) {
    if (loop.items.is_open()) fork_before(i, loop, inner, out.str().size(), finished_any);
    if (!reach(loop, i)) break;
    if (i > 0) reset(inner);
    line_ = statement.line;
    loop.index = i;
    inner.slots[kLoopSlot] = &loop;
    assign(*statement.target, loop.items[i], inner);
    const Flow flow = run(body.body, inner, out);
    if (flow == Flow::kBreak) {
      if (source.is<Generator*>()) source.as<Generator*>()->abandoned = true;
      break;
    }
    finished_any = finished_any || flow == Flow::kNext;
  }
  return otherwise.frame && !finished_any ? run_branch(otherwise, inner.parent, out) : Flow::kNext;
}

void Evaluator::fork_before(size_t pass, Loop& loop, Scope& inner, size_t written, bool finished_any) {
  while (prefixes_->forks.size() < prefixes_->lengths.size()) {
    const size_t length = prefixes_->lengths[prefixes_->forks.size()];
    if (length > loop.items.skipped() + pass + 1) return;
    std::optional<PrefixRun::Fork>& fork = prefixes_->forks.emplace_back();
    if (length < prefixes_->items_seen) continue;
    prefixes_->cut = length;
    arena_.record_changes();
    arena_.will_change(loop);
    loop.items = prefixes_->close(loop.items);
    Writer rest(arena_);
    run_passes(loop, Value(), inner, rest, pass, finished_any);
    for (size_t level = still_to_run_.size(); level-- > 0;) run(still_to_run_[level], *inner.parent, rest);
    fork = {written, rest.str()};
    arena_.roll_back();
    prefixes_->cut.reset();
  }
  throw PrefixRun::Finished();
}

Value Evaluator::close(const Value& value) const {
  return open_list(value) ? prefixes_->close(value.as<List>()) : value;
}

bool Evaluator::reach(Loop& loop, size_t index) {
  if (loop.items.is_open()) return prefixes_->has_items(loop.items, index + 1);
  while (loop.items.size() <= index && loop.drawn < loop.pending.size()) {
    const Value& item = loop.pending[loop.drawn++];
    assign(*loop.statement->target, item, *loop.filter_scope);
    if (holds(*loop.statement->branches[1].condition, *loop.filter_scope)) loop.items.push(arena_, item);
  }
  return index < loop.items.size();
}

void Evaluator::assign(const Expression& target, const Value& value, Scope& scope) {
  const Arena::Level level(arena_);
  if (target.kind == Expression::Kind::kVariable) {
    arena_.will_change(scope.at(target.hops, target.slot));
    scope.at(target.hops, target.slot) = value;
  } else if (target.kind == Expression::Kind::kAttribute) {
    const Value object = evaluate(*target.operands[0], scope);
    if (!object.is<Namespace*>()) fail_expected("a namespace to assign to", object);
    check_namespace_name(target.name);
    arena_.will_change(*object.as<Namespace*>());
    object.as<Namespace*>()->attributes.set(arena_, Str{target.name}, value);
  } else {
    const List items = items_of(arena_, value);
    if (items.size() != target.operands.size()) {
      fail("expected {} values to unpack, found {}", target.operands.size(), items.size());
    }
    for (size_t i = 0; i < items.size(); ++i) assign(*target.operands[i], items[i], scope);
  }
}

}  // namespace temper::jinja
