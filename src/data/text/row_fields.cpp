#include "data/text/row_fields.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/quote.h"
#include "base/strings.h"
#include "data/files/excerpt.h"
#include "data/files/json_text.h"
#include "text/chat/template_kwargs.h"
#include "text/chat/thinking.h"

namespace temper {
namespace {

// Any shape but text may have these. Under --columns they count only if they are named.
constexpr std::string_view kTemplateFields[] = {"chat_template_kwargs", "enable_thinking"};

struct ShapeFields {
  RowShape shape;
  std::string_view name;
  std::array<std::string_view, 7> fields;  // the first marks the shape

  bool has_all(const ColumnMap& columns) const {
    return std::ranges::all_of(columns, [&](auto& column) {
      return is_one_of(column.first, fields) ||
             (shape != RowShape::kText && is_one_of(column.first, kTemplateFields));
    });
  }
};

// Under --columns, a row that fits several is the first of them.
constexpr ShapeFields kShapeFields[] = {
    {RowShape::kMessages, "messages", {"messages", "system", "tools"}},
    {RowShape::kText, "text", {"text"}},
    {RowShape::kShareGpt, "ShareGPT", {"conversations", "system", "tools"}},
    {RowShape::kCompletion,
     "prompt/completion",
     {"prompt", "completion", "system", "tools", "input", "reasoning"}},
    {RowShape::kAlpaca,
     "Alpaca",
     {"instruction", "output", "system", "tools", "input", "reasoning", "history"}}};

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

std::string_view name_of(RowShape shape) {
  return std::ranges::find(kShapeFields, shape, &ShapeFields::shape)->name;
}

void check_columns(const ColumnMap& columns) {
  if (std::ranges::none_of(kShapeFields, [&](auto& shape) { return shape.has_all(columns); }))
    throw UsageError(columns_flag(columns) + ": these fields belong to different shapes of row");
}

RowFields::RowFields(const Json& row, const ColumnMap& columns)
    : members_(row.get_ref<const Json::object_t&>()), columns_(columns) {
  names_.reserve(members_.size());
  for (const auto& [key, value] : members_) names_.push_back(value.is_null() ? "" : plain_name(key));
  columns.empty() ? recognise() : follow_columns();
}

const RowFields::Member* RowFields::member(std::string_view name) const {
  const Member* found = nullptr;
  for (size_t i = 0; i < names_.size(); ++i) {
    const Member& each = members_.data()[i];
    if (names_[i] == name && (found == nullptr || each.first == name)) found = &each;
  }
  return found;
}

bool RowFields::is_bound(const Member* member) const {
  return std::ranges::any_of(fields_, [&](auto& field) { return field.second == member; });
}

bool RowFields::bind(std::string_view field, const Member* member) {
  if (member != nullptr) fields_.emplace_back(field, member);
  return member != nullptr;
}

void RowFields::bind_first(std::string_view field, NameList names) {
  for (const std::string_view name : names) {
    const Member* found = member(name);
    if (found != nullptr && !is_blank(found->second) && !is_bound(found) && bind(field, found)) return;
  }
}

void RowFields::drop(std::string_view field) {
  std::erase_if(fields_, [&](auto& bound) { return bound.first == field; });
}

void RowFields::follow_columns() {
  for (const auto& [field, column] : columns_) {
    const auto exact = members_.find(column);
    if (!bind(field, exact != members_.end() ? &*exact : member(plain_name(column))))
      fail("expected the key {} that --columns names, found {}", quote(column), keys_of(members_));
  }
  const auto named = fields_;
  // CSV has no null, so an empty value marks a shape only if nothing else does.
  for (const bool may_be_blank : {false, true}) {
    for (const ShapeFields& shape : kShapeFields) {
      if (!shape.has_all(columns_)) continue;
      fields_ = named;
      shape_ = shape.shape;
      for (const std::string_view field : shape.fields) {
        const bool only_if_named =
            field == "reasoning" || (field == "input" && shape_ == RowShape::kCompletion);
        if (!field.empty() && !only_if_named && !columns_.contains(field) && !is_bound(member(field)))
          bind(field, member(field));
      }
      const Json& mark = value(shape.fields[0]);
      // Alpaca files often carry their formatted prompt as well.
      const bool is_alpaca = shape_ == RowShape::kCompletion && value("completion").is_null() &&
                             member("instruction") != nullptr && !columns_.contains("prompt");
      if (!mark.is_null() && (may_be_blank || !is_blank(mark)) && !is_alpaca) return;
    }
  }
  refuse_unknown();
}

void RowFields::recognise() {
  for (const bool may_be_blank : {false, true}) {
    const Member* text = member("text");
    if (recognise_chat(may_be_blank) || recognise_pair(may_be_blank)) {
      bind_first("system", kSystemNames);
      bind("tools", member("tools"));
      for (const std::string_view& field : kTemplateFields) bind_first(field, {&field, 1});
      return;
    }
    shape_ = RowShape::kText;
    if (text != nullptr && (may_be_blank || !is_blank(text->second)) && bind("text", text)) return;
  }
  refuse_unknown();
}

bool RowFields::recognise_chat(bool may_be_blank) {
  for (const std::string_view name : kChatNames) {
    const Member* chat = member(name);
    if (chat == nullptr || (is_blank(chat->second) && !may_be_blank)) continue;
    if (name != "messages" && name != "conversations" &&
        (pair_names(names_).complete() || messages_in(chat->second, name).is_null()))
      continue;
    shape_ = name == "conversations" ? RowShape::kShareGpt : RowShape::kMessages;
    return bind(name == "conversations" ? name : "messages", chat);
  }
  return false;
}

bool RowFields::recognise_pair(bool may_be_blank) {
  const PairNames found = pair_names(names_);
  if (!found.complete()) return false;
  const auto is_filled = [&](std::string_view name) {
    return member(name) != nullptr && !is_blank(member(name)->second);
  };
  const auto has_pair = [&](std::string_view prompt, std::string_view answer) {
    return member(prompt) != nullptr && member(answer) != nullptr &&
           (may_be_blank || is_filled(prompt) || is_filled(answer));
  };
  const auto first_filled = [&](const std::vector<std::string_view>& names) {
    const auto filled = std::ranges::find_if(names, is_filled);
    return filled == names.end() ? names[0] : *filled;
  };
  std::string_view prompt = first_filled(found.prompts), answer = first_filled(found.answers);
  bool is_usual = true;
  if (has_pair("prompt", "completion")) {
    std::tie(prompt, answer) = std::pair("prompt", "completion");
  } else if (has_pair("instruction", "output")) {
    std::tie(prompt, answer) = std::pair("instruction", "output");
  } else if (has_pair(prompt, answer)) {
    is_usual = false;
  } else {
    return false;
  }
  const bool is_alpaca = prompt == "instruction";
  shape_ = is_alpaca ? RowShape::kAlpaca : RowShape::kCompletion;
  bind(is_alpaca ? "instruction" : "prompt", member(prompt));
  bind(is_alpaca ? "output" : "completion", member(answer));
  // Beside names that are only guessed, a text that has both is what its author prepared for training.
  if (!is_usual && is_filled("text") && repeats_fields(*member("text"))) {
    fields_.clear();
    return false;
  }
  for (const std::string_view other : found.answers) {
    if (is_usual || other == answer || !is_filled(other) || member(other)->second == member(answer)->second)
      continue;
    ColumnMap with_other = keys();
    with_other[is_alpaca ? "output" : "completion"] = member(other)->first;
    fail("either {} or {} could be the answer; give {} or {}", quote(member(answer)->first),
         quote(member(other)->first), columns_flag(keys()), columns_flag(with_other));
  }
  if (is_alpaca) bind("history", member("history"));
  if (messages_in(member(prompt)->second, prompt).is_null()) bind_first("input", kInputNames);
  return true;
}

// Whether the member is the row's fields written out, as in a formatted prompt.
bool RowFields::repeats_fields(const Member& member) const {
  const std::vector<std::string> wholes = texts_in(member);
  const bool is_prompt = plain_name(member.first) == "prompt";
  return std::ranges::all_of(fields_, [&](auto& bound) {
    const auto& [field, source] = bound;
    const bool is_needed = field != "system" && field != "tools" && field != "history" &&
                           !is_one_of(field, kTemplateFields) &&
                           !(is_prompt && (field == "output" || field == "completion"));
    return !is_needed || all_are_within(texts_in(*source), wholes);
  });
}

bool RowFields::is_empty_pair() const {
  return (shape_ == RowShape::kCompletion || shape_ == RowShape::kAlpaca) && fields_.size() > 1 &&
         std::ranges::all_of(fields_, [](auto& field) { return field.second->second == Json(""); });
}

Exchange RowFields::exchange() const {
  Exchange found;
  for (const auto& [field, member] : fields_) {
    if (is_one_of(field, kTemplateFields)) continue;
    std::vector<std::string> texts = texts_in(*member);
    const bool is_answer = field == "completion" || field == "output";
    if (is_answer && messages_in(member->second, field).is_null()) texts = {text(field)};
    if ((is_answer || field == "messages" || field == "conversations") && !texts.empty()) {
      found.answer = trim_blanks(texts.back());
      found.answer_key = member->first;
      texts.pop_back();
    }
    for (const std::string& each : texts) found.prompt += each + '\n';
  }
  return found;
}

ColumnMap RowFields::keys() const {
  ColumnMap keys;
  for (const auto& [field, member] : fields_) keys.emplace(field, member->first);
  return keys;
}

bool RowFields::was_renamed() const {
  return columns_.empty() && std::ranges::any_of(fields_, [](auto& field) {
           return field.first != plain_name(field.second->first);
         });
}

std::vector<const RowFields::Member*> RowFields::spare() const {
  std::vector<const Member*> spare;
  for (const Member& member : members_) {
    if (!is_blank(member.second) && !is_bound(&member)) spare.push_back(&member);
  }
  return spare;
}

const Json& RowFields::value(std::string_view field) const {
  static const Json absent;
  const auto found = std::ranges::find_if(fields_, [&](auto& bound) { return bound.first == field; });
  return found == fields_.end() ? absent : found->second->second;
}

std::string RowFields::text(std::string_view field) const {
  const Json& found = value(field);
  if (found.is_null())
    fail("\"{0}\" is missing among {1}; --columns {0}=KEY takes it from another key", field,
         keys_of(members_));
  if (found.is_string()) return found.get<std::string>();
  if (found.contains("messages") || !messages_in(found, field).is_null())
    fail("\"{}\": expected a string, found messages; give them as the row's \"messages\"", field);
  // SQuAD lists answers that are all right, with their places in the context.
  if (found.contains("answer_start") && found.contains("text") && found["text"].is_array()) {
    const Json first = found["text"].empty() ? Json("") : found["text"][0];
    if (first.is_string()) return first.get<std::string>();
  }
  std::string text = to_text(found);
  // Parquet's float32 0.1 is the double 0.10000000149011612.
  if (found.is_number_float() && text.size() > 15 && found == static_cast<float>(found.get<double>()))
    text = fmt::format("{}", found.get<float>());
  return text;
}

Json RowFields::template_kwargs() const {
  Json kwargs = value("chat_template_kwargs");
  if (kwargs.is_string()) {
    const std::string text = kwargs.get<std::string>();
    kwargs = text.empty() ? Json() : parse_json(strict_json(text), "\"chat_template_kwargs\"");
  }
  kwargs = naming("\"chat_template_kwargs\"", [&] { return checked_template_kwargs(kwargs); });
  if (is_blank(value(kEnableThinking))) return kwargs;
  const std::string word = ascii_lower(trim_blanks(text(kEnableThinking)));
  const bool on = word == "true" || word == "1";
  if (!on && word != "false" && word != "0")
    fail("\"{}\": expected true or false, found {}", kEnableThinking, quote(word));
  if (kwargs.value(kEnableThinking, on) != on)
    fail("\"{}\" disagrees with that of \"chat_template_kwargs\"", kEnableThinking);
  kwargs[kEnableThinking] = on;
  return kwargs;
}

Json RowFields::list(std::string_view field) const {
  Json found = value(field);
  if (found.is_string()) {
    const std::string text = found.get<std::string>();
    if (text.empty()) return nullptr;
    if (trim_blanks(text).starts_with('[')) found = parse_loose_json(text, quote(field), 1, {});
  }
  if (!found.is_null() && !found.is_array())
    fail("\"{}\": expected a list, found {}", field, found.type_name());
  return found;
}

}  // namespace temper
