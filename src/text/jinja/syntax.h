#pragma once

#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/value.h"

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

struct Expression {
  enum class Kind {  // and what `operands` holds
    kConstant,
    kVariable,
    kAttribute,    // object
    kItem,         // object, key
    kSlice,        // object, start, stop, step
    kList,         // items
    kTuple,        // items
    kDict,         // key, value, key, value...
    kCall,         // function, arguments
    kFilter,       // input, arguments
    kTest,         // input, arguments
    kBlockText,    // the input of a filter that is applied to a block
    kNot,          // operand
    kNegative,     // operand
    kPositive,     // operand
    kAnd,          // left, right
    kOr,           // left, right
    kBinary,       // left, right
    kComparison,   // a chain of two or more, as in a < b < c
    kConditional,  // condition, then, else
  };
  Kind kind;
  int line;
  std::vector<Expression*> operands;
  std::string_view name;                   // of a variable, attribute, filter or test
  std::vector<std::string_view> keywords;  // the names of the last arguments, or * or ** to spread one
  std::vector<Operator> operators;         // between the operands
  Value constant;
  Builtin builtin = nullptr;  // null for a filter or test that is not supported
  int hops = 0;               // a variable is in slot `slot` of the scope that is `hops` levels out
  int slot = 0;
};

// The variables of the template, or of the body of a loop, macro or block. `if` has no frame of its own.
struct Frame {
  enum class Use { kParameter, kRead, kWrite, kWriteUnderIf };
  struct Mention {
    Expression* variable;
    Use use;
  };
  // On entry a slot is undefined, holds an input of the render, or copies a slot further out.
  enum class Start { kUndefined, kInput, kOuter };
  struct Slot {
    std::string_view name;
    Start start;
    int hops = 0;
    int slot = 0;
  };

  Frame* parent = nullptr;
  bool in_macro = false;
  std::vector<Mention> mentions;  // in order of evaluation
  std::vector<Slot> slots;        // parameters first
  std::map<std::string_view, int> slot_by_name;
};

using Body = std::vector<const Statement*>;

struct Branch {
  const Expression* condition = nullptr;
  const Frame* frame = nullptr;
  Body body;
};

struct Statement {
  enum class Kind {
    kOutput,  // value
    kIf,      // branches, without frames; `else` has no condition
    kFor,     // target, value; branches: the body, the filter (only a condition) and `else`
    kSet,     // target, value
    kBlock,   // value, which filters the text of branches[0]; it goes to target, or to the output
    kWith,    // target and value, both tuples; branches[0]
    kMacro,   // target, parameters, defaults, branches[0]
    kBreak,
    kContinue,
  };
  Kind kind;
  int line;
  const Expression* target = nullptr;
  const Expression* value = nullptr;
  std::vector<Branch> branches;
  std::vector<std::string_view> parameters;
  std::vector<const Expression*> defaults;  // of the last parameters
};

constexpr int kLoopSlot = 0;  // where `loop` is, in the frames of a loop's body and filter

// Owns the tree's nodes in flat lists, so that destroying a deep tree does not recurse. Nodes point to each
// other, so a Program must not be copied.
struct Program {
  std::string name;
  std::vector<Token> tokens;
  std::deque<std::string> strings;
  std::deque<Expression> expressions;
  std::deque<Statement> statements;
  std::deque<Frame> frames;  // each after its parent
  Branch root;
};

// Applies white space control, trim_blocks and lstrip_blocks, and drops comments. The last token is kEnd.
std::vector<Token> tokenize(std::string_view source, std::string_view name);
void parse(Program& program);              // from `tokens`
void resolve_variables(Program& program);  // fills in slots and hops

// Throws "NAME:LINE: message", shortened and on one line: messages quote templates and data.
[[noreturn]] void fail_at(std::string_view name, int line, std::string_view message);

}  // namespace temper::jinja
