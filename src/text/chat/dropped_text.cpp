#include "text/chat/chat_renderer.h"

#include <cstdlib>
#include <set>

#include "base/strings.h"
#include "base/utf8.h"
#include "text/chat/thinking.h"

namespace temper {
namespace {

// Letters and digits alone, which no escaping changes.
constexpr std::string_view kTracerStart = "zq7tracer";

// A message's content, or one of its calls.
struct MessagePart {
  size_t message;
  std::optional<size_t> call;
};

void add_tracer(Json& messages, const MessagePart& part, size_t number) {
  const std::string tracer = fmt::format("{}{}q", kTracerStart, number);
  Json& message = messages[part.message];
  if (!part.call) {
    message["content"].get_ref<std::string&>() += tracer;
    return;
  }
  Json& call = message["tool_calls"][*part.call];
  (call.contains("function") ? call["function"] : call)["arguments"][tracer] = "x";
}

std::set<size_t> tracers_in(const std::string& text) {
  std::set<size_t> numbers;
  for (size_t at = 0; (at = text.find(kTracerStart, at)) != std::string::npos;) {
    at += kTracerStart.size();
    numbers.insert(std::strtoull(text.c_str() + at, nullptr, 10));
  }
  return numbers;
}

std::vector<MessagePart> parts_of(const Conversation& conversation, size_t first) {
  std::vector<MessagePart> parts;
  for (size_t i = first; i < conversation.messages.size(); ++i) {
    const Json& message = conversation.messages[i];
    if (!conversation.trained[i] && !utf8::trim(message["content"].get_ref<const std::string&>()).empty())
      parts.push_back({i, std::nullopt});
    if (!message.contains("tool_calls")) continue;
    for (size_t call = 0; call < message["tool_calls"].size(); ++call) parts.push_back({i, call});
  }
  return parts;
}

// Whether `text` stands in `written`, and came there from a message.
bool has_plain(const Rendering& written, std::string_view text) {
  text = utf8::trim(text);
  if (text.empty() || spells_role(text)) return contains(written.text, text);
  for (size_t at = 0; (at = written.text.find(text, at)) != std::string::npos; ++at) {
    if (overlaps(written.plain, {at, at + text.size()})) return true;
  }
  return false;
}

}  // namespace

// One render shows a tracer from each part that is written. A part whose tracer is missing is still in use
// if a change to it alone changes the text, or makes the template raise an error.
void check_nothing_dropped(const ChatRenderer& renderer, const Conversation& conversation, ChatEnding ending,
                           size_t first) {
  std::optional<Rendering> unchanged;
  const auto changes_text = [&](Json messages, const Json& tools) {
    if (!unchanged) unchanged = renderer.render(conversation.messages, conversation.tools, ending);
    const std::optional<Rendering> changed = renderer.try_render(std::move(messages), tools, ending);
    return !changed || changed->text != unchanged->text;
  };
  if (first == 0 && !conversation.tools.is_null() && !changes_text(conversation.messages, nullptr))
    fail("the model's chat template leaves out \"tools\"");

  const std::vector<MessagePart> parts = parts_of(conversation, first);
  if (parts.empty()) return;
  Json traced = conversation.messages;
  for (size_t i = 0; i < parts.size(); ++i) add_tracer(traced, parts[i], i);
  const std::set<size_t> written = tracers_in(
      renderer.try_render(std::move(traced), conversation.tools, ending).value_or(Rendering()).text);
  for (size_t i = 0; i < parts.size(); ++i) {
    if (written.contains(i)) continue;
    const auto [message, call] = parts[i];
    Json messages = conversation.messages;
    add_tracer(messages, parts[i], i);
    if (changes_text(std::move(messages), conversation.tools)) continue;
    fail("{}: the model's chat template leaves out this {} message's \"{}\"{}", conversation.name_of(message),
         conversation.messages[message]["role"].get<std::string>(), call ? "tool_calls" : "content",
         call > 0U ? " after the first: give each call a message of its own" : "");
  }
}

void check_answer_kept(const ChatRenderer& renderer, const Json& message, const Rendering& written) {
  for (const char* key : kReasoningKeys) {
    if (!has_plain(written, message.value(key, ""))) {
      fail("the model's chat template leaves out this assistant message's \"{}\"{}", key,
           renderer.thinking_advice());
    }
  }
  const auto [reasoning, answer] = split_think_block(message["content"].get_ref<const std::string&>());
  if (reasoning && !has_plain(written, *reasoning))
    fail("the model's chat template leaves out this message's think block, or a part of it");
  if (has_plain(written, answer)) return;
  if (contains(answer, kEndThink))
    fail("the answer has {} in it, and the model's chat template would lose or move the text before that",
         kEndThink);
  fail("the model's chat template leaves out this assistant message's \"content\", or changes it");
}

}  // namespace temper
