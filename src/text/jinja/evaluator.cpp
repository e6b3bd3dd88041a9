#include "text/jinja/builtins.h"
#include "text/jinja/prefix_run.h"
#include "text/jinja/printing.h"
#include "text/jinja/syntax.h"

namespace temper::jinja {

// A frame at run time.
struct Scope {
  const Frame* frame;
  Scope* parent;
  Value* slots;

  Value& at(int hops, int slot) const {
    const Scope* scope = this;
    for (; hops > 0; --hops) scope = scope->parent;
    return scope->slots[slot];
  }
};

namespace {

enum class Flow { kNext, kBreak, kContinue };
using Statements = std::span<const Statement* const>;

void add_keyword(Call& call, const Str& name, const Value& value) {
  if (call.keywords.find(call.arena, name)) fail("the argument '{}' is given twice", name.text);
  call.keywords.add(call.arena, name, value);
}

void add_argument(Call& call, std::string_view keyword, const Value& value) {
  if (keyword == "*") {
    for (const Value& item : items_of(call.arena, value)) call.positional.push(call.arena, item);
  } else if (keyword == "**") {
    const Dict* dict = value.get<Dict>();
    if (!dict) fail_expected("a dict after '**'", value);
    for (size_t i = 0; i < dict->size(); ++i) add_keyword(call, expect_string(dict->key(i)), dict->value(i));
  } else {
    add_keyword(call, {keyword}, value);
  }
}

const List* open_list(const Value& value) {
  const List* list = value.get<List>();
  return list && list->is_open() ? list : nullptr;
}

// The value of an index or a bound that counts from a list's start.
std::optional<size_t> from_start(const Value& value) {
  const auto* number = value.get<int64_t>();
  if (!number || *number < 0) return std::nullopt;
  return std::min<size_t>(*number, kMaxListItems);
}

class Evaluator {
 public:
  Evaluator(Arena& arena, const Dict& inputs, PrefixRun* prefixes = nullptr)
      : arena_(arena), inputs_(inputs), prefixes_(prefixes) {}

  int line() const { return line_; }

  Flow run_branch(const Branch& branch, Scope* parent, Writer& out) {
    return run(branch.body, enter(branch.frame, parent), out);
  }

 private:
  Scope& enter(const Frame* frame, Scope* parent) {
    Scope& scope = *arena_.make(Scope{frame, parent, arena_.allocate<Value>(frame->slots.size())});
    reset(scope);
    return scope;
  }

  void reset(Scope& scope) {
    arena_.step(1 + scope.frame->slots.size());
    Value* value = scope.slots;
    for (const Frame::Slot& slot : scope.frame->slots) new (value++) Value(start_of(slot, scope));
  }

  Value start_of(const Frame::Slot& slot, const Scope& scope) {
    if (slot.start == Frame::Start::kOuter) return scope.at(slot.hops, slot.slot);
    if (slot.start == Frame::Start::kUndefined) return Undefined{slot.name};
    const Value* input = inputs_.find(arena_, Str{slot.name});
    return input ? *input : find_global(slot.name);
  }

  Flow run(Statements body, Scope& scope, Writer& out) {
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

  Flow run(const Statement& statement, Scope& scope, Writer& out) {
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

  Flow run_block(const Statement& statement, Scope& scope, Writer& out) {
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

  Flow run_for(const Statement& statement, Scope& scope, Writer& out) {
    const Branch& filter = statement.branches[1];
    const Value source = evaluate_open(*statement.value, scope);
    // Forks share one loop. A second would make each of them as slow as a render of its own.
    if (open_list(source) && (!in_main_run() || scope.parent || filter.condition))
      throw PrefixRun::Finished();
    Loop& loop = *arena_.make(Loop{&statement, filter.condition ? &enter(filter.frame, &scope) : nullptr});
    (filter.condition ? loop.pending : loop.items) = items_of(arena_, source);
    const Flow flow = run_passes(loop, source, enter(statement.branches[0].frame, &scope), out);
    if (open_list(source)) throw PrefixRun::Finished();
    return flow;
  }

  // Jinja runs `else` unless some pass reached the end of the body, which `finished_any` says of those before
  // `first`.
  Flow run_passes(Loop& loop, const Value& source, Scope& inner, Writer& out, size_t first = 0,
                  bool finished_any = false) {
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

  // Renders the prefixes that end with the item of the pass `pass`, or before it.
  void fork_before(size_t pass, Loop& loop, Scope& inner, size_t written, bool finished_any) {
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

  bool in_main_run() const { return prefixes_ && !prefixes_->cut; }

  // Whether the open list has `count` items.
  bool has_items(const List& open, size_t count) {
    prefixes_->see(open, count);
    return prefixes_->items_of(open).size() >= count;
  }

  Value close(const Value& value) const {
    return open_list(value) ? prefixes_->close(value.as<List>()) : value;
  }

  // Whether the loop has an item at `index`, filtering only as far as needed.
  bool reach(Loop& loop, size_t index) {
    if (loop.items.is_open()) return has_items(loop.items, index + 1);
    while (loop.items.size() <= index && loop.drawn < loop.pending.size()) {
      const Value& item = loop.pending[loop.drawn++];
      assign(*loop.statement->target, item, *loop.filter_scope);
      if (holds(*loop.statement->branches[1].condition, *loop.filter_scope)) loop.items.push(arena_, item);
    }
    return index < loop.items.size();
  }

  Value loop_attribute(Loop& loop, std::string_view name) {
    const size_t index = loop.index;
    if (name == "index0") return integer(index);
    if (name == "index") return integer(index + 1);
    if (name == "first") return index == 0;
    if (name == "last") return !reach(loop, index + 1);
    if (name == "previtem" && index > 0) return loop.items[index - 1];
    if (name == "nextitem" && reach(loop, index + 1)) return loop.items[index + 1];
    if (name == "depth" || name == "depth0") return integer(name == "depth" ? 1 : 0);
    if (name != "length" && name != "revindex" && name != "revindex0")
      return get_attribute(arena_, &loop, {name});
    reach(loop, kMaxListItems);
    return integer(loop.items.size() - (name == "length" ? 0 : name == "revindex" ? index : index + 1));
  }

  void assign(const Expression& target, const Value& value, Scope& scope) {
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

  bool holds(const Expression& condition, Scope& scope) { return holds(evaluate_open(condition, scope)); }
  bool holds(const Value& value) {
    return open_list(value) ? has_items(value.as<List>(), 1) : is_true(value);
  }

  Value evaluate(const Expression& node, Scope& scope) { return close(evaluate_open(node, scope)); }

  // The value may be an open list.
  Value evaluate_open(const Expression& node, Scope& scope) {
    using Kind = Expression::Kind;
    const Arena::Level level(arena_);
    const auto& operands = node.operands;
    switch (node.kind) {
      case Kind::kConstant:
        return node.constant;
      case Kind::kVariable:
        return scope.at(node.hops, node.slot);
      case Kind::kBlockText:
        return block_text_;
      case Kind::kList:
        return evaluate_all(operands, scope);
      case Kind::kTuple:
        return evaluate_all(operands, scope).as(List::Type::kTuple);
      case Kind::kDict:
        return evaluate_dict(node, scope);
      case Kind::kCall:
      case Kind::kFilter:
      case Kind::kTest:
        return evaluate_call(node, scope);
      case Kind::kNot:
        return !holds(*operands[0], scope);
      case Kind::kAnd:
      case Kind::kOr: {
        const Value left = evaluate_open(*operands[0], scope);
        return holds(left) == (node.kind == Kind::kOr) ? left : evaluate_open(*operands[1], scope);
      }
      case Kind::kComparison:
        return evaluate_comparison(node, scope);
      case Kind::kConditional:
        return evaluate_open(*operands[holds(*operands[0], scope) ? 1 : 2], scope);
      case Kind::kSlice:
        return evaluate_slice(node, scope);
      default: {
        const Value first = evaluate_open(*operands[0], scope);
        const Value second = operands.size() > 1 ? evaluate(*operands[1], scope) : Value();
        if (const auto index = from_start(second); index && node.kind == Kind::kItem && open_list(first))
          return has_items(first.as<List>(), *index + 1) ? first.as<List>()[*index] : Value();
        return apply(node, close(first), second);
      }
    }
  }

  Value evaluate_slice(const Expression& node, Scope& scope) {
    const Value object = evaluate_open(*node.operands[0], scope);
    const List bounds = evaluate_all(std::span(node.operands).subspan(1), scope);
    line_ = node.line;
    const auto slice = [&](const Value& of) {
      return get_slice(arena_, of, bounds[0], bounds[1], bounds[2]);
    };
    const List* open = in_main_run() ? open_list(object) : nullptr;
    const std::optional<size_t> start = from_start(bounds[0]);
    if (!open || !start || !bounds[1].is<None>() || !bounds[2].is<None>()) return slice(close(object));
    prefixes_->see(*open, *start);
    return slice(prefixes_->items_of(*open)).as<List>().opened(open->skipped() + *start);
  }

  // The kinds that need no more than the values of one or two operands.
  Value apply(const Expression& node, const Value& first, const Value& second) {
    using Kind = Expression::Kind;
    line_ = node.line;
    if (node.kind == Kind::kBinary) return operate(arena_, node.operators[0], first, second);
    if (node.kind == Kind::kNegative) return negate(first);
    if (node.kind == Kind::kPositive)
      return first.is_integer() ? Value(expect_integer(first)) : expect_number(first);
    if (first.is<Loop*>()) {
      return loop_attribute(*first.as<Loop*>(),
                            node.kind == Kind::kItem ? expect_string(second).text : node.name);
    }
    return node.kind == Kind::kItem ? get_item(arena_, first, second)
                                    : get_attribute(arena_, first, {node.name});
  }

  List evaluate_all(std::span<Expression* const> nodes, Scope& scope) {
    List values(arena_, nodes.size());
    for (const Expression* node : nodes) values.push(arena_, evaluate(*node, scope));
    return values;
  }

  Dict evaluate_dict(const Expression& node, Scope& scope) {
    const List parts = evaluate_all(node.operands, scope);
    Dict dict(arena_, parts.size() / 2);
    for (size_t i = 0; i < parts.size(); i += 2) dict.set(arena_, parts[i], parts[i + 1]);
    return dict;
  }

  // `list | length` compares with a number alike for all lists longer than that number.
  Value evaluate_compared(const Expression& node, const Value& other, Scope& scope) {
    const std::optional<size_t> bound = from_start(other);
    if (prefixes_ && bound && node.kind == Expression::Kind::kFilter && node.name == "length" &&
        node.operands.size() == 1 && node.operands[0]->kind == Expression::Kind::kVariable) {
      const Value list = evaluate_open(*node.operands[0], scope);
      if (const List* open = open_list(list)) {
        prefixes_->see(*open, *bound + 1);
        return integer(prefixes_->items_of(*open).size());
      }
    }
    return evaluate(node, scope);
  }

  bool evaluate_comparison(const Expression& node, Scope& scope) {
    Value left = evaluate_compared(*node.operands[0],
                                   node.operators.size() == 1 ? node.operands[1]->constant : Value(), scope);
    for (size_t i = 0; i < node.operators.size(); ++i) {
      const Value right =
          evaluate_compared(*node.operands[i + 1], i + 1 == node.operators.size() ? left : Value(), scope);
      line_ = node.line;
      if (!is_true(operate(arena_, node.operators[i], left, right))) return false;
      left = right;
    }
    return true;
  }

  Value evaluate_call(const Expression& node, Scope& scope) {
    const std::span<Expression* const> arguments = std::span(node.operands).subspan(1);
    const size_t unnamed = arguments.size() - node.keywords.size();
    Call call{arena_, node.name, evaluate(*node.operands[0], scope),
              evaluate_all(arguments.first(unnamed), scope)};
    for (size_t i = 0; i < node.keywords.size(); ++i) {
      add_argument(call, node.keywords[i], evaluate(*arguments[unnamed + i], scope));
    }
    line_ = node.line;
    if (node.kind != Expression::Kind::kCall) {
      const bool is_test = node.kind == Expression::Kind::kTest;
      if (!node.builtin) fail("the {} '{}' is not supported", is_test ? "test" : "filter", node.name);
      return node.builtin(call);
    }
    if (call.self.is<Macro>()) return call_macro(call);
    if (!call.self.is<Function>()) fail("cannot call {}", describe(call.self));
    const Function function = call.self.as<Function>();
    if (!function.run) fail("{} is not supported", describe(call.self));
    call.name = function.name;
    call.self = function.self ? *function.self : Value();
    return function.run(call);
  }

  Str call_macro(Call& call) {
    const Statement& macro = *call.self.as<Macro>().definition;
    call.name = macro.target->name;
    const size_t count = macro.parameters.size();
    std::vector<const Value*> given(count);
    call.bind_into(macro.parameters, given, 0);
    Scope& scope = enter(macro.branches[0].frame, call.self.as<Macro>().closure);
    for (size_t i = 0; i < count; ++i) {
      if (given[i]) scope.slots[i] = *given[i];
    }
    const size_t first_default = count - macro.defaults.size();
    for (size_t i = first_default; i < count; ++i) {
      if (!given[i]) scope.slots[i] = evaluate(*macro.defaults[i - first_default], scope);
    }
    Writer out(arena_);
    run(macro.branches[0].body, scope, out);
    return out.str();
  }

  Arena& arena_;
  const Dict& inputs_;
  PrefixRun* prefixes_;
  std::vector<Statements> still_to_run_;  // in the main run: after each top-level statement that is under way
  Str block_text_;
  int line_ = 1;
};

}  // namespace

Str evaluate(const Program& program, Arena& arena, const Dict& inputs) {
  Evaluator evaluator(arena, inputs);
  Writer out(arena);
  try {
    evaluator.run_branch(program.root, nullptr, out);
  } catch (const Error& error) {
    fail_at(program.name, evaluator.line(), error.what());
  }
  return out.str();
}

Str evaluate_prefixes(const Program& program, Arena& arena, const Dict& inputs, PrefixRun& prefixes) {
  Writer out(arena);
  try {
    Evaluator(arena, inputs, &prefixes).run_branch(program.root, nullptr, out);
  } catch (const PrefixRun::Finished&) {
    return out.str();
  } catch (const Error&) {
    return out.str();  // the prefixes without a fork are rendered one by one, which reports the error
  }
  return out.str();
}

}  // namespace temper::jinja
