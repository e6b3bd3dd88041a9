#include "text/chat/chat_format.h"

#include <algorithm>

#include "base/held_log.h"
#include "base/quote.h"
#include "base/utf8.h"
#include "text/chat/plain_text.h"
#include "text/chat/thinking.h"

namespace temper {
namespace {

// An example for each answer takes the square of a conversation's length.
constexpr size_t kMaxSplitBytes = 64 * kMiB;

const std::string& content_at(const Conversation& conversation, size_t index) {
  return conversation.messages[index]["content"].get_ref<const std::string&>();
}

}  // namespace

ChatFormat::ChatFormat(const TemplateSource& source, const TextConfig& config, const Tokenizer& tokenizer,
                       const Json& kwargs)
    : renderer_(source, config, kwargs),
      markers_(find_chat_markers(renderer_, config, tokenizer)),
      tokenizer_(&tokenizer) {}

ChatFormat ChatFormat::with(Json kwargs) const {
  ChatFormat other = *this;
  other.renderer_.set_kwargs(std::move(kwargs));
  return other;
}

Conversation ChatFormat::as_template_takes(const Conversation& conversation) const {
  const bool spelled = needs_spelling(conversation, tool_support());
  if (spelled) {
    log_once(
        *told_of_spelling_,
        "The chat template has no place for tools or their calls, so they are written into the messages, in "
        "<tools> and <tool_call> tags",
        LogLevel::kInfo);
  }
  Conversation result = spelled ? spell_tools(conversation, tool_support()) : conversation;
  for (Json& message : result.messages) renderer_.place_reasoning(message);
  return result;
}

Rendering ChatFormat::checked_prompt(const Conversation& given) const {
  Conversation conversation = as_template_takes(given);
  conversation.trained.assign(conversation.trained.size(), false);
  Rendering prompt = renderer_.render(conversation.messages, conversation.tools, ChatEnding::kPrompt);
  check_nothing_dropped(renderer_, conversation, ChatEnding::kPrompt);
  return prompt;
}

std::string ChatFormat::render_prompt(const Conversation& given) const { return checked_prompt(given).text; }

std::vector<int32_t> ChatFormat::encode_prompt(const Conversation& given) const {
  const Rendering prompt = checked_prompt(given);
  return ids_of(tokenizer_->encode(prompt.text, {.plain = prompt.plain}));
}

ChatFormat::Answer ChatFormat::finish_answer(const Conversation& conversation, size_t index,
                                             const Rendering& prompt, Rendering written) const {
  const Json& message = conversation.messages[index];
  const size_t begin = prompt.text.size();
  if (closes_think_block(prompt) && utf8::trim(content_at(conversation, index)).starts_with(kThink) &&
      utf8::trim(std::string_view(written.text).substr(begin)).starts_with(kThink))
    fail_on_reasoning(renderer_);
  check_answer_kept(renderer_, message, written.part(prompt.data_end()));

  const size_t data_end = std::max(begin, written.data_end());
  const auto after = [&] { return std::string_view(written.text).substr(data_end); };
  std::optional<Token> stop = first_stop(after(), markers_.stops, *tokenizer_);
  if (!stop) {
    written.text.resize(written.text.size() - utf8::trailing_space(after()));
    written.text += message.contains("tool_calls") ? markers_.call_closure : markers_.text_closure;
    stop = first_stop(after(), markers_.stops, *tokenizer_);
  }
  if (!stop) {
    fail(
        "the chat template puts no closing token after the assistant's text, and the model has no EOS token, "
        "so it could not learn to stop");
  }
  const size_t text_end =
      data_end + stop->range.begin - utf8::trailing_space(after().substr(0, stop->range.begin));
  return {std::move(written), {{begin, data_end + stop->range.end}, stop->id, index}, text_end};
}

ChatFormat::Answer ChatFormat::find_answer(const Conversation& conversation, size_t index,
                                           const Rendering& whole) const {
  const Rendering prompt =
      renderer_.render(conversation.first(index).messages, conversation.tools, ChatEnding::kPrompt);
  Conversation so_far = conversation.first(index + 1);
  Json& message = so_far.messages.back();
  const char* key = reasoning_key_of(message);
  const bool as_block = key && renderer_.takes_think_block() && !utf8::trim(prompt.tail()).ends_with(kThink);
  if (as_block) {
    message["content"] = fmt::format("{}\n{}\n{}\n\n{}", kThink, utf8::trim(message.value(key, "")),
                                     kEndThink, content_at(so_far, index));
    message.erase(key);
  }
  // The conversation as it reads when this turn is its last.
  Rendering written = index + 1 == conversation.messages.size() && !as_block
                          ? whole
                          : renderer_.render(so_far.messages, so_far.tools, ChatEnding::kFinished);
  const bool follows_prompt = continues_prompt(prompt.text, written.text, message);
  return naming(conversation.name_of(index), [&] {
    if (as_block && closes_think_block(prompt)) fail_on_reasoning(renderer_);
    if (!follows_prompt) {
      written = prompt;
      written.append(graft_answer(renderer_, markers_, so_far, prompt));
    }
    Answer answer = finish_answer(so_far, index, prompt, std::move(written));
    answer.grafted = as_block || !follows_prompt;
    return answer;
  });
}

std::optional<ChatFormat::Turn> ChatFormat::place_in(const Rendering& whole, const Answer& answer,
                                                     size_t skipped) const {
  const size_t shared = shared_length(answer.rendering.text, std::string_view(whole.text).substr(skipped));
  if (answer.grafted || shared < answer.text_end) return std::nullopt;
  Turn turn = answer.turn;
  turn.range = {skipped + turn.range.begin, skipped + turn.range.end};
  if (shared >= answer.turn.range.end) return turn;
  // The template closes earlier turns in another way than the last, which will do if it stops generation too.
  const size_t text_end = skipped + answer.text_end;
  const std::string_view after = whole.markup_at(text_end);
  const std::optional<Token> stop = first_stop(after, markers_.stops, *tokenizer_);
  if (!stop || !utf8::trim(after.substr(0, stop->range.begin)).empty()) return std::nullopt;
  return Turn{{turn.range.begin, text_end + stop->range.end}, stop->id, turn.message};
}

std::vector<std::optional<ChatFormat::Turn>> ChatFormat::place_in_one_pass(const Conversation& conversation,
                                                                           const Rendering& whole) const {
  std::vector<std::optional<Turn>> turns(conversation.messages.size());
  std::vector<size_t> before, through;  // counts of messages
  for (size_t i = 0; i + 1 < turns.size(); ++i) {
    if (!conversation.trained[i]) continue;
    before.push_back(i);
    through.push_back(i + 1);
  }
  if (before.empty()) return turns;
  const auto prompts = renderer_.render_prefixes(conversation, whole, before, ChatEnding::kPrompt);
  const auto finished = renderer_.render_prefixes(conversation, whole, through, ChatEnding::kFinished);
  for (size_t n = 0; n < before.size(); ++n) {
    if (!prompts[n] || !finished[n]) continue;
    const size_t skipped = std::min(prompts[n]->shared, finished[n]->shared);
    const auto end_of = [&](const ChatRenderer::Prefix& prefix) {
      Rendering end = whole.part(skipped, prefix.shared);
      end.append(prefix.rest);
      return end;
    };
    const Rendering prompt = end_of(*prompts[n]);
    Rendering written = end_of(*finished[n]);
    if (!written.text.starts_with(prompt.text)) continue;
    try {
      turns[before[n]] =
          place_in(whole, finish_answer(conversation, before[n], prompt, std::move(written)), skipped);
    } catch (const Error&) {
      continue;  // find_answer() has other ways to write the message, and reports their failure
    }
  }
  return turns;
}

std::vector<Example> ChatFormat::encode_examples(const Conversation& given) const {
  if (given.trained[0])
    fail(
        "message 1 is the assistant's, so it has no prompt: put a message before it, or give it \"weight\": "
        "0");
  for (size_t i = 0; i < given.messages.size(); ++i) {
    if (given.messages[i]["role"] != "assistant" && markers_.is_rendered_chat(content_at(given, i))) {
      fail(
          "{} has the chat template's markers already, such as {}, and would be wrapped in them again: give "
          "the messages without them, or the whole rendered chat as \"text\"",
          given.name_of(i), quote(markers_.joint));
    }
  }
  const Conversation conversation = as_template_takes(given);
  Rendering whole = renderer_.render(conversation.messages, conversation.tools, ChatEnding::kFinished);
  const std::vector<std::optional<Turn>> placed = place_in_one_pass(conversation, whole);
  std::vector<Example> examples;
  std::vector<Turn> turns;  // those that can be trained within the whole
  size_t split_bytes = 0, last_split = 0;
  for (size_t i = 0; i < conversation.messages.size(); ++i) {
    if (!conversation.trained[i]) continue;
    std::optional<Turn> turn = placed[i];
    if (!turn) {
      const Answer answer = find_answer(conversation, i, whole);
      if (i + 1 == conversation.messages.size() && !answer.grafted)
        whole = answer.rendering;  // with any closure
      turn = place_in(whole, answer);
      if (!turn) {
        split_bytes += answer.rendering.text.size();
        if (split_bytes > kMaxSplitBytes) fail("the conversation is too long to train an answer at a time");
        check_nothing_dropped(renderer_, conversation.first(i + 1), ChatEnding::kFinished, i);
        examples.push_back(tokenize(conversation, answer.rendering, {answer.turn}));
        last_split = i;
        continue;
      }
    }
    if (!turns.empty() && turn->range.begin < turns.back().range.end) {
      fail("{}: cannot tell which tokens to train, because the chat template merges it with the one before",
           conversation.name_of(i));
    }
    turns.push_back(*turn);
  }
  if (examples.empty() || !turns.empty()) {
    check_nothing_dropped(renderer_, conversation, ChatEnding::kFinished);
    examples.push_back(tokenize(conversation, whole, turns));
  } else {
    check_nothing_dropped(renderer_, conversation.first(last_split), ChatEnding::kPrompt);
  }
  return examples;
}

Example ChatFormat::tokenize(const Conversation& conversation, const Rendering& rendering,
                             const std::vector<Turn>& turns) const {
  // A token must not join a header to an answer: when generating, the prompt ends with the header.
  std::vector<uint32_t> breaks;
  std::vector<ByteRange> targets;
  for (const Turn& turn : turns) {
    breaks.insert(breaks.end(), {turn.range.begin, turn.range.end});
    targets.push_back(turn.range);
  }
  const std::vector<Token> tokens =
      tokenizer_->encode(rendering.text, {.plain = rendering.plain, .breaks = breaks, .lossless = targets});
  Example example{.ids = ids_of(tokens),
                  .trained = std::vector<bool>(tokens.size()),
                  .spells_special_token = spells_special_token(rendering.text, rendering.plain, *tokenizer_)};
  size_t at = 0;
  for (const Turn& turn : turns) {
    for (; at < tokens.size() && tokens[at].range.begin < turn.range.end; ++at) {
      const auto [id, range] = tokens[at];
      example.trained[at] = at > 0 && range.begin >= turn.range.begin;
      if (example.trained[at] && range.end < turn.range.end && markers_.stops.contains(id) &&
          !overlaps(rendering.plain, range)) {
        fail(
            "{}: the chat template writes the stop token {} inside the answer, so generation would end there",
            conversation.name_of(turn.message), quote(*tokenizer_->spelling(id)));
      }
    }
    if (at == 0 || tokens[at - 1].id != turn.closing_token) {
      fail("the tokenizer does not recognise the closing token {} after the assistant's text",
           quote(*tokenizer_->spelling(turn.closing_token)));
    }
    const size_t question = turn.message - 1;
    if (conversation.messages[question]["role"] == "user" &&
        utf8::trim(content_at(conversation, question)).empty())
      example.empty_prompt = true;
  }
  return example;
}

}  // namespace temper
