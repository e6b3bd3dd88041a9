#pragma once

#include <initializer_list>
#include <string_view>

#include "text/jinja/syntax.h"

namespace temper::jinja {

// Reads tokens and expressions; parser.cpp adds the statements.
class ExpressionParser {
 protected:
  explicit ExpressionParser(Program& program) : program_(program) {}

  const Token& peek(size_t ahead = 0) const {
    return program_.tokens[std::min(position_ + ahead, program_.tokens.size() - 1)];
  }
  const Token& next() {
    const Token& token = peek();
    ++position_;
    return token;
  }

  // `word` is a name or a symbol.
  bool at(std::string_view word, size_t ahead = 0) const {
    const Token& token = peek(ahead);
    return (token.kind == Token::Kind::kName || token.kind == Token::Kind::kSymbol) && token.text == word;
  }
  bool accept(std::string_view word) {
    const bool found = at(word);
    if (found) next();
    return found;
  }
  void expect(std::string_view word) {
    if (!accept(word)) refuse_expected(fmt::format("'{}'", word));
  }
  const Token& expect(Token::Kind kind, std::string_view wanted) {
    if (peek().kind != kind) refuse_expected(wanted);
    return next();
  }

  [[noreturn]] void refuse(std::string_view message) const { fail_at(program_.name, peek().line, message); }
  [[noreturn]] void refuse_expected(std::string_view wanted) const {
    refuse(fmt::format("expected {}, found '{}'", wanted, peek().text));
  }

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
