#include "text/chat/chat_markers.h"

#include <cctype>

#include "base/quote.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "text/chat/thinking.h"

namespace temper {
namespace {

constexpr std::string_view kStandIn = "?";

[[noreturn]] void fail_on_rewrite(std::string_view part, std::string_view whole) {
  size_t at = shared_length(part, whole);
  if (at > 0) at = utf8::previous(part, at);
  fail(
      "cannot tell for certain which tokens to train, because the chat template rewrites earlier text: {} "
      "becomes {} once the answer follows",
      quote(part.substr(at)), quote(whole.substr(at)));
}

// Removes the reasoning from a message, wherever it holds it, and returns it.
std::string take_reasoning(Json& message) {
  std::string reasoning;
  for (const char* key : kReasoningKeys) {
    if (reasoning.empty()) reasoning = utf8::trim(message.value(key, ""));
    message.erase(key);
  }
  const std::string content = message["content"];
  const ThinkSplit split = split_think_block(content);
  if (!reasoning.empty() || !split.reasoning) return reasoning;
  message["content"] = split.answer;
  return std::string(*split.reasoning);
}

// The last message of a conversation, in whatever version, with all of the template's text that leads to it.
class LastTurn {
 public:
  LastTurn(const ChatRenderer& renderer, const Conversation& so_far, const Rendering& prompt)
      : renderer_(renderer), so_far_(so_far) {
    // A stand-in for the message shows where the history ends.
    const Rendering finished = render(sample_chat::message("assistant", kStandIn));
    const size_t end = finished.data_end();
    if (!std::string_view(finished.text).substr(0, end).ends_with(kStandIn))
      fail_on_rewrite(prompt.text, finished.text);
    history_ = finished.text.substr(0, finished.part(0, end - kStandIn.size()).data_end());
  }

  Rendering with(const Json& message) const {
    const Rendering finished = render(message);
    if (!finished.text.starts_with(history_)) fail_on_rewrite(history_, finished.text);
    return finished.part(history_.size());
  }

 private:
  Rendering render(const Json& message) const {
    Json messages = so_far_.messages;
    messages.back() = message;
    return renderer_.render(std::move(messages), so_far_.tools, ChatEnding::kFinished);
  }

  const ChatRenderer& renderer_;
  const Conversation& so_far_;
  std::string history_;
};

// `reasoning`, the tag that closes `opener`, and `body`, which may have that tag already.
Rendering close_block(std::string_view opener, std::string_view reasoning, const Rendering& body) {
  const std::string closer = std::string(opener).insert(1, "/");
  Rendering result;
  result.append_plain(reasoning);
  if (!utf8::trim(body.markup_at(0)).starts_with(closer)) result.text += fmt::format("\n{}\n\n", closer);
  result.append(body);
  return result;
}

// The answer as the template writes one with reasoning, if that is what `header` leads to. Where there is no
// reasoning, a stand-in makes the template write the block.
std::optional<Rendering> with_own_block(const ChatRenderer& renderer, const LastTurn& turn, Json message,
                                        const std::string& reasoning, std::string_view header) {
  if (renderer.reasoning_keys().empty()) return std::nullopt;
  message[renderer.reasoning_keys().front()] = reasoning.empty() ? kStandIn : reasoning;
  const Rendering written = turn.with(message);
  if (!written.markup_at(0).starts_with(header)) return std::nullopt;
  if (!reasoning.empty()) return written.part(header.size());
  const size_t at = written.markup_at(0).size();
  if (written.text.compare(at, kStandIn.size(), kStandIn) != 0) return std::nullopt;
  Rendering result = written.part(header.size(), at);
  result.append(written.part(at + kStandIn.size()));
  return result;
}

bool is_opening_tag(std::string_view tag) {
  return tag.size() > 2 && std::isalpha(static_cast<unsigned char>(tag[1])) && !contains(tag, "|");
}

}  // namespace

bool continues_prompt(std::string_view prompt, std::string_view written, const Json& message) {
  if (!written.starts_with(prompt)) return false;
  if (!utf8::trim(prompt).ends_with(kThink) ||
      !utf8::trim(written.substr(prompt.size())).starts_with(kEndThink))
    return true;
  Json copy = message;
  return take_reasoning(copy).empty();
}

bool closes_think_block(const Rendering& prompt) { return utf8::trim(prompt.tail()).ends_with(kEndThink); }

void fail_on_reasoning(const ChatRenderer& renderer) {
  fail("the answer has reasoning, but the chat template's prompt leaves no place for it{}",
       renderer.thinking_advice());
}

Rendering graft_answer(const ChatRenderer& renderer, const ChatMarkers& markers, const Conversation& so_far,
                       const Rendering& prompt) {
  const LastTurn turn(renderer, so_far, prompt);
  const std::string_view header = prompt.tail();
  Json message = so_far.messages.back();
  if (const Rendering written = turn.with(message); continues_prompt(header, written.text, message))
    return written.part(header.size());

  // The prompt ends with an opening that the answer, written without its reasoning, does not have.
  const std::string reasoning = take_reasoning(message);
  const Rendering written = turn.with(message);
  const size_t shared = shared_markup(header, written.markup_at(0));
  const std::string_view opening = utf8::trim(header.substr(shared));
  const Rendering body = written.part(shared);
  if (opening == kThink) return close_block(kThink, reasoning, body);
  if (auto own = with_own_block(renderer, turn, message, reasoning, header)) return std::move(*own);
  if (opening.empty() && utf8::trim(header).ends_with(kThink)) return close_block(kThink, reasoning, body);

  const std::vector<std::string_view> tags = tags_in(opening);
  if (tags.size() == 1 && tags[0] == opening && is_opening_tag(opening))
    return close_block(opening, reasoning, body);
  const bool is_closed =
      !tags.empty() && opening.ends_with(tags.back()) && (tags.size() > 1 || tags[0][1] == '/');
  // Apertus repeats the assistant's header after a tool's result, and Solar after an empty block.
  const bool is_header =
      !tags.empty() && markers.joint.ends_with(opening.substr(tags.back().data() - opening.data()));
  if (!opening.empty() && !is_closed && !is_header) fail_on_rewrite(header, written.text);
  if (!reasoning.empty()) fail_on_reasoning(renderer);
  const size_t repeated = is_closed ? body.markup_at(0).find(tags.back()) : std::string_view::npos;
  return repeated == std::string_view::npos ? body : body.part(repeated + tags.back().size());
}

}  // namespace temper
