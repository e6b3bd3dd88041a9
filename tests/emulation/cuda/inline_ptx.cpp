#include "emulation/cuda/inline_ptx.h"

#include <algorithm>
#include <regex>
#include <vector>

#include "base/error.h"

namespace temper::emulator {
namespace {

struct Statement {
  std::string instructions;
  std::vector<std::string> operands;  // as C++, in the order of %0, %1, ...
  size_t end = 0;                     // just past its closing parenthesis
};

size_t closing_parenthesis(const std::string& text, size_t opening) {
  int depth = 0;
  for (size_t at = opening; at < text.size(); ++at) {
    depth += static_cast<int>(text[at] == '(') - static_cast<int>(text[at] == ')');
    if (depth == 0) return at;
  }
  fail("an asm statement has no end");
}

std::string operand(const std::string& constraint, const std::string& expression) {
  if (constraint == "=f" || constraint == "+f") return fmt::format("static_cast<float&>{}", expression);
  if (constraint == "=r" || constraint == "+r") return fmt::format("static_cast<unsigned&>{}", expression);
  if (constraint == "=h") return fmt::format("static_cast<unsigned short&>{}", expression);
  if (constraint == "n") return fmt::format("::temper::ptx::Immediate<{}>::value", expression);
  if (constraint == "f" || constraint == "r" || constraint == "l")
    return fmt::format("::temper::ptx::input_{}{}", constraint, expression);
  fail("the asm constraint \"{}\" has no model", constraint);
}

// ("instructions" : "=r"(output), ... : "r"(input), ... : "clobber", ...)
Statement read_statement(const std::string& text, size_t opening) {
  Statement statement{.end = closing_parenthesis(text, opening) + 1};
  int section = 0;
  std::string constraint;
  for (size_t at = opening + 1; at < statement.end; ++at) {
    if (text[at] == ':') {
      ++section;
    } else if (text[at] == '"') {
      const size_t end = std::min(text.find('"', at + 1), statement.end);
      constraint = text.substr(at + 1, end - at - 1);
      if (section == 0) statement.instructions += constraint;
      at = end;
    } else if (text[at] == '(') {
      const size_t end = closing_parenthesis(text, at);
      statement.operands.push_back(operand(constraint, text.substr(at, end + 1 - at)));
      at = end;
    }
  }
  return statement;
}

// PTX's vectors, in braces, are already C++.
std::string arguments_of(const std::string& text, const std::vector<std::string>& operands) {
  std::string arguments;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '%') {
      const size_t end = std::min(text.find_first_not_of("0123456789", at + 1), text.size());
      const std::string number = text.substr(at + 1, end - at - 1);
      if (number.empty() || std::stoul(number) >= operands.size())
        fail("asm: no such operand in \"{}\"", text);
      arguments += operands[std::stoul(number)];
      at = end - 1;
    } else {
      arguments += text[at] == '[' ? "::temper::ptx::address(" : text[at] == ']' ? ")" : text.substr(at, 1);
    }
  }
  return arguments;
}

std::string calls_of(const Statement& statement) {
  if (statement.instructions.empty()) return "void()";  // it only binds the compiler
  const std::regex instruction(R"(([\w.:]+)([^;]*);)");
  const std::string text = std::regex_replace(statement.instructions, std::regex(R"(\\[nt])"), " ");
  std::string calls;
  for (std::sregex_iterator match(text.begin(), text.end(), instruction), end; match != end; ++match) {
    std::string name = match->str(1);
    std::replace_if(
        name.begin(), name.end(), [](char letter) { return letter == '.' || letter == ':'; }, '_');
    calls += fmt::format("{}::temper::ptx::{}({})", calls.empty() ? "" : ", ", name,
                         arguments_of(match->str(2), statement.operands));
  }
  if (calls.empty()) fail("asm: no instruction in \"{}\"", text);
  std::replace(calls.begin(), calls.end(), '\n', ' ');
  return calls;
}

}  // namespace

std::string rewrite_inline_ptx(const std::string& source) {
  const std::regex start(R"(\b(asm|__asm__)\s*(volatile\s*)?\()");
  std::string text;
  auto rest = source.begin();
  for (std::smatch match; std::regex_search(rest, source.end(), match, start);) {
    const Statement statement = read_statement(source, match[0].second - source.begin() - 1);
    text.append(rest, match[0].first);
    rest = source.begin() + statement.end;
    text += calls_of(statement);
    text.append(std::count(match[0].first, rest, '\n'), '\n');
  }
  return text.append(rest, source.end());
}

}  // namespace temper::emulator
