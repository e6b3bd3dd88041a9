#pragma once

#include <optional>
#include <span>
#include <vector>

#include "text/jinja/builtins.h"
#include "text/jinja/syntax.h"

namespace temper::jinja {

// A frame at run time.
struct Scope {
  const Frame* frame;
  Scope* parent;
  Value* slots;

  Value& at(int hops, int slot) const {
    const Scope* scope = this;
    for (; hops > 0; --hops) scope = scope->parent;
    return scope->slots[slot];
  }
};

enum class Flow { kNext, kBreak, kContinue };
using Statements = std::span<const Statement* const>;

// One render that stands for those of many prefixes of an input list.
//
// The list is open: until the template looks at more than its first n items, every prefix of n or more
// would have run in just the same way. So before each pass of the loop over it, the evaluator forks: it
// cuts the list after the next item, runs the template to its end, and takes back what that changed.
struct PrefixRun {
  struct Fork {
    size_t shared;  // bytes of the main run's output
    Str rest;
  };
  // Thrown once no more can be shared: the template looks at the list as a whole, or its loop has ended.
  struct Finished {};

  std::span<const size_t> lengths;              // ascending
  std::vector<std::optional<Fork>> forks = {};  // for the first lengths; empty where none could be made
  size_t items_seen = 0;                        // the main run holds for prefixes of at least this length
  std::optional<size_t> cut = {};               // the list's length, during a fork

  // The run has relied on there being `count` items in `open`.
  void see(const List& open, size_t count) {
    if (!cut) items_seen = std::max(items_seen, open.skipped() + count);
  }

  // The items of `open` that this run has.
  List items_of(const List& open) const { return open.closed(cut ? *cut - open.skipped() : open.size()); }

  bool has_items(const List& open, size_t count) {
    see(open, count);
    return items_of(open).size() >= count;
  }

  // For a use that may depend on all of the list.
  List close(const List& open) const {
    if (!cut) throw Finished();
    return items_of(open);
  }
};

inline const List* open_list(const Value& value) {
  const List* list = value.get<List>();
  return list && list->is_open() ? list : nullptr;
}

// Runs a parsed template. Statements are in evaluator.cpp, and expressions in expressions.cpp.
class Evaluator {
 public:
  // `inputs` has the top-level variables by name. With `prefixes`, one of them is an open list.
  Evaluator(Arena& arena, const Dict& inputs, PrefixRun* prefixes = nullptr)
      : arena_(arena), inputs_(inputs), prefixes_(prefixes) {}

  int line() const { return line_; }

  Flow run_branch(const Branch& branch, Scope* parent, Writer& out) {
    return run(branch.body, enter(branch.frame, parent), out);
  }

 private:
  Scope& enter(const Frame* frame, Scope* parent);
  void reset(Scope& scope);
  Value start_of(const Frame::Slot& slot, const Scope& scope);
  Flow run(Statements body, Scope& scope, Writer& out);
  Flow run(const Statement& statement, Scope& scope, Writer& out);
  Flow run_block(const Statement& statement, Scope& scope, Writer& out);
  Flow run_for(const Statement& statement, Scope& scope, Writer& out);
  // Jinja runs `else` unless some pass reached the end of the body, which `finished_any` says of those before
  // `first`.
  Flow run_passes(Loop& loop, const Value& source, Scope& inner, Writer& out, size_t first = 0,
                  bool finished_any = false);
  // Whether the loop has an item at `index`, filtering only as far as needed.
  bool reach(Loop& loop, size_t index);
  void assign(const Expression& target, const Value& value, Scope& scope);

  Value loop_attribute(Loop& loop, std::string_view name);
  bool holds(const Expression& condition, Scope& scope) { return holds(evaluate_open(condition, scope)); }
  bool holds(const Value& value);
  Value evaluate(const Expression& node, Scope& scope) { return close(evaluate_open(node, scope)); }
  // Unlike evaluate(), this may return an open list.
  Value evaluate_open(const Expression& node, Scope& scope);
  Value evaluate_slice(const Expression& node, Scope& scope);
  // Evaluates the kinds of expression that need no more than the values of one or two operands.
  Value apply(const Expression& node, const Value& first, const Value& second);
  List evaluate_all(std::span<Expression* const> nodes, Scope& scope);
  Dict evaluate_dict(const Expression& node, Scope& scope);
  // `list | length` compares with a number alike for all lists longer than that number.
  Value evaluate_compared(const Expression& node, const Value& other, Scope& scope);
  bool evaluate_comparison(const Expression& node, Scope& scope);
  Value evaluate_call(const Expression& node, Scope& scope);
  Str call_macro(Call& call);

  // For the render of many prefixes: see PrefixRun.
  // Renders the prefixes that end with the item of the pass `pass`, or before it.
  void fork_before(size_t pass, Loop& loop, Scope& inner, size_t written, bool finished_any);
  bool in_main_run() const { return prefixes_ && !prefixes_->cut; }
  Value close(const Value& value) const;

  Arena& arena_;
  const Dict& inputs_;
  PrefixRun* prefixes_;
  std::vector<Statements> still_to_run_;  // in the main run: after each top-level statement that is under way
  Str block_text_;
  int line_ = 1;
};

}  // namespace temper::jinja
