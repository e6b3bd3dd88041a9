// Filters on sequences and dicts.
#include "base/strings.h"
#include "text/jinja/builtins.h"

namespace temper::jinja {
namespace {

Value generator(Arena& arena, const List& items) { return arena.make(Generator{items}); }

// Follows a path such as "function.name" or "calls.0". Without a path, the item itself.
Value follow(Arena& arena, Value item, const Value* path, const Value* fallback = nullptr) {
  arena.step();
  const auto descend = [&](const Value& key) {
    item = get_item(arena, item, key);
    if (item.is<Undefined>() && is_given(fallback)) item = *fallback;
  };
  if (!is_given(path)) return item;
  if (!path->is<Str>()) {
    descend(*path);
    return item;
  }
  const Str& text = path->as<Str>();
  arena.step(text.size());
  for (size_t at = 0; at <= text.size();) {
    const Str part = text.sub(at, text.text.find('.', at) - at);
    const std::optional<int64_t> index = parse_count(part.text);
    descend(index && *index <= UINT32_MAX ? integer(*index) : part);
    at += part.size() + 1;
  }
  return item;
}

// What sorting and its relatives compare. They ignore case unless told otherwise.
List keys_of(Arena& arena, const List& items, const Value* path, const Value* case_sensitive) {
  List keys(arena, items.size());
  for (const Value& item : items) {
    const Value key = follow(arena, item, path);
    const bool folds = key.is<Str>() && !is_set(case_sensitive);
    keys.push(arena, folds ? change_case(arena, key.as<Str>(), Case::kLower) : key);
  }
  return keys;
}

List sorted(Arena& arena, const List& items, const List& keys, bool reverse) {
  std::vector<size_t> order(items.size());
  for (size_t i = 0; i < order.size(); ++i) order[i] = i;
  std::ranges::stable_sort(order, [&](size_t a, size_t b) {
    if (reverse) std::swap(a, b);
    return !equal(arena, keys[a], keys[b]) && std::is_lt(compare(arena, keys[a], keys[b]));
  });
  List result(arena, items.size());
  for (const size_t index : order) result.push(arena, items[index]);
  return result;
}

Value sort(const Call& call) {
  const auto [reverse, case_sensitive, path] = call.bind({"reverse", "case_sensitive", "attribute"});
  if (path && path->is<Str>() && contains(call.arena, *path, Str{","})) {
    fail("'sort' by several attributes is not supported");
  }
  const List items = items_of(call.arena, call.self);
  return sorted(call.arena, items, keys_of(call.arena, items, path, case_sensitive), is_set(reverse));
}

Value dictsort(const Call& call) {
  const auto [case_sensitive, by_value, reverse] = call.bind({"case_sensitive", "by", "reverse"});
  const std::string_view by = by_value ? expect_string(*by_value).text : "key";
  if (by != "key" && by != "value") fail("expected 'key' or 'value', found '{}'", by);
  if (!call.self.is<Dict>()) fail_expected("a dict", call.self);
  const List items = call.self.as<Dict>().view(call.arena, List::Type::kItems);
  const Value position = integer(by == "key" ? 0 : 1);
  return sorted(call.arena, items, keys_of(call.arena, items, &position, case_sensitive), is_set(reverse));
}

Value unique(const Call& call) {
  const auto [case_sensitive, path] = call.bind({"case_sensitive", "attribute"});
  const List items = items_of(call.arena, call.self);
  const List keys = keys_of(call.arena, items, path, case_sensitive);
  Dict firsts;
  for (size_t i = 0; i < items.size(); ++i) {
    if (!contains(call.arena, firsts, keys[i])) firsts.add(call.arena, keys[i], items[i]);
  }
  return generator(call.arena, firsts.view(call.arena, List::Type::kValues));
}

template <Operator kBeats>
Value extreme(const Call& call) {
  const auto [case_sensitive, path] = call.bind({"case_sensitive", "attribute"});
  const List items = items_of(call.arena, call.self);
  const List keys = keys_of(call.arena, items, path, case_sensitive);
  size_t best = 0;
  for (size_t i = 1; i < items.size(); ++i) {
    if (is_true(operate(call.arena, kBeats, keys[i], keys[best]))) best = i;
  }
  return items.empty() ? Undefined{} : items[best];
}

Value sum(const Call& call) {
  const auto [path, start] = call.bind({"attribute", "start"});
  Value total = start ? *start : integer(0);
  for (const Value& item : items_of(call.arena, call.self)) {
    total = operate(call.arena, Operator::kAdd, total, follow(call.arena, item, path));
    // Python's result depends on its version: from 3.12 it compensates for rounding.
    if (total.is<double>()) fail("'sum' of floats is not supported");
  }
  return total;
}

Value join(const Call& call) {
  const auto [separator_value, path] = call.bind({"d", "attribute"});
  const Str separator = separator_value ? to_str(call.arena, *separator_value) : Str{};
  const List items = items_of(call.arena, call.self);
  Writer out(call.arena);
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) out.add(separator);
    out.add(to_str(call.arena, follow(call.arena, items[i], path)));
  }
  return out.str();
}

Value first(const Call& call) {
  const List items = items_of(call.arena, call.alone());
  if (items.empty()) return Undefined{};
  if (call.self.is<Generator*>()) call.self.as<Generator*>()->next -= items.size() - 1;
  return items[0];
}

Value last(const Call& call) {
  if (call.alone().is<Generator*>()) fail_expected("a sequence", call.self);
  const List items = items_of(call.arena, call.self);
  return items.empty() ? Undefined{} : items[items.size() - 1];
}

Value reverse(const Call& call) {
  const Value sequence = call.alone().is<Str>() ? call.self : items_of(call.arena, call.self);
  const Value reversed = get_slice(call.arena, sequence, None{}, None{}, int64_t{-1});
  return call.self.is<Str>() || call.self.is<Generator*>() ? reversed
                                                           : generator(call.arena, reversed.as<List>());
}

Value items(const Call& call) {
  if (call.alone().is<Undefined>()) return generator(call.arena, {});
  if (!call.self.is<Dict>()) fail_expected("a dict", call.self);
  return generator(call.arena, call.self.as<Dict>().view(call.arena, List::Type::kItems));
}

// The call that `map` or `select` makes for each item: named by one argument, and given those after it.
Call inner_call(const Call& call, size_t name_index) {
  Call inner{call.arena, expect_string(call.positional[name_index]).text, {}, {}, call.keywords};
  for (size_t i = name_index + 1; i < call.positional.size(); ++i) {
    inner.positional.push(call.arena, call.positional[i]);
  }
  return inner;
}

Value map(const Call& call) {
  const Arena::Level level(call.arena);
  List results;
  if (!is_true(call.self)) return generator(call.arena, results);
  const List sources = items_of(call.arena, call.self);
  if (call.positional.empty()) {
    const auto [path, fallback] = call.bind({"attribute", "default"}, 1);
    for (const Value& item : sources) results.push(call.arena, follow(call.arena, item, path, fallback));
    return generator(call.arena, results);
  }
  Call inner = inner_call(call, 0);
  const Builtin filter = find_filter(inner.name);
  if (!filter) fail("the filter '{}' is not supported", inner.name);
  for (const Value& item : sources) {
    inner.self = item;
    results.push(call.arena, filter(inner));
  }
  return generator(call.arena, results);
}

template <bool kKeep, bool kByAttribute>
Value select(const Call& call) {
  List results;
  if (!is_true(call.self)) return generator(call.arena, results);
  if (kByAttribute && call.positional.empty()) fail("'{}' needs the name of an attribute", call.name);
  const size_t name_index = kByAttribute ? 1 : 0;
  const bool has_test = call.positional.size() > name_index;
  Call inner = has_test ? inner_call(call, name_index) : Call{call.arena, call.name, {}, {}, call.keywords};
  const Builtin test = has_test ? find_test(inner.name) : nullptr;
  if (has_test && !test) fail("the test '{}' is not supported", inner.name);
  for (const Value& item : items_of(call.arena, call.self)) {
    inner.self = follow(call.arena, item, kByAttribute ? &call.positional[0] : nullptr);
    if (is_true(test ? test(inner) : inner.alone()) == kKeep) results.push(call.arena, item);
  }
  return generator(call.arena, results);
}

constexpr NamedBuiltin kListFilters[] = {
    {"dictsort", dictsort},
    {"first", first},
    {"items", items},
    {"join", join},
    {"last", last},
    {"list", [](const Call& call) -> Value { return items_of(call.arena, call.alone()); }},
    {"map", map},
    {"max", extreme<Operator::kGreater>},
    {"min", extreme<Operator::kLess>},
    {"reject", select<false, false>},
    {"rejectattr", select<false, true>},
    {"reverse", reverse},
    {"select", select<true, false>},
    {"selectattr", select<true, true>},
    {"sort", sort},
    {"sum", sum},
    {"unique", unique},
};

}  // namespace

Builtin find_list_filter(std::string_view name) { return find_builtin(kListFilters, name); }

}  // namespace temper::jinja
