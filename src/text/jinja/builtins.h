#pragma once

#include <array>
#include <optional>
#include <span>
#include <string_view>

#include "text/jinja/value.h"

// Filters, tests, methods and global functions, which all take a Call.
namespace temper::jinja {

struct Call {
  Arena& arena;
  std::string_view name;
  Value self;  // what is filtered or tested, or whose method this is
  List positional;
  Dict keywords;

  // Matches the arguments to parameters, of which the first `required` must be given. Others may be null.
  template <size_t N>
  std::array<const Value*, N> bind(const std::string_view (&parameters)[N], size_t required = 0) const {
    std::array<const Value*, N> values{};
    bind_into(parameters, values, required);
    return values;
  }
  // `self`, for a builtin that takes no arguments.
  const Value& alone() const {
    bind_into({}, {}, 0);
    return self;
  }
  void bind_into(std::span<const std::string_view> parameters, std::span<const Value*> values,
                 size_t required) const;
};

inline bool is_given(const Value* argument) { return argument && !argument->is<None>(); }
inline bool is_set(const Value* argument) { return argument && is_true(*argument); }

struct NamedBuiltin {
  std::string_view name;
  Builtin run;
};
Builtin find_builtin(std::span<const NamedBuiltin> table, std::string_view name);

// A find_ function returns null for a name that is not supported.
Builtin find_filter(std::string_view name);
Builtin find_list_filter(std::string_view name);  // the part of find_filter() that takes sequences
Builtin find_test(std::string_view name);

Value find_global(std::string_view name);  // undefined where there is none
std::optional<Value> find_method(Arena& arena, const Value& object, std::string_view name);

void check_namespace_name(std::string_view name);  // by Transformers' rule

// What strings' methods and filters share.
template <Case kCase>
Value in_case(const Call& call) {
  return change_case(call.arena, to_str(call.arena, call.alone()), kCase);
}

template <Sides kSides>
Value strip_text(const Call& call) {
  const Str text = to_str(call.arena, call.self);
  const auto [chars] = call.bind({"chars"});
  return strip(call.arena, text, is_given(chars) ? &expect_string(*chars) : nullptr, kSides);
}

List split_lines(Arena& arena, Str text, bool keep_ends);

}  // namespace temper::jinja
