#include "text/jinja/expression_parser.h"

#include <cstdlib>

#include "base/strings.h"
#include "text/jinja/builtins.h"

namespace temper::jinja {
namespace {

struct Infix {
  std::string_view symbol;
  Operator op;
  int precedence;
};

// All group from the left, even `**`. Comparisons have precedence 0 and form chains.
constexpr Infix kInfixes[] = {
    {"==", Operator::kEqual, 0},     {"!=", Operator::kNotEqual, 0},    {"<", Operator::kLess, 0},
    {"<=", Operator::kLessEqual, 0}, {">", Operator::kGreater, 0},      {">=", Operator::kGreaterEqual, 0},
    {"in", Operator::kIn, 0},        {"not", Operator::kNotIn, 0},      {"+", Operator::kAdd, 1},
    {"-", Operator::kSubtract, 1},   {"~", Operator::kConcatenate, 2},  {"*", Operator::kMultiply, 3},
    {"/", Operator::kDivide, 3},     {"//", Operator::kFloorDivide, 3}, {"%", Operator::kModulo, 3},
    {"**", Operator::kPower, 4},
};

const Infix* find_infix(const Token& token) {
  if (token.kind != Token::Kind::kSymbol && token.kind != Token::Kind::kName) return nullptr;
  for (const Infix& infix : kInfixes) {
    if (infix.symbol == token.text) return &infix;
  }
  return nullptr;
}

}  // namespace

Expression* ExpressionParser::make(Expression::Kind kind, std::initializer_list<Expression*> operands) {
  program_.expressions.push_back({kind, peek().line, operands});
  return &program_.expressions.back();
}

Expression* ExpressionParser::constant(const Value& value) {
  Expression* result = make(Expression::Kind::kConstant);
  result->constant = value;
  return result;
}

Expression* ExpressionParser::named(Expression::Kind kind, std::initializer_list<Expression*> operands) {
  Expression* result = make(kind, operands);
  result->name = expect(Token::Kind::kName, "a name").text;
  return result;
}

Expression* ExpressionParser::parse_tuple(bool conditional) {
  Expression* first = conditional ? parse_expression() : parse_or();
  if (!at(",")) return first;
  Expression* tuple = make(Expression::Kind::kTuple, {first});
  while (accept(",") && !at(")") && peek().kind != Token::Kind::kTagEnd &&
         peek().kind != Token::Kind::kOutputEnd) {
    tuple->operands.push_back(conditional ? parse_expression() : parse_or());
  }
  return tuple;
}

Expression* ExpressionParser::parse_expression() {
  return nested([&] {
    Expression* result = parse_or();
    while (accept("if")) {
      Expression* condition = parse_or();
      Expression* otherwise = accept("else") ? parse_expression() : constant(Undefined{});
      result = make(Expression::Kind::kConditional, {condition, result, otherwise});
    }
    return result;
  });
}

Expression* ExpressionParser::parse_or() {
  Expression* left = parse_and();
  while (accept("or")) left = make(Expression::Kind::kOr, {left, parse_and()});
  return left;
}

Expression* ExpressionParser::parse_and() {
  Expression* left = parse_not();
  while (accept("and")) left = make(Expression::Kind::kAnd, {left, parse_not()});
  return left;
}

Expression* ExpressionParser::parse_not() {
  if (!accept("not")) return parse_comparison();
  return make(Expression::Kind::kNot, {nested([&] { return parse_not(); })});
}

Expression* ExpressionParser::parse_comparison() {
  Expression* first = parse_binary(1);
  Expression* chain = nullptr;
  while (const Infix* infix = find_infix(peek())) {
    if (!chain) chain = make(Expression::Kind::kComparison, {first});
    if (next().text == "not") expect("in");
    chain->operators.push_back(infix->op);
    chain->operands.push_back(parse_binary(1));
  }
  return chain ? chain : first;
}

Expression* ExpressionParser::parse_binary(int precedence) {
  Expression* left = parse_filters(parse_unary());
  for (const Infix* infix = nullptr; (infix = find_infix(peek())) && infix->precedence >= precedence;) {
    left = make(Expression::Kind::kBinary, {left});
    next();
    left->operators = {infix->op};
    left->operands.push_back(parse_binary(infix->precedence + 1));
  }
  return left;
}

Expression* ExpressionParser::parse_unary() {
  if (!at("-") && !at("+")) return parse_postfix(parse_primary());
  const Expression::Kind kind =
      next().text == "-" ? Expression::Kind::kNegative : Expression::Kind::kPositive;
  return make(kind, {nested([&] { return parse_unary(); })});
}

Expression* ExpressionParser::parse_filters(Expression* input) {
  while (true) {
    if (accept("|")) {
      input = parse_filter(input);
    } else if (accept("is")) {
      input = parse_test(input);
    } else if (at("(")) {
      input = parse_arguments(make(Expression::Kind::kCall, {input}));
    } else {
      return input;
    }
  }
}

Expression* ExpressionParser::parse_filter(Expression* input) {
  Expression* filter = named(Expression::Kind::kFilter, {input});
  filter->builtin = find_filter(filter->name);
  return at("(") ? parse_arguments(filter) : filter;
}

Expression* ExpressionParser::parse_test(Expression* input) {
  const bool negated = accept("not");
  Expression* test = named(Expression::Kind::kTest, {input});
  test->builtin = find_test(test->name);
  const Token::Kind kind = peek().kind;
  const bool has_bare_argument = kind == Token::Kind::kString || kind == Token::Kind::kInteger ||
                                 kind == Token::Kind::kFloat || at("[") || at("{") ||
                                 (kind == Token::Kind::kName && !at("else") && !at("or") && !at("and"));
  if (at("(")) {
    parse_arguments(test);
  } else if (has_bare_argument) {
    test->operands.push_back(parse_postfix(parse_primary()));
  }
  return negated ? make(Expression::Kind::kNot, {test}) : test;
}

Expression* ExpressionParser::parse_primary() {
  const Token::Kind kind = peek().kind;
  if (kind == Token::Kind::kName) return parse_name();
  if (kind == Token::Kind::kInteger || kind == Token::Kind::kFloat) return parse_number();
  if (kind == Token::Kind::kString) {
    std::string& text = program_.strings.emplace_back();
    while (peek().kind == Token::Kind::kString) text += next().text;
    return constant(Str{text});
  }
  if (accept("[")) return parse_collection(Expression::Kind::kList, "]");
  if (accept("{")) return parse_collection(Expression::Kind::kDict, "}");
  if (!accept("(")) refuse_expected("an expression");
  Expression* inner = at(")") ? make(Expression::Kind::kTuple) : parse_tuple();
  expect(")");
  return inner;
}

Expression* ExpressionParser::parse_name() {
  if (accept("true") || accept("True")) return constant(true);
  if (accept("false") || accept("False")) return constant(false);
  if (accept("none") || accept("None")) return constant(None{});
  Expression* variable = named(Expression::Kind::kVariable);
  frame_->mentions.push_back({variable, Frame::Use::kRead});
  return variable;
}

Expression* ExpressionParser::parse_number() {
  if (peek().kind == Token::Kind::kFloat) return constant(std::strtod(next().text.c_str(), nullptr));
  const std::optional<int64_t> number = parse_count(peek().text);
  if (!number) refuse("integers beyond 64 bits are not supported");
  next();
  return constant(*number);
}

Expression* ExpressionParser::parse_collection(Expression::Kind kind, std::string_view close) {
  Expression* collection = make(kind);
  while (!at(close)) {
    collection->operands.push_back(parse_expression());
    if (kind == Expression::Kind::kDict) {
      expect(":");
      collection->operands.push_back(parse_expression());
    }
    if (!accept(",")) break;
  }
  expect(close);
  return collection;
}

Expression* ExpressionParser::parse_postfix(Expression* object) {
  while (true) {
    if (accept(".")) {
      object = peek().kind == Token::Kind::kInteger ? make(Expression::Kind::kItem, {object, parse_number()})
                                                    : named(Expression::Kind::kAttribute, {object});
    } else if (accept("[")) {
      object = parse_subscript(object);
      expect("]");
    } else if (at("(")) {
      object = parse_arguments(make(Expression::Kind::kCall, {object}));
    } else {
      return object;
    }
  }
}

Expression* ExpressionParser::parse_subscript(Expression* object) {
  const auto parse_bound = [&] { return at(":") || at("]") ? constant(None{}) : parse_expression(); };
  Expression* start = at(":") ? constant(None{}) : parse_expression();
  if (!accept(":")) return make(Expression::Kind::kItem, {object, start});
  Expression* stop = parse_bound();
  return make(Expression::Kind::kSlice,
              {object, start, stop, accept(":") ? parse_bound() : constant(None{})});
}

Expression* ExpressionParser::parse_arguments(Expression* call) {
  expect("(");
  while (!at(")")) {
    if (at("*") || at("**")) {
      call->keywords.emplace_back(next().text);
    } else if (peek().kind == Token::Kind::kName && at("=", 1)) {
      call->keywords.emplace_back(next().text);
      next();
    } else if (!call->keywords.empty()) {
      refuse_expected("a named argument");
    }
    call->operands.push_back(parse_expression());
    if (!accept(",")) break;
  }
  expect(")");
  return call;
}

}  // namespace temper::jinja
