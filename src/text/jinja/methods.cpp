// Methods of strings, dicts, lists and loops.
#include "text/jinja/builtins.h"

namespace temper::jinja {
namespace {

const Str& text_of(const Call& call) { return call.self.as<Str>(); }

// For methods that would escape their arguments as HTML.
const Str& plain_text_of(const Call& call) {
  if (text_of(call).markup) fail("'{}' on a string marked safe is not supported", call.name);
  return text_of(call);
}

// The offset and size of the first or last white space character; the offset may be kNotFound.
std::pair<size_t, size_t> find_gap(Arena& arena, std::string_view text, bool from_end) {
  for (size_t seen = 0; seen < text.size();) {
    const Char c = from_end ? char_before(text, text.size() - seen) : char_at(text, seen);
    arena.scan(c.size);
    if (is_space(c.code)) return {from_end ? text.size() - seen - c.size : seen, c.size};
    seen += c.size;
  }
  return {kNotFound, 0};
}

template <bool kFromEnd>
Value split(const Call& call) {
  const auto [separator, limit_value] = call.bind({"sep", "maxsplit"});
  Arena& arena = call.arena;
  const bool on_spaces = !is_given(separator);
  const std::string_view mark = on_spaces ? " " : expect_string(*separator).text;
  if (mark.empty()) fail("cannot split on an empty separator");
  const int64_t limit = limit_value ? expect_integer(*limit_value) : -1;
  List parts;
  Str rest = text_of(call);
  while (true) {
    if (on_spaces) rest = strip(arena, rest, nullptr, kFromEnd ? Sides::kRight : Sides::kLeft);
    if (static_cast<int64_t>(parts.size()) == limit) break;
    const auto [at, size] = on_spaces ? find_gap(arena, rest.text, kFromEnd)
                                      : std::pair(kFromEnd ? find_last(arena, rest.text, mark)
                                                           : find_first(arena, rest.text, mark),
                                                  mark.size());
    if (at == kNotFound) break;
    parts.push(arena, kFromEnd ? rest.sub(at + size) : rest.sub(0, at));
    rest = kFromEnd ? rest.sub(0, at) : rest.sub(at + size);
  }
  if (!on_spaces || !rest.empty()) parts.push(arena, rest);
  if (kFromEnd) std::reverse(parts.begin(), parts.end());
  return parts;
}

template <bool kFromEnd>
Value partition(const Call& call) {
  const std::string_view mark = expect_string(*call.bind({"sep"}, 1)[0]).text;
  if (mark.empty()) fail("cannot split on an empty separator");
  const Str& text = text_of(call);
  size_t at = kFromEnd ? find_last(call.arena, text.text, mark) : find_first(call.arena, text.text, mark);
  const size_t size = at == kNotFound ? 0 : mark.size();
  if (at == kNotFound) at = kFromEnd ? 0 : text.size();
  return make_tuple(call.arena, {text.sub(0, at), text.sub(at, size), text.sub(at + size)});
}

// For methods with the parameters (sub, start, end).
struct Search {
  Value target;
  Str window;
  bool possible;  // false where `start` lies beyond `end`, so that not even an empty string is found
};

Search bind_search(const Call& call) {
  const auto [target, start, end] = call.bind({"sub", "start", "end"}, 1);
  if (!start && !end) return {*target, text_of(call), true};
  const Value to = end ? *end : None{};
  const Value from = is_given(start) ? *start : integer(0);
  const auto chars_before = [&](const Value& bound) {
    return static_cast<int64_t>(
        length_of(call.arena, get_slice(call.arena, call.self, None{}, bound, None{})));
  };
  return {*target, get_slice(call.arena, call.self, from, to, None{}).as<Str>(),
          std::max(expect_integer(from), chars_before(from)) <= chars_before(to)};
}

template <bool kAtEnd>
bool has_affix(Arena& arena, const Str& text, const Value& affix_value) {
  const std::string_view affix = expect_string(affix_value).text;
  arena.scan(affix.size());
  return kAtEnd ? text.text.ends_with(affix) : text.text.starts_with(affix);
}

template <bool kAtEnd>
Value affix_test(const Call& call) {
  const Search search = bind_search(call);
  const auto matches = [&](const Value& affix) {
    return has_affix<kAtEnd>(call.arena, search.window, affix) && search.possible;
  };
  const List* choices = search.target.get<List>();
  if (!choices || choices->type() != List::Type::kTuple) return matches(search.target);
  return std::any_of(choices->begin(), choices->end(), matches);
}

template <bool kAtEnd>
Value remove_affix(const Call& call) {
  const Value& affix = *call.bind({"affix"}, 1)[0];
  const Str& text = text_of(call);
  const size_t size = has_affix<kAtEnd>(call.arena, text, affix) ? affix.as<Str>().size() : 0;
  return kAtEnd ? text.sub(0, text.size() - size) : text.sub(size);
}

template <bool kFromEnd, bool kMustExist>
Value find(const Call& call) {
  const Search search = bind_search(call);
  const std::string_view part = expect_string(search.target).text;
  const std::string_view window = search.window.text;
  const size_t at = kFromEnd ? find_last(call.arena, window, part) : find_first(call.arena, window, part);
  if (at == kNotFound || !search.possible) {
    if (kMustExist) fail("'{}' did not find '{}'", call.name, part);
    return int64_t{-1};
  }
  const Str& text = text_of(call);
  return integer(length_of(call.arena, text.sub(0, window.data() - text.text.data() + at)));
}

Value count_parts(const Call& call) {
  const Search search = bind_search(call);
  const std::string_view part = expect_string(search.target).text;
  if (part.empty()) return integer(search.possible ? length_of(call.arena, search.window) + 1 : 0);
  size_t count = 0;
  for (size_t at = 0; (at = find_first(call.arena, search.window.text, part, at)) != kNotFound; ++count) {
    at += part.size();
  }
  return integer(count);
}

Value replace_method(const Call& call) {
  const auto [old, with, count] = call.bind({"old", "new", "count"}, 2);
  return replace(call.arena, plain_text_of(call), expect_string(*old), expect_string(*with),
                 count ? expect_integer(*count) : -1);
}

Value join_with(const Call& call) {
  const List items = items_of(call.arena, *call.bind({"iterable"}, 1)[0]);
  call.arena.step(items.size());
  const Str& separator = plain_text_of(call);
  Writer out(call.arena);
  for (size_t i = 0; i < items.size(); ++i) out.add(i > 0 ? separator : Str{}).add(expect_string(items[i]));
  return out.str();
}

template <class Predicate>
bool any_char(const Call& call, const Predicate& predicate) {
  const std::string_view text = call.alone().as<Str>().text;
  call.arena.step(text.size());
  for (size_t at = 0; at < text.size(); at += char_at(text, at).size) {
    if (predicate(char_at(text, at).code)) return true;
  }
  return false;
}

template <bool (*kPredicate)(int32_t)>
Value all_chars(const Call& call) {
  return !any_char(call, [](int32_t code) { return !kPredicate(code); }) && !text_of(call).empty();
}

template <bool (*kHasCase)(int32_t)>
Value is_in_case(const Call& call) {
  return any_char(call, is_cased) &&
         !any_char(call, [](int32_t code) { return is_cased(code) && !kHasCase(code); });
}

Value dict_get(const Call& call) {
  const auto [key, fallback] = call.bind({"key", "default"}, 1);
  expect_hashable(*key);
  if (const Value* value = call.self.as<Dict>().find(call.arena, *key)) return *value;
  return fallback ? *fallback : None{};
}

template <List::Type kType>
Value dict_view(const Call& call) {
  return call.alone().as<Dict>().view(call.arena, kType);
}

Value copy(const Call& call) { return call.alone(); }

Value list_count(const Call& call) {
  const Value& wanted = *call.bind({"value"}, 1)[0];
  size_t count = 0;
  for (const Value& item : call.self.as<List>()) count += equal(call.arena, item, wanted) ? 1 : 0;
  return integer(count);
}

Value list_index(const Call& call) {
  const Value& wanted = *call.bind({"value"}, 1)[0];
  const List& list = call.self.as<List>();
  for (size_t i = 0; i < list.size(); ++i) {
    if (equal(call.arena, list[i], wanted)) return integer(i);
  }
  fail("'index' did not find the value in the list");
}

Value loop_cycle(const Call& call) {
  if (call.positional.empty()) fail("'cycle' needs at least one argument");
  return call.positional[call.self.as<Loop*>()->index % call.positional.size()];
}

Value loop_changed(const Call& call) {
  const std::optional<List> before = std::exchange(call.self.as<Loop*>()->last_changed, call.positional);
  return !before || !equal(call.arena, *before, call.positional);
}

// Python's other methods are listed too, since `value.title is defined` can see them.
constexpr NamedBuiltin kStringMethods[] = {
    {"strip", strip_text<Sides::kBoth>},
    {"lstrip", strip_text<Sides::kLeft>},
    {"rstrip", strip_text<Sides::kRight>},
    {"split", split<false>},
    {"rsplit", split<true>},
    {"splitlines",
     [](const Call& call) -> Value {
       return split_lines(call.arena, text_of(call), is_set(call.bind({"keepends"})[0]));
     }},
    {"partition", partition<false>},
    {"rpartition", partition<true>},
    {"startswith", affix_test<false>},
    {"endswith", affix_test<true>},
    {"removeprefix", remove_affix<false>},
    {"removesuffix", remove_affix<true>},
    {"find", find<false, false>},
    {"rfind", find<true, false>},
    {"index", find<false, true>},
    {"rindex", find<true, true>},
    {"count", count_parts},
    {"replace", replace_method},
    {"join", join_with},
    {"format",
     [](const Call& call) -> Value {
       return format_braces(call.arena, text_of(call), call.positional, call.keywords);
     }},
    {"lower", in_case<Case::kLower>},
    {"upper", in_case<Case::kUpper>},
    {"capitalize", in_case<Case::kCapitalize>},
    {"title", in_case<Case::kTitle>},
    {"isspace", all_chars<is_space>},
    {"isalpha", all_chars<is_letter>},
    {"isdecimal", all_chars<is_decimal>},
    {"isdigit", all_chars<is_digit>},
    {"islower", is_in_case<is_lower>},
    {"isupper", is_in_case<is_upper>},
    // clang-format off
    {"casefold"}, {"center"}, {"encode"}, {"expandtabs"}, {"format_map"}, {"isalnum"}, {"isascii"},
    {"isidentifier"}, {"isnumeric"}, {"isprintable"}, {"istitle"}, {"ljust"}, {"maketrans"}, {"rjust"},
    {"swapcase"}, {"translate"}, {"zfill"},
    // clang-format on
};

constexpr NamedBuiltin kDictMethods[] = {
    {"get", dict_get},
    {"items", dict_view<List::Type::kItems>},
    {"keys", dict_view<List::Type::kKeys>},
    {"values", dict_view<List::Type::kValues>},
    {"copy", copy},
    {"fromkeys"},
};
constexpr NamedBuiltin kListMethods[] = {{"count", list_count}, {"index", list_index}, {"copy", copy}};
constexpr NamedBuiltin kLoopMethods[] = {{"cycle", loop_cycle}, {"changed", loop_changed}};

std::span<const NamedBuiltin> methods_of(const Value& object) {
  if (object.is<Dict>()) return kDictMethods;
  if (object.is<Str>()) return kStringMethods;
  if (object.is<List>() && !object.as<List>().is_view()) return kListMethods;
  if (object.is<Loop*>()) return kLoopMethods;
  return {};
}

// Jinja's sandbox makes these undefined.
bool is_mutating_method(const Value& object, std::string_view name) {
  const auto is_one_of = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::find(names, name) != names.end();
  };
  if (object.is<Dict>()) return is_one_of({"clear", "pop", "popitem", "setdefault", "update"});
  return object.is<List>() &&
         is_one_of({"append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"});
}

}  // namespace

std::optional<Value> find_method(Arena& arena, const Value& object, std::string_view name) {
  for (const NamedBuiltin& method : methods_of(object)) {
    if (method.name == name) return Function{method.name, method.run, arena.make(object)};
  }
  if (is_mutating_method(object, name)) return Undefined{name, true};
  return std::nullopt;
}

List split_lines(Arena& arena, Str text, bool keep_ends) {
  arena.step(text.size() / 4);
  List lines;
  for (size_t at = 0; at < text.size();) {
    const Char c = char_at(text.text, at);
    const size_t end = at + (text.text.substr(at).starts_with("\r\n") ? 2 : c.size);
    if (is_line_break(c.code)) {
      lines.push(arena, text.sub(0, keep_ends ? end : at));
      text = text.sub(end);
    }
    at = is_line_break(c.code) ? 0 : end;
  }
  if (!text.empty()) lines.push(arena, text);
  return lines;
}

}  // namespace temper::jinja
