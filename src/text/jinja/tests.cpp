// Jinja's tests: `value is name`.
#include "text/jinja/builtins.h"

namespace temper::jinja {
namespace {

template <class... Types>
Value is_any_of(const Call& call) {
  const Value& value = call.alone();
  return (value.is<Types>() || ...);
}

template <Operator kOperator>
Value by_operator(const Call& call) {
  return operate(call.arena, kOperator, call.self, *call.bind({"other"}, 1)[0]);
}

template <bool kWanted>
Value is_boolean(const Call& call) {
  return call.alone().is<bool>() && call.self.as<bool>() == kWanted;
}

Value has_remainder(Arena& arena, const Value& value, const Value& divisor, size_t remainder) {
  return equal(arena, operate(arena, Operator::kModulo, value, divisor), integer(remainder));
}

Value is_sequence(const Call& call) {
  if (const auto* list = call.alone().get<List>()) return !list->is_view();
  return is_any_of<Str, Dict, Undefined>(call);
}

// Whether two equal strings or numbers are one object is an accident of Python's implementation.
Value is_same(const Call& call) {
  const Value& other = *call.bind({"other"}, 1)[0];
  if (call.self.index() != other.index()) return false;
  if (!other.is<None>() && !other.is<bool>()) fail("'sameas' {} is not supported", describe(other));
  return equal(call.arena, call.self, other);
}

Value by_method(const Call& call, std::string_view name) {
  const Value text = to_str(call.arena, call.alone());
  return get_attribute(call.arena, text, {name}).as<Function>().run({call.arena, name, text});
}

constexpr NamedBuiltin kTests[] = {
    {"defined", [](const Call& call) -> Value { return !call.alone().is<Undefined>(); }},
    {"undefined", is_any_of<Undefined>},
    {"none", is_any_of<None>},
    {"boolean", is_any_of<bool>},
    {"true", is_boolean<true>},
    {"false", is_boolean<false>},
    {"integer", is_any_of<int64_t>},
    {"float", is_any_of<double>},
    {"number", is_any_of<bool, int64_t, double>},
    {"string", is_any_of<Str>},
    {"mapping", is_any_of<Dict>},
    {"sequence", is_sequence},
    {"iterable", is_any_of<Str, List, Dict, Generator*, Loop*, Undefined>},
    {"callable", is_any_of<Macro, Function, Loop*, Undefined>},
    {"sameas", is_same},
    {"in", by_operator<Operator::kIn>},
    {"==", by_operator<Operator::kEqual>},
    {"eq", by_operator<Operator::kEqual>},
    {"equalto", by_operator<Operator::kEqual>},
    {"!=", by_operator<Operator::kNotEqual>},
    {"ne", by_operator<Operator::kNotEqual>},
    {"<", by_operator<Operator::kLess>},
    {"lt", by_operator<Operator::kLess>},
    {"lessthan", by_operator<Operator::kLess>},
    {"<=", by_operator<Operator::kLessEqual>},
    {"le", by_operator<Operator::kLessEqual>},
    {">", by_operator<Operator::kGreater>},
    {"gt", by_operator<Operator::kGreater>},
    {"greaterthan", by_operator<Operator::kGreater>},
    {">=", by_operator<Operator::kGreaterEqual>},
    {"ge", by_operator<Operator::kGreaterEqual>},
    {"even", [](const Call& call) { return has_remainder(call.arena, call.alone(), integer(2), 0); }},
    {"odd", [](const Call& call) { return has_remainder(call.arena, call.alone(), integer(2), 1); }},
    {"divisibleby",
     [](const Call& call) { return has_remainder(call.arena, call.self, *call.bind({"num"}, 1)[0], 0); }},
    {"lower", [](const Call& call) { return by_method(call, "islower"); }},
    {"upper", [](const Call& call) { return by_method(call, "isupper"); }},
};

}  // namespace

Builtin find_test(std::string_view name) { return find_builtin(kTests, name); }

}  // namespace temper::jinja
