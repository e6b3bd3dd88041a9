#include "text/jinja/evaluator.h"

namespace temper::jinja {
namespace {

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

// The value of an index or a bound that counts from a list's start.
std::optional<size_t> from_start(const Value& value) {
  const auto* number = value.get<int64_t>();
  if (!number || *number < 0) return std::nullopt;
  return std::min<size_t>(*number, kMaxListItems);
}

}  // namespace

Value Evaluator::loop_attribute(Loop& loop, std::string_view name) {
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

bool Evaluator::holds(const Value& value) {
  return open_list(value) ? prefixes_->has_items(value.as<List>(), 1) : is_true(value);
}

Value Evaluator::evaluate_open(const Expression& node, Scope& scope) {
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
        return prefixes_->has_items(first.as<List>(), *index + 1) ? first.as<List>()[*index] : Value();
      return apply(node, close(first), second);
    }
  }
}

Value Evaluator::evaluate_slice(const Expression& node, Scope& scope) {
  const Value object = evaluate_open(*node.operands[0], scope);
  const List bounds = evaluate_all(std::span(node.operands).subspan(1), scope);
  line_ = node.line;
  const auto slice = [&](const Value& of) { return get_slice(arena_, of, bounds[0], bounds[1], bounds[2]); };
  const List* open = in_main_run() ? open_list(object) : nullptr;
  const std::optional<size_t> start = from_start(bounds[0]);
  if (!open || !start || !bounds[1].is<None>() || !bounds[2].is<None>()) return slice(close(object));
  prefixes_->see(*open, *start);
  return slice(prefixes_->items_of(*open)).as<List>().opened(open->skipped() + *start);
}

Value Evaluator::apply(const Expression& node, const Value& first, const Value& second) {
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

List Evaluator::evaluate_all(std::span<Expression* const> nodes, Scope& scope) {
  List values(arena_, nodes.size());
  for (const Expression* node : nodes) values.push(arena_, evaluate(*node, scope));
  return values;
}

Dict Evaluator::evaluate_dict(const Expression& node, Scope& scope) {
  const List parts = evaluate_all(node.operands, scope);
  Dict dict(arena_, parts.size() / 2);
  for (size_t i = 0; i < parts.size(); i += 2) dict.set(arena_, parts[i], parts[i + 1]);
  return dict;
}

Value Evaluator::evaluate_compared(const Expression& node, const Value& other, Scope& scope) {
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

bool Evaluator::evaluate_comparison(const Expression& node, Scope& scope) {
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

Value Evaluator::evaluate_call(const Expression& node, Scope& scope) {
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

Str Evaluator::call_macro(Call& call) {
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

}  // namespace temper::jinja
