// Values as text.
#include <array>
#include <cmath>

#include "text/jinja/value.h"

namespace temper::jinja {
namespace {

constexpr size_t kMaxFieldWidth = 999;

// fmt and Python agree on the shortest digits, and on when to use an exponent.
std::string float_text(double value) {
  if (std::isnan(value)) return "nan";
  const std::string text = fmt::format("{}", value);
  return text.find_first_of(".en") == kNotFound ? text + ".0" : text;
}

// `escape` gives the replacement of a character, or nothing to keep it.
template <class Escape>
void write_quoted(Writer& out, const Str& text, char quote, const Escape& escape) {
  out.add({&quote, 1});
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    const Char c = char_at(text.text, at);
    const bool is_plain = c.code >= ' ' && c.code <= '~' && c.code != quote && c.code != '\\';
    if (const std::string replacement = is_plain ? "" : escape(c.code); !replacement.empty()) {
      out.add(text.sub(done, at - done)).add(replacement, text.is_data(at));
      done = at + c.size;
    }
    at += c.size;
  }
  out.add(text.sub(done)).add({&quote, 1});
}

void write_string_repr(Writer& out, const Str& text) {
  const char quote = text.text.find('\'') != kNotFound && text.text.find('"') == kNotFound ? '"' : '\'';
  out.add(text.markup ? "Markup(" : "");
  write_quoted(out, text, quote, [&](int32_t code) -> std::string {
    if (code == quote || code == '\\') return "\\" + encode(code);
    if (const size_t at = std::u32string_view(U"\t\n\r").find(code); at != kNotFound)
      return {'\\', "tnr"[at]};
    if (is_printable(code)) return "";
    if (code < 0x100) return fmt::format("\\x{:02x}", code);
    return code < 0x10000 ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
  });
  out.add(text.markup ? ")" : "");
}

void write_repr(Writer& out, const Value& value);

void write_list_repr(Writer& out, const List& list) {
  constexpr std::array kOpenings = {"[", "(", "", "dict_keys([", "dict_values([", "dict_items(["};
  out.add(kOpenings.at(static_cast<size_t>(list.type())));
  for (size_t i = 0; i < list.size(); ++i) write_repr(out.add(i > 0 ? ", " : ""), list[i]);
  if (list.type() == List::Type::kTuple) {
    out.add(list.size() == 1 ? ",)" : ")");
  } else {
    out.add(list.is_view() ? "])" : "]");
  }
}

void write_repr(Writer& out, const Value& value) {
  const Arena::Level level(out.arena());
  if (const auto* text = value.get<Str>()) {
    write_string_repr(out, *text);
  } else if (const auto* list = value.get<List>(); list && list->type() != List::Type::kRange) {
    write_list_repr(out, *list);
  } else if (const auto* dict = value.get<Dict>()) {
    out.add("{");
    for (size_t i = 0; i < dict->size(); ++i) {
      write_repr(out.add(i > 0 ? ", " : ""), dict->key(i));
      write_repr(out.add(": "), dict->value(i));
    }
    out.add("}");
  } else if (value.is<Namespace*>()) {
    write_repr(out.add("<Namespace "), value.as<Namespace*>()->attributes);
    out.add(">");
  } else if (value.is<bool>()) {
    out.add(value.as<bool>() ? "True" : "False");
  } else if (value.is_number()) {
    out.add(value.is<double>() ? float_text(value.as<double>()) : std::to_string(value.as<int64_t>()));
  } else if (value.is<None>() || value.is<Undefined>()) {
    out.add(value.is<None>() ? "None" : "Undefined");
  } else {
    fail("printing {} is not supported", describe(value));
  }
}

class JsonWriter {
 public:
  JsonWriter(Writer& out, const JsonStyle& style) : out_(out), style_(style) {}

  void write(const Value& value, int depth) {
    const Arena::Level level(out_.arena());
    if (const auto* text = value.get<Str>()) {
      write_quoted(out_, *text, '"', [&](int32_t code) { return escape(code); });
    } else if (const auto* list = value.get<List>(); list && list->is_list_or_tuple()) {
      write_items("[]", *list, depth, [&](const Value& item) { write(item, depth + 1); });
    } else if (const auto* dict = value.get<Dict>()) {
      write_items("{}", entries_of(*dict), depth, [&](const Value& entry) {
        const Value& key = entry.as<List>()[0];
        write(key.is<Str>() ? key : Writer(out_.arena()).add(scalar_text(key)).str(), depth + 1);
        out_.add(style_.key_separator);
        write(entry.as<List>()[1], depth + 1);
      });
    } else {
      out_.add(scalar_text(value));
    }
  }

 private:
  static std::string scalar_text(const Value& value) {
    if (value.is<None>()) return "null";
    if (value.is<bool>()) return value.as<bool>() ? "true" : "false";
    if (value.is<int64_t>()) return std::to_string(value.as<int64_t>());
    if (!value.is<double>()) fail("cannot write {} as JSON", describe(value));
    const double number = value.as<double>();
    if (std::isinf(number)) return number > 0 ? "Infinity" : "-Infinity";
    return std::isnan(number) ? "NaN" : float_text(number);
  }

  std::string escape(int32_t code) const {
    const size_t at = std::u32string_view(U"\"\\\b\f\n\r\t").find(code);
    if (at != kNotFound) return {'\\', "\"\\bfnrt"[at]};
    if (code >= ' ' && !style_.ensure_ascii) return "";
    if (code < 0x10000) return fmt::format("\\u{:04x}", code);
    return fmt::format("\\u{:04x}\\u{:04x}", 0xd800 + ((code - 0x10000) >> 10), 0xdc00 + (code & 0x3ff));
  }

  List entries_of(const Dict& dict) const {
    const List entries = dict.view(out_.arena(), List::Type::kItems);
    if (style_.sort_keys) {
      std::ranges::stable_sort(
          entries, [&](const Value& a, const Value& b) { return std::is_lt(compare(out_.arena(), a, b)); });
    }
    return entries;
  }

  template <class WriteItem>
  void write_items(std::string_view brackets, const List& items, int depth, const WriteItem& write_item) {
    out_.add(brackets.substr(0, 1));
    for (size_t i = 0; i < items.size(); ++i) {
      if (i > 0) out_.add(style_.item_separator);
      if (style_.indent) out_.add("\n").repeat(*style_.indent, depth + 1);
      write_item(items[i]);
    }
    if (style_.indent && !items.empty()) out_.add("\n").repeat(*style_.indent, depth);
    out_.add(brackets.substr(1));
  }

  Writer& out_;
  const JsonStyle& style_;
};

// Consumes leading digits.
size_t take_number(std::string_view& text) {
  size_t number = 0;
  for (; !text.empty() && text[0] >= '0' && text[0] <= '9'; text.remove_prefix(1)) {
    number = 10 * number + (text[0] - '0');
    if (number > kMaxFieldWidth) fail("a number above {} in a format is not supported", kMaxFieldWidth);
  }
  return number;
}

// `field` is what follows a percent sign: s, r, or [0][width]d, or [0][width][.precision]f.
void write_percent_field(Writer& out, std::string_view field, const Value& value) {
  std::string_view type = field;
  const size_t width = take_number(type);
  const size_t zeros = field.starts_with('0') ? width : 0;
  size_t precision = 6;
  if (type.starts_with('.') && type.ends_with('f')) {
    type.remove_prefix(1);
    precision = take_number(type);
  }
  if (field == "s") {
    out.add(to_str(out.arena(), value));
  } else if (field == "r") {
    write_repr(out, value);
  } else if (type == "d" || type == "f") {
    const std::string number = type == "d"
                                   ? fmt::format("{:0{}}", expect_integer(value), zeros)
                                   : fmt::format("{:0{}.{}f}", expect_number(value), zeros, precision);
    out.add(fmt::format("{:>{}}", number, width));
  } else {
    fail("the format '%{}' is not supported", field);
  }
}

void start_format(Arena& arena, const Str& format) {
  if (format.markup) fail("a format marked safe is not supported");
  arena.step(format.size());
}

}  // namespace

Str to_str(Arena& arena, const Value& value) {
  if (const auto* text = value.get<Str>()) return *text;
  Writer out(arena);
  if (!value.is<Undefined>()) write_repr(out, value);
  return out.str();
}

Str to_json(Arena& arena, const Value& value, const JsonStyle& style) {
  Writer out(arena);
  JsonWriter(out, style).write(value, 0);
  return out.str();
}

Str format_percent(Arena& arena, const Str& format, const List& values) {
  start_format(arena, format);
  Writer out(arena);
  size_t used = 0;
  Str rest = format;
  for (size_t at = 0; (at = rest.text.find('%')) != kNotFound;) {
    const size_t last = rest.text.find_first_not_of("0123456789.-+ #", at + 1);
    if (last == kNotFound) fail("the format ends after a '%'");
    const std::string_view field = rest.text.substr(at + 1, last - at);
    out.add(rest.sub(0, field == "%" ? last : at));
    if (field != "%") {
      if (used == values.size()) fail("the format needs more than {} values", values.size());
      write_percent_field(out, field, values[used++]);
    }
    rest = rest.sub(last + 1);
  }
  if (used < values.size()) fail("the format uses {} of {} values", used, values.size());
  return out.add(rest).str();
}

Str format_braces(Arena& arena, const Str& format, const List& values, const Dict& named) {
  start_format(arena, format);
  Writer out(arena);
  size_t used = 0;
  Str rest = format;
  for (size_t at = 0; (at = rest.text.find_first_of("{}")) != kNotFound;) {
    if (at + 1 < rest.size() && rest.text[at + 1] == rest.text[at]) {
      out.add(rest.sub(0, at + 1));
      rest = rest.sub(at + 2);
      continue;
    }
    const size_t close = rest.text.find('}', at);
    if (close == at || close == kNotFound) fail("the format has a single '{}'", rest.text[at]);
    const Str field = rest.sub(at + 1, close - at - 1);
    if (field.text.find_first_of(":!.[{") != kNotFound)
      fail("the format '{{{}}}' is not supported", field.text);
    std::string_view name = field.text;
    const size_t index = name.empty() ? used++ : take_number(name);
    const Value* value = name.empty() && index < values.size() ? &values[index] : named.find(arena, field);
    if (!value) fail("the format has no value for '{{{}}}'", field.text);
    out.add(rest.sub(0, at)).add(to_str(arena, *value));
    rest = rest.sub(close + 1);
  }
  return out.add(rest).str();
}

}  // namespace temper::jinja
