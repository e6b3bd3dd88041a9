#pragma once

#include <initializer_list>
#include <string_view>

#include "text/jinja/syntax.h"

namespace temper::jinja {

// Reads tokens and expressions; parser.cpp adds the statements.
class ExpressionParser {
 protected:
  explicit ExpressionParser(Program& program) : program_(program) {}

  const Token& peek(size_t ahead = 0) const;
  const Token& next();
  bool at(std::string_view word, size_t ahead = 0) const;  // a name or a symbol
  bool accept(std::string_view word);
  void expect(std::string_view word);
  const Token& expect(Token::Kind kind, std::string_view wanted);
  [[noreturn]] void refuse(std::string_view message) const;
  [[noreturn]] void refuse_expected(std::string_view wanted) const;

  // Runs `action` one level of nesting further in.
  template <class Action>
  auto nested(const Action& action) {
    if (++nesting_ > kMaxNesting) {
      refuse(fmt::format("the template is nested more than {} levels deep", kMaxNesting));
    }
    auto result = action();
    --nesting_;
    return result;
  }

  Expression* make(Expression::Kind kind, std::initializer_list<Expression*> operands = {});
  Expression* constant(const Value& value);
  Expression* named(Expression::Kind kind, std::initializer_list<Expression*> operands = {});  // reads a name

  // One expression, or several with commas between. Without `conditional`, `if` ends it.
  Expression* parse_tuple(bool conditional = true);
  Expression* parse_expression();
  Expression* parse_filter(Expression* input);

  Program& program_;
  Frame* frame_ = nullptr;  // where variables are being mentioned

 private:
  Expression* parse_or();
  Expression* parse_and();
  Expression* parse_not();
  Expression* parse_comparison();
  Expression* parse_binary(int precedence);
  Expression* parse_unary();
  Expression* parse_filters(Expression* input);
  Expression* parse_test(Expression* input);
  Expression* parse_primary();
  Expression* parse_name();
  Expression* parse_number();
  Expression* parse_collection(Expression::Kind kind, std::string_view close);
  Expression* parse_postfix(Expression* object);
  Expression* parse_subscript(Expression* object);
  Expression* parse_arguments(Expression* call);

  size_t position_ = 0;
  int nesting_ = 0;
};

}  // namespace temper::jinja
