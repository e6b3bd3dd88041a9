#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "text/jinja/text.h"

// Python's values as templates see them. They are small, copied freely and point into an Arena, the template
// or the input. Only namespaces, generators and loops ever change.
namespace temper::jinja {

struct Value;
struct Call;
struct Scope;
struct Statement;

struct Undefined {
  std::string_view name;   // for the message when it is used
  bool forbidden = false;  // a method that would change a list or dict
};
struct None {};

// Python's sequences. Like strings, they share a store and grow in place at its end.
class List {
 public:
  enum class Type { kList, kTuple, kRange, kKeys, kValues, kItems };

  List() = default;
  List(Arena& arena, size_t capacity);

  void push(Arena& arena, const Value& item);
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  Value* begin() const { return store_ ? store_->items : nullptr; }
  Value* end() const;
  Value& operator[](size_t index) const;

  Type type() const { return type_; }
  bool is_list_or_tuple() const { return type_ == Type::kList || type_ == Type::kTuple; }
  bool is_view() const { return !is_list_or_tuple() && type_ != Type::kRange; }  // of a dict; has no indices
  List as(Type type) const {
    List result = *this;
    result.type_ = type;
    return result;
  }

  // An open list is the input list of a PrefixRun, less its first `skipped` items. Only the evaluator sees
  // one.
  bool is_open() const { return skipped_ >= 0; }
  size_t skipped() const { return skipped_; }
  List opened(size_t skipped) const {
    List result = *this;
    result.skipped_ = static_cast<int32_t>(skipped);
    return result;
  }
  List closed(size_t count) const {
    List result = *this;
    result.size_ = count;
    result.skipped_ = -1;
    return result;
  }

 private:
  struct Store {
    Value* items;
    size_t used, capacity;
  };
  Store* store_ = nullptr;
  size_t size_ = 0;
  Type type_ = Type::kList;
  int32_t skipped_ = -1;
};

// In insertion order; searched linearly, since templates meet few keys.
class Dict {
 public:
  Dict() = default;
  Dict(Arena& arena, size_t capacity) : entries_(arena, 2 * capacity) {}

  size_t size() const { return entries_.size() / 2; }
  const Value& key(size_t index) const { return entries_[2 * index]; }
  const Value& value(size_t index) const { return entries_[2 * index + 1]; }
  Value* find(Arena& arena, const Value& key) const;
  void add(Arena& arena, const Value& new_key, const Value& value);
  void set(Arena& arena, const Value& key, const Value& value);  // only on a dict that nothing else shares
  List view(Arena& arena, List::Type type) const;

 private:
  List entries_;  // key, value, key, value...
};

struct Namespace {
  Dict attributes;
};

// What `map` and `select` return: always true, without a length, and empty once read.
struct Generator {
  List items;
  size_t next = 0;
  bool abandoned = false;  // by a `break`, at a position that is not tracked
};

// A loop's `if` is applied lazily, as in Jinja, since the body may change what it sees.
struct Loop {
  const Statement* statement;
  Scope* filter_scope;
  List pending;  // what the filter draws from, starting at `drawn`
  size_t drawn = 0;
  List items;  // those that passed so far
  size_t index = 0;
  std::optional<List> last_changed;
};

struct Macro {
  const Statement* definition;
  Scope* closure;
};

using Builtin = Value (*)(const Call&);

// A global function or a bound method.
struct Function {
  std::string_view name;
  Builtin run;  // null for one that Python has and we do not
  const Value* self = nullptr;
};

struct Value : std::variant<Undefined, None, bool, int64_t, double, Str, List, Dict, Namespace*, Generator*,
                            Loop*, Macro, Function> {
  using variant::variant;

  template <class T>
  bool is() const {
    return std::holds_alternative<T>(*this);
  }
  template <class T>
  const T* get() const {
    return std::get_if<T>(this);
  }
  template <class T>
  const T& as() const {
    return std::get<T>(*this);
  }
  bool is_integer() const { return is<int64_t>() || is<bool>(); }
  bool is_number() const { return is_integer() || is<double>(); }
};

inline Value* List::end() const { return begin() + size_; }
inline Value& List::operator[](size_t index) const { return store_->items[index]; }

inline Value integer(size_t count) { return static_cast<int64_t>(count); }
List make_tuple(Arena& arena, std::initializer_list<Value> items);

// value.cpp
std::string describe(const Value& value);  // for messages: "a string", "the undefined 'name'"
[[noreturn]] void fail_expected(std::string_view wanted, const Value& found);
const Str& expect_string(const Value& value);
int64_t expect_integer(const Value& value);
double expect_number(const Value& value);
void expect_hashable(const Value& value);
bool is_true(const Value& value);
bool equal(Arena& arena, const Value& a, const Value& b);
std::partial_ordering compare(Arena& arena, const Value& a, const Value& b);
bool contains(Arena& arena, const Value& container, const Value& item);
size_t length_of(Arena& arena, const Value& value);
List items_of(Arena& arena, const Value& value);  // what a loop visits

// access.cpp
Value get_attribute(Arena& arena, const Value& object, const Str& name);  // object.name
Value get_item(Arena& arena, const Value& object, const Value& key);      // object[key]
Value get_slice(Arena& arena, const Value& object, const Value& start, const Value& stop, const Value& step);

// operators.cpp
enum class Operator {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  kConcatenate,
  kEqual,
  kNotEqual,
  kLess,
  kLessEqual,
  kGreater,
  kGreaterEqual,
  kIn,
  kNotIn
};
Value operate(Arena& arena, Operator op, const Value& a, const Value& b);
Value negate(const Value& value);

// printing.cpp. Strings keep their marks, escapes included; quotes, brackets and numbers have none.
Str to_str(Arena& arena, const Value& value);  // Python's str()

// The options of Python's json.dumps().
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<Str> indent;
  Str item_separator;
  Str key_separator;
};
Str to_json(Arena& arena, const Value& value, const JsonStyle& style);

Str format_percent(Arena& arena, const Str& format, const List& values);                    // format % values
Str format_braces(Arena& arena, const Str& format, const List& values, const Dict& named);  // str.format()

}  // namespace temper::jinja
