// Filters on strings, numbers and single values.
#include <cerrno>
#include <cmath>
#include <cstdlib>

#include "text/jinja/builtins.h"

namespace temper::jinja {
namespace {

Value default_value(const Call& call) {
  const auto [fallback, boolean] = call.bind({"default_value", "boolean"});
  if (is_set(boolean) ? is_true(call.self) : !call.self.is<Undefined>()) return call.self;
  return fallback ? *fallback : Str{};
}

Value escape(const Call& call) { return escape_html(call.arena, to_str(call.arena, call.alone())); }
Value length(const Call& call) { return integer(length_of(call.arena, call.alone())); }

Value safe(const Call& call) {
  Str text = to_str(call.arena, call.alone());
  text.markup = true;
  return text;
}

Value format(const Call& call) {
  if (call.keywords.size() > 0) fail("'format' with named arguments is not supported");
  return format_percent(call.arena, to_str(call.arena, call.self), call.positional);
}

Value replace_filter(const Call& call) {
  const auto [old, with, count] = call.bind({"old", "new", "count"}, 2);
  Arena& arena = call.arena;
  return replace(arena, to_str(arena, call.self), to_str(arena, *old), to_str(arena, *with),
                 is_given(count) ? expect_integer(*count) : -1);
}

// A string as it is, or a count of spaces.
Str indentation(Arena& arena, const Value& width) {
  return width.is<Str>() ? width.as<Str>() : Writer(arena).repeat({" "}, expect_integer(width)).str();
}

Value indent(const Call& call) {
  const auto [width, first, blank] = call.bind({"width", "first", "blank"});
  const Str& text = expect_string(call.self);
  const Str prefix = width ? indentation(call.arena, *width) : Str{"    "};
  const List lines = split_lines(call.arena, Writer(call.arena).add(text).add("\n").str(), false);
  Writer out(call.arena);
  for (size_t i = 0; i < lines.size(); ++i) {
    const Str& line = lines[i].as<Str>();
    if (i > 0) out.add("\n");
    if (i == 0 ? is_set(first) : is_set(blank) || !line.empty()) out.add(prefix);
    out.add(line);
  }
  return out.str(text.markup);
}

// Transformers replaces Jinja's filter with json.dumps().
Value tojson(const Call& call) {
  const auto [ensure_ascii, width, separators, sort_keys] =
      call.bind({"ensure_ascii", "indent", "separators", "sort_keys"});
  JsonStyle style{.ensure_ascii = is_set(ensure_ascii),
                  .sort_keys = is_set(sort_keys),
                  .item_separator = {is_given(width) ? "," : ", "},
                  .key_separator = {": "}};
  if (is_given(width)) style.indent = indentation(call.arena, *width);
  if (is_given(separators)) {
    const List pair = items_of(call.arena, *separators);
    if (pair.size() != 2) fail("expected 2 separators, found {}", pair.size());
    style.item_separator = expect_string(pair[0]);
    style.key_separator = expect_string(pair[1]);
  }
  return to_json(call.arena, call.self, style);
}

// What Python's float() would parse, in the spelling of strtod(). Empty where only strtod() would.
std::string numeral_of(Arena& arena, const Str& source) {
  const std::string_view text = strip(arena, source, nullptr, Sides::kBoth).text;
  arena.step(text.size());
  const auto digit_at = [&](size_t at) { return at < text.size() && text[at] >= '0' && text[at] <= '9'; };
  std::string numeral;
  for (size_t at = 0; at < text.size(); at += char_at(text, at).size) {
    const int32_t code = char_at(text, at).code;
    if (code > '~' && is_decimal(code)) fail("converting digits outside ASCII is not supported");
    if (code <= ' ' || code > '~' || code == 'x' || code == 'X' || code == '(') return "";
    if (code != '_' || at == 0 || !digit_at(at - 1) || !digit_at(at + 1)) numeral += text[at];
  }
  return numeral;
}

std::optional<double> to_float(Arena& arena, const Value& value) {
  if (value.is_number() || value.is<Undefined>()) return expect_number(value);
  const std::string numeral = value.is<Str>() ? numeral_of(arena, value.as<Str>()) : "";
  char* end = nullptr;
  const double number = std::strtod(numeral.c_str(), &end);
  return numeral.empty() || *end != '\0' ? std::nullopt : std::optional(number);
}

Value float_filter(const Call& call) {
  const auto [fallback] = call.bind({"default"});
  if (const std::optional<double> number = to_float(call.arena, call.self)) return *number;
  return fallback ? *fallback : 0.0;
}

Value int_filter(const Call& call) {
  const auto [fallback, base] = call.bind({"default", "base"});
  if (base && expect_integer(*base) != 10) fail("'int' with a base other than 10 is not supported");
  if (call.self.is_integer()) return expect_integer(call.self);
  if (const auto* text = call.self.get<Str>()) {
    const std::string numeral = numeral_of(call.arena, *text);
    char* end = nullptr;
    errno = 0;
    const int64_t number = std::strtoll(numeral.c_str(), &end, 10);
    if (!numeral.empty() && *end == '\0' && errno == 0) return number;
  }
  const std::optional<double> number = to_float(call.arena, call.self);
  if (!number || !std::isfinite(*number)) return fallback ? *fallback : integer(0);
  if (std::abs(*number) >= 0x1p63) fail("integers beyond 64 bits are not supported");
  return static_cast<int64_t>(*number);
}

Value absolute(const Call& call) {
  if (!call.alone().is_integer()) return std::abs(expect_number(call.self));
  return expect_integer(call.self) < 0 ? negate(call.self) : expect_integer(call.self);
}

Value round_filter(const Call& call) {
  const auto [precision, method_value] = call.bind({"precision", "method"});
  const int64_t digits = precision ? expect_integer(*precision) : 0;
  if (digits < 0 || digits > 20) fail("'round' to {} digits is not supported", digits);
  const std::string_view method = method_value ? expect_string(*method_value).text : "common";
  const double number = expect_number(call.self);
  call.arena.step(100);
  if (method == "common") {  // printing rounds the exact binary value, ties to even, as Python does
    if (call.self.is_integer()) return expect_integer(call.self);
    return std::strtod(fmt::format("{:.{}f}", number, digits).c_str(), nullptr);
  }
  if (method != "ceil" && method != "floor") fail("expected 'common', 'ceil' or 'floor', found '{}'", method);
  const double scale = std::pow(10.0, digits);
  const double whole = method == "ceil" ? std::ceil(number * scale) : std::floor(number * scale);
  return whole == 0 ? 0.0 : whole / scale;  // Python passes through an integer, which has no -0
}

constexpr NamedBuiltin kFilters[] = {
    {"abs", absolute},
    {"capitalize", in_case<Case::kCapitalize>},
    {"count", length},
    {"d", default_value},
    {"default", default_value},
    {"e", escape},
    {"escape", escape},
    {"float", float_filter},
    {"format", format},
    {"indent", indent},
    {"int", int_filter},
    {"length", length},
    {"lower", in_case<Case::kLower>},
    {"replace", replace_filter},
    {"round", round_filter},
    {"safe", safe},
    {"string", [](const Call& call) -> Value { return to_str(call.arena, call.alone()); }},
    {"title", in_case<Case::kWords>},
    {"tojson", tojson},
    {"trim", strip_text<Sides::kBoth>},
    {"upper", in_case<Case::kUpper>},
};

}  // namespace

Builtin find_filter(std::string_view name) {
  const Builtin filter = find_builtin(kFilters, name);
  return filter ? filter : find_list_filter(name);
}

}  // namespace temper::jinja
