#include <set>
#include <tuple>
#include <utility>

#include "text/jinja/expression_parser.h"

namespace temper::jinja {
namespace {

using Use = Frame::Use;

class Parser : ExpressionParser {
 public:
  explicit Parser(Program& program) : ExpressionParser(program) {}

  void run() {
    frame_ = &program_.frames.emplace_back();
    program_.root = {.frame = frame_, .body = parse_statements({})};
  }

 private:
  using Words = std::initializer_list<std::string_view>;

  // Stops at the end of the template, or before the name of a tag that is in `ends`.
  Body parse_statements(Words ends) {
    Body body;
    while (peek().kind != Token::Kind::kEnd) {
      const Token& token = next();
      if (token.kind == Token::Kind::kTagBegin &&
          std::ranges::any_of(ends, [&](std::string_view end) { return at(end); })) {
        break;
      }
      Statement& statement =
          program_.statements.emplace_back(Statement{Statement::Kind::kOutput, token.line});
      if (token.kind == Token::Kind::kText) {
        statement.value = constant(Str{token.text});
      } else if (token.kind == Token::Kind::kOutputBegin) {
        statement.value = parse_tuple();
        expect(Token::Kind::kOutputEnd, "'}}'");
      } else {
        parse_tag(statement, ends);
        expect(Token::Kind::kTagEnd, "'%}'");
      }
      body.push_back(&statement);
    }
    return body;
  }

  // From the end of an opening tag up to the name of a closing one. The last of `ends` closes the statement.
  Body parse_body(const Statement& opening, Words ends) {
    accept(":");
    expect(Token::Kind::kTagEnd, "'%}'");
    Body body = nested([&] { return parse_statements(ends); });
    if (peek().kind == Token::Kind::kEnd) {
      fail_at(program_.name, opening.line, fmt::format("the block has no '{}'", *std::rbegin(ends)));
    }
    return body;
  }

  Frame* new_frame() { return &program_.frames.emplace_back(Frame{frame_, frame_->in_macro}); }

  Branch parse_branch(const Statement& opening, Frame* frame, Words ends, bool in_loop) {
    const auto outer = std::tuple(std::exchange(frame_, frame), std::exchange(under_if_, false),
                                  std::exchange(in_loop_, in_loop));
    Branch branch{.frame = frame, .body = parse_body(opening, ends)};
    std::tie(frame_, under_if_, in_loop_) = outer;
    return branch;
  }

  void parse_last_branch(Statement& statement, Frame* frame, std::string_view end, bool in_loop) {
    statement.branches.push_back(parse_branch(statement, frame, {end}, in_loop));
    expect(end);
  }

  template <class Action>
  Expression* in_frame(Frame* frame, const Action& action) {
    Frame* outer = std::exchange(frame_, frame);
    Expression* result = action();
    frame_ = outer;
    return result;
  }

  void parse_tag(Statement& statement, Words ends) {
    if (accept("if")) return parse_if(statement);
    if (accept("for")) return parse_for(statement);
    if (accept("set")) return parse_set(statement);
    if (accept("macro")) return parse_macro(statement);
    if (accept("with")) return parse_with(statement);
    if (accept("filter")) return parse_block(statement, "endfilter");
    if (accept("generation")) {  // Transformers' mark for assistant text, which prints its body
      statement.kind = Statement::Kind::kBlock;
      statement.value = make(Expression::Kind::kBlockText);
      return parse_last_branch(statement, new_frame(), "endgeneration", false);
    }
    if (at("break") || at("continue")) {
      if (!in_loop_) refuse(fmt::format("'{}' is outside a loop", peek().text));
      statement.kind = next().text == "break" ? Statement::Kind::kBreak : Statement::Kind::kContinue;
      return;
    }
    if (peek().kind != Token::Kind::kName) refuse_expected("the name of a tag");
    if (at("else") || at("elif") || peek().text.starts_with("end")) {
      refuse_expected(ends.size() > 0 ? fmt::format("'{}'", *std::rbegin(ends)) : "a tag that opens a block");
    }
    refuse(fmt::format("the tag '{}' is not supported", peek().text));
  }

  void parse_if(Statement& statement) {
    statement.kind = Statement::Kind::kIf;
    const bool outer = std::exchange(under_if_, true);
    do {
      const Expression* condition = parse_tuple(false);
      statement.branches.push_back({condition, nullptr, parse_body(statement, {"elif", "else", "endif"})});
    } while (accept("elif"));
    if (accept("else")) statement.branches.push_back({.body = parse_body(statement, {"endif"})});
    expect("endif");
    under_if_ = outer;
  }

  Expression* parse_variable() {
    for (const std::string_view word : {"true", "false", "none", "True", "False", "None"}) {
      if (at(word)) refuse_expected("a variable");
    }
    return named(Expression::Kind::kVariable);
  }

  // What is assigned to: variables, tuples of them and, in `set`, attributes of namespaces.
  Expression* parse_target(bool allow_attributes) {
    Expression* tuple = make(Expression::Kind::kTuple);
    do {
      if (accept("(")) {
        tuple->operands.push_back(nested([&] { return parse_target(false); }));
        expect(")");
      } else {
        Expression* variable = parse_variable();
        const bool is_attribute = allow_attributes && accept(".");
        tuple->operands.push_back(is_attribute ? named(Expression::Kind::kAttribute, {variable}) : variable);
      }
      if (tuple->operands.size() == 1 && !at(",")) return tuple->operands[0];
    } while (accept(",") && !at(")"));
    return tuple;
  }

  void mention(Frame* frame, Expression* target, Use use) {
    if (target->kind == Expression::Kind::kVariable) frame->mentions.push_back({target, use});
    for (Expression* part : target->operands) {
      mention(frame, part, target->kind == Expression::Kind::kAttribute ? Use::kRead : use);
    }
  }

  void mention_write(Expression* target) {
    mention(frame_, target, under_if_ ? Use::kWriteUnderIf : Use::kWrite);
  }

  // The body and the filter have the same parameters in the same slots, so one target serves both. The filter
  // cannot see this loop's `loop`, and has a nameless parameter in its place.
  Frame* new_loop_frame(Expression* target, std::string_view loop_name) {
    Frame* frame = new_frame();
    Expression* loop = make(Expression::Kind::kVariable);
    loop->name = loop_name;
    mention(frame, loop, Use::kParameter);
    mention(frame, target, Use::kParameter);
    return frame;
  }

  void parse_for(Statement& statement) {
    statement.kind = Statement::Kind::kFor;
    Expression* target = parse_target(false);
    statement.target = target;
    Frame* body_frame = new_loop_frame(target, "loop");
    for (size_t i = 1; i < body_frame->mentions.size(); ++i) {
      if (body_frame->mentions[i].variable->name == "loop") refuse("a loop cannot assign to 'loop'");
    }
    expect("in");
    statement.value = parse_tuple(false);
    Branch filter;
    if (accept("if")) {
      Frame* frame = new_loop_frame(target, "");
      filter = {in_frame(frame, [&] { return parse_expression(); }), frame};
    }
    if (at("recursive")) refuse("'recursive' loops are not supported");
    statement.branches = {parse_branch(statement, body_frame, {"else", "endfor"}, true), filter};
    statement.branches.push_back(accept("else") ? parse_branch(statement, new_frame(), {"endfor"}, in_loop_)
                                                : Branch{});
    expect("endfor");
  }

  void parse_set(Statement& statement) {
    Expression* target = parse_target(true);
    statement.target = target;
    if (accept("=")) {
      statement.kind = Statement::Kind::kSet;
      statement.value = parse_tuple();
    } else {
      parse_block(statement, "endset");
    }
    mention_write(target);
  }

  void parse_block(Statement& statement, std::string_view end) {
    statement.kind = Statement::Kind::kBlock;
    Frame* frame = new_frame();
    statement.value = in_frame(frame, [&] {
      Expression* text = make(Expression::Kind::kBlockText);
      if (!statement.target) text = parse_filter(text);  // a filter block starts without a bar
      while (accept("|")) text = parse_filter(text);
      return text;
    });
    parse_last_branch(statement, frame, end, in_loop_);
  }

  void parse_with(Statement& statement) {
    statement.kind = Statement::Kind::kWith;
    Expression* targets = make(Expression::Kind::kTuple);
    Expression* values = make(Expression::Kind::kTuple);
    while (peek().kind != Token::Kind::kTagEnd) {
      if (!targets->operands.empty()) expect(",");
      targets->operands.push_back(parse_target(false));
      expect("=");
      values->operands.push_back(parse_expression());
    }
    statement.target = targets;
    statement.value = values;
    Frame* frame = new_frame();
    mention(frame, targets, Use::kParameter);
    parse_last_branch(statement, frame, "endwith", in_loop_);
  }

  void parse_macro(Statement& statement) {
    statement.kind = Statement::Kind::kMacro;
    Expression* name = parse_variable();
    statement.target = name;
    mention_write(name);
    Frame* frame = new_frame();
    frame->in_macro = true;
    std::set<std::string_view> seen;
    expect("(");
    while (!accept(")")) {
      if (!seen.empty()) expect(",");
      Expression* parameter = parse_variable();
      if (!seen.insert(parameter->name).second)
        refuse(fmt::format("two parameters are named '{}'", parameter->name));
      mention(frame, parameter, Use::kParameter);
      statement.parameters.push_back(parameter->name);
      if (at("=") || !statement.defaults.empty()) {
        expect("=");
        statement.defaults.push_back(in_frame(frame, [&] { return parse_expression(); }));
      }
    }
    parse_last_branch(statement, frame, "endmacro", false);
  }

  bool under_if_ = false;
  bool in_loop_ = false;
};

}  // namespace

void parse(Program& program) { Parser(program).run(); }

}  // namespace temper::jinja
