#include "data/text/row_values.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/quote.h"
#include "base/strings.h"
#include "data/files/excerpt.h"
#include "data/files/json_text.h"

namespace temper {
namespace {

void collect_texts(const Json& value, std::vector<std::string>& texts) {
  if (value.is_string() || value.is_number()) {
    texts.emplace_back(trim_blanks(value.is_string() ? value.get<std::string>() : value.dump()));
  } else if (value.contains("content") || value.contains("value")) {
    collect_texts(value[value.contains("content") ? "content" : "value"], texts);
  } else if (value.contains("type") && value.contains("text")) {
    collect_texts(value["text"], texts);
  } else if (value.is_structured()) {
    for (const Json& item : value) collect_texts(item, texts);
  }
}

bool is_chat_message(const Json& value) {
  return value.contains("role") || value.contains("Role") ||
         (value.contains("from") && value.contains("value"));
}

}  // namespace

bool is_blank(const Json& value) {
  return value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty();
}

Json messages_in(const Json& value, std::string_view field) {
  if (value.is_array()) return !value.empty() && is_chat_message(value[0]) ? value : Json();
  if (value.is_object())
    return value.contains("role") && value.contains("content") ? Json::array({value}) : Json();
  if (!value.is_string()) return nullptr;
  const std::string_view text = trim_blanks(value.get_ref<const std::string&>());
  if (!text.starts_with('[') || !trim_blanks(text.substr(1)).starts_with('{')) return nullptr;
  const auto has_key = [&](std::string_view key) {
    return contains(text, fmt::format("\"{}\"", key)) || contains(text, fmt::format("'{}'", key));
  };
  if (!(has_key("role") && has_key("content")) && !(has_key("from") && has_key("value"))) return nullptr;
  if (ValueScanner().scan(text) < text.size()) return nullptr;  // a text about such a list
  return messages_in(parse_loose_json(text, quote(field), 1, {}), field);
}

std::vector<std::string> texts_in(const RowMember& member) {
  std::vector<std::string> texts;
  const Json messages = member.second.is_string() ? messages_in(member.second, member.first) : Json();
  collect_texts(messages.is_null() ? member.second : messages, texts);
  return texts;
}

bool all_are_within(const std::vector<std::string>& parts, const std::vector<std::string>& wholes) {
  return std::ranges::all_of(parts, [&](const std::string& part) {
    return std::ranges::any_of(wholes, [&](auto& whole) { return contains(whole, part); });
  });
}

std::string keys_of(const Json::object_t& members) {
  Excerpt keys(10);
  for (const auto& [key, value] : members) keys.add(quote(key) + (value.is_null() ? " (null)" : ""));
  return keys.empty() ? "no keys" : keys.text();
}

}  // namespace temper
