#include "text/jinja/builtins.h"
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

class Evaluator {
 public:
  Evaluator(Arena& arena, const Dict& inputs) : arena_(arena), inputs_(inputs) {}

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

  Flow run(const Body& body, Scope& scope, Writer& out) {
    const Arena::Level level(arena_);
    for (const Statement* statement : body) {
      line_ = statement->line;
      arena_.step();
      if (const Flow flow = run(*statement, scope, out); flow != Flow::kNext) return flow;
    }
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
      case Statement::Kind::kSet:
        assign(*statement.target, evaluate(*statement.value, scope), scope);
        break;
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
    const Branch& body = statement.branches[0];
    const Branch& filter = statement.branches[1];
    const Branch& otherwise = statement.branches[2];
    const Value source = evaluate(*statement.value, scope);
    Loop& loop = *arena_.make(Loop{&statement, filter.condition ? &enter(filter.frame, &scope) : nullptr});
    (filter.condition ? loop.pending : loop.items) = items_of(arena_, source);
    Scope& inner = enter(body.frame, &scope);
    bool finished_any = false;  // Jinja runs `else` unless some pass reached the end of the body
    for (size_t i = 0; reach(loop, i); ++i) {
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
    return otherwise.frame && !finished_any ? run_branch(otherwise, &scope, out) : Flow::kNext;
  }

  // Whether the loop has an item at `index`, filtering only as far as needed.
  bool reach(Loop& loop, size_t index) {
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
      scope.at(target.hops, target.slot) = value;
    } else if (target.kind == Expression::Kind::kAttribute) {
      const Value object = evaluate(*target.operands[0], scope);
      if (!object.is<Namespace*>()) fail_expected("a namespace to assign to", object);
      check_namespace_name(target.name);
      object.as<Namespace*>()->attributes.set(arena_, Str{target.name}, value);
    } else {
      const List items = items_of(arena_, value);
      if (items.size() != target.operands.size()) {
        fail("expected {} values to unpack, found {}", target.operands.size(), items.size());
      }
      for (size_t i = 0; i < items.size(); ++i) assign(*target.operands[i], items[i], scope);
    }
  }

  bool holds(const Expression& condition, Scope& scope) { return is_true(evaluate(condition, scope)); }

  Value evaluate(const Expression& node, Scope& scope) {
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
        const Value left = evaluate(*operands[0], scope);
        return is_true(left) == (node.kind == Kind::kOr) ? left : evaluate(*operands[1], scope);
      }
      case Kind::kComparison:
        return evaluate_comparison(node, scope);
      case Kind::kConditional:
        return evaluate(*operands[holds(*operands[0], scope) ? 1 : 2], scope);
      case Kind::kSlice: {
        const List parts = evaluate_all(operands, scope);
        line_ = node.line;
        return get_slice(arena_, parts[0], parts[1], parts[2], parts[3]);
      }
      default: {
        const Value first = evaluate(*operands[0], scope);
        return apply(node, first, operands.size() > 1 ? evaluate(*operands[1], scope) : Value());
      }
    }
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

  bool evaluate_comparison(const Expression& node, Scope& scope) {
    Value left = evaluate(*node.operands[0], scope);
    for (size_t i = 0; i < node.operators.size(); ++i) {
      const Value right = evaluate(*node.operands[i + 1], scope);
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

}  // namespace temper::jinja
