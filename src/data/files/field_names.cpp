#include "data/files/field_names.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "base/quote.h"
#include "base/strings.h"
#include "base/utf8.h"

namespace temper {
namespace {

// In the order in which a hint lists them.
constexpr std::string_view kFields[] = {
    "text",   "messages",  "conversations",        "prompt",          "instruction",
    "input",  "reasoning", "completion",           "output",          "history",
    "system", "tools",     "chat_template_kwargs", "enable_thinking", "good"};

// Names that count only in these pairs. Alone, each is as likely to be an author, a place of origin or a
// choice in a quiz.
constexpr std::pair<std::string_view, std::string_view> kNamesInPairs[] = {{"user", "assistant"},
                                                                           {"user", "bot"},
                                                                           {"user", "ai"},
                                                                           {"user", "model"},
                                                                           {"human", "assistant"},
                                                                           {"human", "gpt"},
                                                                           {"human", "bot"},
                                                                           {"human", "ai"},
                                                                           {"q", "a"},
                                                                           {"source", "target"},
                                                                           {"src", "tgt"},
                                                                           {"input", "target"},
                                                                           {"input", "ideal"},
                                                                           {"prompt", "target"},
                                                                           {"questions", "answers"},
                                                                           {"prompts", "responses"},
                                                                           {"prompts", "completions"}};

bool is_word_byte(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || (c & 0x80) != 0; }

std::string_view bare_key(std::string_view key) { return utf8::trim(utf8::without_byte_order_mark(key)); }

}  // namespace

ColumnsOption parse_columns(std::string_view text) {
  const auto refuse = [text](std::string_view reason) {
    throw UsageError(fmt::format("--columns {}: {}", text, reason));
  };
  ColumnsOption option;
  for (std::string_view rest = text; !rest.empty();) {
    // A column's name may have a comma: it ends at the last one before the next "=".
    const size_t equals = rest.find('='), next = rest.find('=', rest.find(',', equals));
    std::string_view item = rest.substr(0, next == std::string_view::npos ? next : rest.rfind(',', next));
    rest.remove_prefix(std::min(item.size() + 1, rest.size()));
    if (item.ends_with(',')) item.remove_suffix(1);
    if (item.empty() || equals >= item.size() - 1)
      refuse("expected FIELD=COLUMN, as in prompt=email,completion=topic");
    const std::string field(trim_blanks(item.substr(0, equals)));
    if (!is_one_of(field, kFields))
      refuse(fmt::format("{} is not a field: {}", quote(field), fmt::join(kFields, ", ")));
    if (!option.fields.emplace(field, trim_blanks(item.substr(equals + 1))).second)
      refuse(quote(field) + " is given twice");
  }
  if (auto good = option.fields.extract("good")) option.good = good.mapped();
  return option;
}

std::string columns_flag(const ColumnMap& columns) {
  std::string text;
  for (const std::string_view field : kFields) {
    const auto column = columns.find(field);
    if (column == columns.end()) continue;
    const std::string& key = column->second;
    const bool can_be_typed = quote(key) == '"' + key + '"' && key.find_first_of("='") == std::string::npos;
    text += fmt::format("{}{}={}", text.empty() ? "" : ",", field, can_be_typed ? key : "KEY");
  }
  const bool is_one_word = std::ranges::all_of(text, [](char c) {
    return is_word_byte(c) || std::string_view("_-.,:=").find(c) != std::string_view::npos;
  });
  return is_one_word ? "--columns " + text : "--columns '" + text + "'";
}

std::string plain_name(std::string_view key) {
  key = bare_key(key);
  std::string name;
  for (unsigned char previous = 0; const unsigned char c : key) {
    if (std::isupper(c) != 0 && std::islower(previous) != 0) name += '_';
    name += c == ' ' || c == '-' ? '_' : static_cast<char>(std::tolower(c));
    previous = c;
  }
  return name;
}

bool has_plain_name(std::string_view key, std::string_view name) {
  return bare_key(key).size() <= name.size() && plain_name(key) == name;
}

bool is_one_of(std::string_view name, NameList names) {
  return std::ranges::find(names, name) != names.end();
}

PairNames pair_names(const std::vector<std::string>& names) {
  const auto has = [&](std::string_view name) { return std::ranges::count(names, name) > 0; };
  PairNames found;
  std::ranges::copy_if(kPromptNames, std::back_inserter(found.prompts), has);
  std::ranges::copy_if(kAnswerNames, std::back_inserter(found.answers), has);
  for (const auto& [prompt, answer] : kNamesInPairs) {
    if (found.complete() || !has(prompt) || !has(answer)) continue;
    if (!is_one_of(prompt, found.prompts)) found.prompts.insert(found.prompts.begin(), prompt);
    if (!is_one_of(answer, found.answers)) found.answers.insert(found.answers.begin(), answer);
  }
  return found;
}

int count_known_names(const std::vector<std::string>& keys, const ColumnMap& columns) {
  std::vector<std::string> names(keys.size());
  std::ranges::transform(keys, names.begin(), plain_name);
  if (!columns.empty()) {
    const bool has_all = std::ranges::all_of(columns, [&](const auto& column) {
      return std::ranges::count(names, plain_name(column.second)) > 0;
    });
    return has_all ? static_cast<int>(columns.size()) : 0;
  }
  if (pair_names(names).complete()) return 2;
  return std::ranges::any_of(names, [](auto& name) { return is_one_of(name, kChatNames); }) ? 1 : 0;
}

bool is_field_name(std::string_view key, const ColumnMap& columns) {
  const std::string name = plain_name(key);
  if (std::ranges::any_of(columns, [&](auto& column) { return plain_name(column.second) == name; }))
    return true;
  if (is_one_of(name, kFields)) return !columns.contains(name);
  const auto has_name = [&](auto& pair) { return pair.first == name || pair.second == name; };
  const bool is_in_pair = name != "source" && std::ranges::any_of(kNamesInPairs, has_name);
  return columns.empty() && (is_one_of(name, kPromptNames) || is_one_of(name, kAnswerNames) ||
                             is_one_of(name, kInputNames) || is_one_of(name, kSystemNames) || is_in_pair);
}

}  // namespace temper
