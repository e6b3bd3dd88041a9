#include "text/chat/call_notations.h"

#include <algorithm>
#include <cctype>
#include <set>
#include <vector>

#include "base/error.h"
#include "base/strings.h"
#include "text/chat/rendering.h"
#include "text/files/loose_json.h"

namespace temper {
namespace {

// Keys, and their values as they are written.
using Members = std::vector<std::pair<std::string, std::string>>;

void skip_blanks(std::string_view& text) {
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
}

std::string_view take_bytes(std::string_view& text, size_t count) {
  const std::string_view taken = text.substr(0, count);
  text.remove_prefix(taken.size());
  return taken;
}

// Leaves the text as it is unless all of the part is there.
bool take_if_there(std::string_view& text, std::string_view part) {
  std::string_view rest = text;
  if (take_part(rest, part) != PartMatch::kWhole) return false;
  text = rest;
  return true;
}

std::optional<Json> parsed_value(std::string_view json) {
  try {
    return parse_json(json, "a call");
  } catch (const Error&) {
    return std::nullopt;
  }
}

// The values are JSON.
std::optional<std::string> object_of(const Members& members) {
  std::string object;
  for (const auto& [key, value] : members) object += (object.empty() ? "" : ",") + to_text(key) + ":" + value;
  object = "{" + object + "}";
  return parsed_value(object) ? std::optional(object) : std::nullopt;
}

// Of {"key": value, ...}, or of (key=value, ...).
std::optional<Members> take_members(std::string_view& text, bool in_python) {
  if (!take_if_there(text, in_python ? "(" : "{")) return std::nullopt;
  Members members;
  while (!take_if_there(text, in_python ? ")" : "}")) {
    const std::string_view key =
        trim_blanks(take_bytes(text, text.find_first_of(in_python ? "=,()'\"" : ":")));
    if (key.empty() || !take_if_there(text, in_python ? "=" : ":")) return std::nullopt;
    members.emplace_back(key, trim_blanks(take_bytes(text, ValueScanner(in_python).scan(text))));
    if (!take_if_there(text, ",") && !trim_blanks(text).starts_with(in_python ? ')' : '}'))
      return std::nullopt;
  }
  return members;
}

std::optional<ToolCall> take_call_object(std::string_view& text, const OfferedTools& tools) {
  std::optional<Members> members = take_members(text, false);
  if (!members) return std::nullopt;
  std::optional<Json> name;
  std::optional<std::string> arguments;
  for (const auto& [key, value] : *members) {
    std::string_view written = value;
    if (key == "\"name\"") {
      name = parsed_value(value);
    } else if (key == "\"arguments\"" || key == "\"parameters\"") {
      arguments = take_json_object(written);
    } else if (key != "\"id\"" && key != "\"type\"") {
      return std::nullopt;  // a tool's definition, say
    }
  }
  if (!name || !name->is_string() || !tools.contains(name->get<std::string>()) || !arguments)
    return std::nullopt;
  return ToolCall{name->get<std::string>(), std::move(*arguments)};
}

std::optional<std::string> take_python_arguments(std::string_view& text) {
  std::optional<Members> members = take_members(text, true);
  if (!members) return std::nullopt;
  for (auto& [key, value] : *members) value = strict_json(value);
  return object_of(*members);
}

// Keys are bare, and a string is all that stands between two `quote`s.
std::optional<std::string> take_quote_token_arguments(std::string_view& text, std::string_view quote) {
  skip_blanks(text);
  if (!text.starts_with('{')) return std::nullopt;
  std::string json, brackets;
  bool before_key = false;
  do {
    skip_blanks(text);
    if (text.empty()) return std::nullopt;
    const char c = text.front();
    if (text.starts_with(quote)) {
      const size_t end = text.find(quote, quote.size());
      if (end == std::string_view::npos) return std::nullopt;
      json += to_text(without_tokens(take_bytes(text, end).substr(quote.size())));
      text.remove_prefix(quote.size());
    } else if (before_key && c != '}') {
      json += to_text(trim_blanks(take_bytes(text, text.find_first_of(":{}"))));
    } else {
      if (c == '{' || c == '[') brackets += c;
      if (c == '}' || c == ']') brackets.pop_back();
      json += take_bytes(text, 1);
    }
    before_key = json.back() == '{' || (json.back() == ',' && brackets.ends_with('{'));
  } while (!brackets.empty());
  json = strict_json(json);  // the first template wrote None
  return parsed_value(json) ? std::optional(json) : std::nullopt;
}

std::string schema_type_of(const Json& value) {
  return value.is_number_integer() ? "integer" : value.type_name();
}

void collect_types(const Json& schema, std::set<std::string>& types) {
  if (!schema.is_object()) return;
  for (const Json& type : schema.value("type", Json())) {  // a lone string is a list of itself
    if (type.is_string()) types.insert(ascii_lower(type.get<std::string>()));
  }
  for (const char* key : {"enum", "const"}) {
    for (const Json& value : schema.value(key, Json())) types.insert(schema_type_of(value));
  }
  for (const char* key : {"anyOf", "oneOf", "allOf"}) {
    for (const Json& other : schema.value(key, Json())) collect_types(other, types);
  }
  if (!types.empty() && schema.value("nullable", Json()) == true) types.insert("null");
}

// Tags do not show whether 12 is a number or a string. Without a type, a value is what it looks like.
std::string typed_json(const std::string& written, const Json& schema) {
  std::set<std::string> types;
  collect_types(schema, types);
  const bool may_be_string = types.empty() || types.contains("string");
  const bool is_word = written == "True" || written == "False" || written == "None";
  const std::string json(trim_blanks(may_be_string && !is_word ? written : strict_json(written)));
  const std::optional<Json> value = parsed_value(json);
  if (!value || value->is_string()) return to_text(written);
  const bool fits = types.contains(schema_type_of(*value)) || types.contains(value->type_name());
  return fits || !types.contains("string") ? json : to_text(written);
}

// A value may spell its closing tag, unless the next argument or the call's end follows that.
std::optional<std::string> take_tagged_value(std::string_view& text, const CallSyntax& syntax) {
  const std::string_view tag = trim_blanks(syntax.value_close);
  for (size_t at = 0; (at = text.find(tag, at)) != std::string_view::npos; ++at) {
    const auto is_next = [&](std::string_view part) {
      std::string_view rest = text.substr(at + tag.size());
      return take_if_there(rest, part);
    };
    if (!is_next(syntax.key_open) && !is_next(syntax.close) && !(syntax.between && is_next(*syntax.between)))
      continue;
    std::string_view value = take_bytes(text, at);
    text.remove_prefix(tag.size());
    // Only the white space that the template puts around a value is not the value's own.
    const std::string before = syntax.key_close.substr(syntax.key_close.find_last_not_of(kBlanks) + 1);
    const std::string after = syntax.value_close.substr(0, syntax.value_close.find_first_not_of(kBlanks));
    if (value.starts_with(before)) value.remove_prefix(before.size());
    if (value.ends_with(after)) value.remove_suffix(after.size());
    return without_tokens(value);
  }
  return std::nullopt;
}

std::optional<std::string> take_tagged_arguments(std::string_view& text, const CallSyntax& syntax,
                                                 const Json& properties) {
  Members members;
  while (take_if_there(text, syntax.key_open)) {
    const std::string key(trim_blanks(take_bytes(text, text.find(trim_blanks(syntax.key_close).front()))));
    if (key.empty() || contains(key, "\n") || !take_if_there(text, syntax.key_close)) return std::nullopt;
    const std::optional<std::string> value = take_tagged_value(text, syntax);
    if (!value) return std::nullopt;
    members.emplace_back(key, typed_json(*value, properties.value(key, Json())));
  }
  return object_of(members);
}

}  // namespace

OfferedTools offered_tools(const Json& tools) {
  const auto member = [](const Json& object, const char* key) {
    return object.contains(key) && object[key].is_object() ? object[key] : Json::object();
  };
  OfferedTools offered;
  for (const Json& tool : tools) {
    const Json& function = tool.contains("function") ? tool["function"] : tool;
    if (function.contains("name") && function["name"].is_string())
      offered[function["name"].get<std::string>()] = member(member(function, "parameters"), "properties");
  }
  return offered;
}

PartMatch take_part(std::string_view& text, std::string_view part) {
  for (const char wanted : part) {
    if (kBlanks.find(wanted) != std::string_view::npos) continue;
    skip_blanks(text);
    if (text.empty()) return PartMatch::kSoFar;
    if (text[0] == wanted) {
      text.remove_prefix(1);
    } else if (wanted == kAnyId) {
      while (!text.empty() && (std::isalnum(static_cast<unsigned char>(text[0])) != 0 || text[0] == '_'))
        text.remove_prefix(1);
    } else {
      return PartMatch::kNo;
    }
  }
  return PartMatch::kWhole;
}

std::optional<std::string> take_json_object(std::string_view& text) {
  skip_blanks(text);
  if (!text.starts_with('{')) return std::nullopt;
  const std::string_view object = take_bytes(text, ValueScanner().scan(text));
  return parsed_value(object) ? std::optional(std::string(object)) : std::nullopt;
}

std::optional<ToolCall> take_call(std::string_view& text, const CallSyntax& syntax,
                                  const OfferedTools& tools) {
  using enum CallSyntax::Notation;
  if (syntax.notation == kObject) return take_call_object(text, tools);
  skip_blanks(text);
  // Of two names that start alike, the longer comes first.
  const auto tool =
      std::ranges::find_if(tools, [&](const auto& each) { return text.starts_with(each.first); });
  if (tool == tools.end()) return std::nullopt;
  text.remove_prefix(tool->first.size());
  if (!take_if_there(text, syntax.middle)) return std::nullopt;
  std::optional<std::string> arguments = syntax.notation == kJson     ? take_json_object(text)
                                         : syntax.notation == kPython ? take_python_arguments(text)
                                         : syntax.notation == kTags
                                             ? take_tagged_arguments(text, syntax, tool->second)
                                             : take_quote_token_arguments(text, syntax.quote);
  if (!arguments) return std::nullopt;
  return ToolCall{tool->first, std::move(*arguments)};
}

}  // namespace temper
