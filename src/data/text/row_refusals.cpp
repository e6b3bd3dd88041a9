// The rows that RowFields refuses, with the --columns that would read them.

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "base/quote.h"
#include "base/strings.h"
#include "data/text/row_fields.h"

namespace temper {
namespace {

// In lower case, without spaces and punctuation.
std::vector<std::string> letters_of(std::vector<std::string> texts) {
  for (std::string& text : texts) {
    text = ascii_lower(text);
    std::erase_if(text, [](unsigned char c) { return c < 0x80 && std::isalnum(c) == 0; });
  }
  return texts;
}

}  // namespace

void RowFields::check_nothing_lost() const {
  if (!columns_.empty()) return;
  const bool is_chat = shape_ == RowShape::kMessages || shape_ == RowShape::kShareGpt;
  std::vector<std::string> kept;
  for (const Member* member : spare()) {
    const std::string name = plain_name(member->first);
    bool is_needed = is_one_of(name, kPromptNames) || is_one_of(name, kInputNames) ||
                     is_one_of(name, kMaterialNames) || is_one_of(name, kReasoningNames) ||
                     is_one_of(name, kSystemNames) || name == "text" || name == "conversations";
    if (is_one_of(name, kAnswerNames) && is_chat) {
      // Beside a whole chat, an answer is a short one to check against.
      const Json chat = messages_in(fields_[0].second->second, fields_[0].first);
      const Json last = chat.is_array() && chat.back().is_object() ? chat.back() : Json::object();
      is_needed = name == "completion" || name == "output" || last.value("role", Json()) == "user" ||
                  last.value("from", Json()) == "human";
    }
    // An answer that is a part of the text may have been picked out of it.
    if (is_one_of(name, kAnswerNames) && shape_ == RowShape::kText && !pair_names(names_).complete())
      refuse_lost(*member);
    const bool is_switch = member->second.is_boolean() || member->second == "on" || member->second == "off";
    if (!is_needed || is_switch || (member->second.is_number() && !is_one_of(name, kAnswerNames))) continue;
    if (kept.empty()) {
      for (const auto& [field, source] : fields_) {
        const std::vector<std::string> texts = texts_in(*source);
        kept.insert(kept.end(), texts.begin(), texts.end());
      }
    }
    const bool is_formatted =
        (name == "text" || name == "prompt") && shape_ != RowShape::kText && repeats_fields(*member);
    if (is_formatted || all_are_within(texts_in(*member), kept)) continue;
    // A chat's first question may have been tidied since it was copied from the prompt.
    if (!is_chat || !all_are_within(letters_of(texts_in(*member)), letters_of(kept))) refuse_lost(*member);
  }
}

void RowFields::refuse_lost(const Member& lost) const {
  const std::string name = plain_name(lost.first);
  const ColumnMap without = keys();
  ColumnMap with = without;
  const bool is_pair = shape_ == RowShape::kCompletion || shape_ == RowShape::kAlpaca;
  const std::string& main = fields_[0].second->first;
  if (is_pair && is_one_of(name, kReasoningNames)) {
    with["reasoning"] = lost.first;
  } else if (is_pair && name.ends_with("history") && lost.second.is_array()) {
    with = {{"instruction", main}, {"output", fields_[1].second->first}, {"history", lost.first}};
  } else if (is_pair && !with.contains("input") && messages_in(fields_[0].second->second, main).is_null()) {
    with["input"] = lost.first;
  } else if (!is_pair && is_one_of(name, kAnswerNames)) {
    with = {{"prompt", main}, {"completion", lost.first}};
  } else if (shape_ == RowShape::kText && is_one_of(name, kPromptNames)) {
    with = {{"prompt", lost.first}, {"completion", main}};
  } else if (name == "text") {
    fail("expected either \"text\" or {}, found both; choose {} or {}", quote(main), columns_flag(without),
         columns_flag({{"text", lost.first}}));
  } else {
    fail("{} would be lost; put it into {}, or give {} to leave it out", quote(lost.first), quote(main),
         columns_flag(without));
  }
  fail("{} would be lost; give {} to use it, or {} to leave it out", quote(lost.first), columns_flag(with),
       columns_flag(without));
}

// The hint takes known names where there are any, and else the longest texts, in the row's order.
void RowFields::refuse_unknown() const {
  const PairNames known = pair_names(names_);
  const Member* prompt = known.prompts.empty() ? nullptr : member(known.prompts[0]);
  const Member* answer = known.answers.empty() ? nullptr : member(known.answers[0]);
  if (answer == nullptr) answer = member("chosen");
  if (answer == nullptr) answer = member("answers");
  std::vector<const Member*> texts;
  ColumnMap hint;
  for (const Member& each : members_) {
    if (&each == prompt || &each == answer) continue;
    if (each.second.is_array() && !messages_in(each.second, each.first).is_null())
      hint = {{"messages", each.first}};
    const std::string name = plain_name(each.first);
    if (each.second.is_string() && name != "id" && name != "split" && name != "context" &&
        !name.ends_with("_id") && !name.starts_with("column_"))
      texts.push_back(&each);
  }
  const auto size = [](const Member* each) { return each->second.get_ref<const std::string&>().size(); };
  std::ranges::stable_sort(texts, [&](auto* a, auto* b) { return size(a) > size(b); });
  texts.resize(std::min<size_t>(texts.size(), (prompt == nullptr ? 1 : 0) + (answer == nullptr ? 1 : 0)));
  std::ranges::sort(texts);
  for (const Member* each : texts) (prompt == nullptr ? prompt : answer) = each;

  if (prompt != nullptr && answer != nullptr && (hint.empty() || texts.empty())) {
    hint = {{"prompt", prompt->first}, {"completion", answer->first}};
    if (const Member* context = member("context")) hint["input"] = context->first;
  } else if (hint.empty() && !known.prompts.empty()) {
    fail("\"completion\" is missing among {}; {} takes it from another key", keys_of(members_),
         columns_flag({{"prompt", prompt->first}, {"completion", "KEY"}}));
  } else if (hint.empty() && !known.answers.empty()) {
    fail("\"prompt\" is missing among {}; {} takes it from another key", keys_of(members_),
         columns_flag({{"prompt", "KEY"}, {"completion", answer->first}}));
  } else if (hint.empty()) {
    hint = {{"text", prompt != nullptr ? prompt->first : "KEY"}};
  }
  fail(
      "expected \"text\", \"messages\", or a pair such as \"prompt\" and \"completion\", found {}; say which "
      "is which, as in {}",
      keys_of(members_), columns_flag(hint));
}

}  // namespace temper
