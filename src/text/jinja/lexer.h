#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace temper::jinja {

struct Token {
  enum class Kind {
    kText,
    kOutputBegin,
    kOutputEnd,
    kTagBegin,
    kTagEnd,
    kName,
    kString,
    kInteger,
    kFloat,
    kSymbol,
    kEnd
  };
  Kind kind;
  int line;
  std::string text;  // a string's is unescaped; a number's has no underscores
};

// Applies white space control, trim_blocks and lstrip_blocks, and drops comments. The last token is kEnd.
std::vector<Token> tokenize(std::string_view source, std::string_view name);

// Throws "NAME:LINE: message", shortened and on one line: messages quote templates and data.
[[noreturn]] void fail_at(std::string_view name, int line, std::string_view message);

}  // namespace temper::jinja
