#include <array>
#include <cmath>

#include "text/jinja/value.h"

namespace temper::jinja {
namespace {

[[noreturn]] void fail_overflow() { fail("integers beyond 64 bits are not supported"); }

int64_t multiply(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) fail_overflow();
  return product;
}

int64_t power(int64_t base, int64_t exponent) {
  int64_t result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) result = multiply(result, base);
    if (exponent > 1) base = multiply(base, base);
  }
  return result;
}

// Python rounds quotients down, so a remainder has the sign of the divisor.
int64_t operate_on_integers(Operator op, int64_t a, int64_t b) {
  if (op == Operator::kMultiply) return multiply(a, b);
  if (op == Operator::kPower) return power(a, b);
  if (op == Operator::kAdd || op == Operator::kSubtract) {
    int64_t result = 0;
    if (op == Operator::kAdd ? __builtin_add_overflow(a, b, &result)
                             : __builtin_sub_overflow(a, b, &result)) {
      fail_overflow();
    }
    return result;
  }
  if (b == -1) return op == Operator::kModulo ? 0 : multiply(a, -1);
  const int64_t borrow = a % b != 0 && (a < 0) != (b < 0) ? 1 : 0;
  return op == Operator::kModulo ? a % b + borrow * b : a / b - borrow;
}

double operate_on_floats(Operator op, double a, double b) {
  if (op == Operator::kAdd) return a + b;
  if (op == Operator::kSubtract) return a - b;
  if (op == Operator::kMultiply) return a * b;
  if (op == Operator::kDivide) return a / b;
  if (op == Operator::kPower) {
    const double result = std::pow(a, b);
    if (!std::isfinite(result)) fail("{} ** {} is not a finite real number", a, b);
    return result;
  }
  const double remainder = std::fmod(a, b);
  const bool borrow = remainder != 0 && (remainder < 0) != (b < 0);
  if (op == Operator::kModulo) return borrow ? remainder + b : std::copysign(remainder, b);
  return std::copysign(std::round((a - remainder) / b) - (borrow ? 1 : 0), a / b);
}

Value operate_on_numbers(Operator op, const Value& a, const Value& b) {
  const bool divides = op == Operator::kDivide || op == Operator::kFloorDivide || op == Operator::kModulo;
  if (divides && expect_number(b) == 0) fail("division by zero");
  const bool gives_float = op == Operator::kDivide || (op == Operator::kPower && expect_number(b) < 0);
  if (a.is_integer() && b.is_integer() && !gives_float) {
    return operate_on_integers(op, expect_integer(a), expect_integer(b));
  }
  return operate_on_floats(op, expect_number(a), expect_number(b));
}

bool is_list_or_tuple(const Value& value) { return value.is<List>() && value.as<List>().is_list_or_tuple(); }

Str add_strings(Arena& arena, const Str& a, const Str& b) {
  if (!a.markup && !b.markup) return Writer(arena).add(a).add(b).str();
  return Writer(arena).add(escape_html(arena, a)).add(escape_html(arena, b)).str(true);
}

List extend(Arena& arena, List list, const List& more, int64_t times) {
  for (int64_t i = 0; i < times && !more.empty(); ++i) {
    for (const Value& item : more) list.push(arena, item);
  }
  return list;
}

Value arithmetic(Arena& arena, Operator op, const Value& a, const Value& b) {
  if (a.is_number() && b.is_number()) return operate_on_numbers(op, a, b);
  if (op == Operator::kAdd) {
    if (a.is<Str>() && b.is<Str>()) return add_strings(arena, a.as<Str>(), b.as<Str>());
    if (is_list_or_tuple(a) && b.is<List>() && a.as<List>().type() == b.as<List>().type()) {
      return extend(arena, a.as<List>(), b.as<List>(), 1);
    }
  } else if (op == Operator::kMultiply && (a.is_integer() || b.is_integer())) {
    const Value& unit = a.is_integer() ? b : a;
    const int64_t times = expect_integer(a.is_integer() ? a : b);
    if (const auto* text = unit.get<Str>()) return Writer(arena).repeat(*text, times).str(text->markup);
    if (is_list_or_tuple(unit))
      return extend(arena, List().as(unit.as<List>().type()), unit.as<List>(), times);
  } else if (op == Operator::kModulo && a.is<Str>()) {
    const bool is_tuple = b.is<List>() && b.as<List>().type() == List::Type::kTuple;
    return format_percent(arena, a.as<Str>(), is_tuple ? b.as<List>() : make_tuple(arena, {b}));
  }
  constexpr std::array kSymbols = {"+", "-", "*", "/", "//", "%", "**"};
  fail("cannot apply '{}' to {} and {}", kSymbols.at(static_cast<size_t>(op)), describe(a), describe(b));
}

}  // namespace

Value operate(Arena& arena, Operator op, const Value& a, const Value& b) {
  switch (op) {
    case Operator::kConcatenate:
      return Writer(arena).add(to_str(arena, a)).add(to_str(arena, b)).str();
    case Operator::kEqual:
      return equal(arena, a, b);
    case Operator::kNotEqual:
      return !equal(arena, a, b);
    case Operator::kLess:
      return std::is_lt(compare(arena, a, b));
    case Operator::kLessEqual:
      return std::is_lteq(compare(arena, a, b));
    case Operator::kGreater:
      return std::is_gt(compare(arena, a, b));
    case Operator::kGreaterEqual:
      return std::is_gteq(compare(arena, a, b));
    case Operator::kIn:
      return contains(arena, b, a);
    case Operator::kNotIn:
      return !contains(arena, b, a);
    default:
      return arithmetic(arena, op, a, b);
  }
}

Value negate(const Value& value) {
  if (value.is_integer()) return multiply(expect_integer(value), -1);
  return -expect_number(value);
}

}  // namespace temper::jinja
