#include "text/chat_format.h"

#include <algorithm>

#include "text/conversation.h"
#include "text/tokenizer/quote.h"
#include "text/tokenizer/utf8.h"

namespace temper {
namespace {

Json first_messages(const Conversation& conversation, size_t count) {
  return Json::array_t(conversation.messages.begin(), conversation.messages.begin() + count);
}

std::string_view trim(std::string_view text) {
  text.remove_prefix(utf8::leading_space(text));
  return text.substr(0, text.size() - utf8::trailing_space(text));
}

// How many bytes `a` and `b` share at their start.
size_t shared_length(std::string_view a, std::string_view b) {
  return std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin();
}

[[noreturn]] void fail_on_rewrite(size_t index, std::string_view part, std::string_view whole) {
  size_t at = shared_length(part, whole);
  if (at > 0) at = utf8::previous(part, at);
  fail(
      "message {}: cannot tell for certain which tokens to train, because the chat template rewrites earlier "
      "text: {} becomes {} in the whole conversation",
      index + 1, quote(part.substr(at)), quote(whole.substr(at)));
}

}  // namespace

ChatFormat::ChatFormat(const TemplateSource& source, const TextConfig& config, const Tokenizer& tokenizer)
    : template_(source.text, source.name),
      named_tokens_(config.named_tokens),
      stops_(config.stops),
      tokenizer_(&tokenizer),
      closing_token_(find_closing_token()) {
  if (closing_token_) stops_.insert(*closing_token_);
}

ChatFormat::Rendering ChatFormat::render(Json messages, const Json& tools, Ending ending) const {
  Json variables(named_tokens_);
  variables["add_generation_prompt"] = ending == Ending::kPrompt;
  variables["documents"] = nullptr;
  Json data = {{"tools", tools}, {"messages", nullptr}};
  data["messages"] = std::move(messages);
  jinja::Rendered rendered = template_.render(variables, data);
  if (utf8::valid_length(rendered.text) < rendered.text.size()) fail("the conversation is not valid UTF-8");

  Rendering result{std::move(rendered.text), {}};
  for (const jinja::Range range : rendered.data_ranges) {
    // A role is the template's to use, as in '<|' + role | upper + '|>'.
    if (!spells_role(std::string_view(result.text).substr(range.begin, range.end - range.begin)))
      result.plain.emplace_back(range.begin, range.end);
  }
  return result;
}

std::optional<int32_t> ChatFormat::find_closing_token() const {
  const auto message = [](const char* role, const char* content) {
    return Json{{"role", role}, {"content", content}};
  };
  Json messages = Json::array({message("user", "Hello."), message("assistant", "Good day.")});
  Rendering sample;
  try {
    sample = render(messages, nullptr, Ending::kFinished);
  } catch (const Error&) {  // some templates insist on a system message, as others forbid one
    messages.insert(messages.begin(), message("system", "Be brief."));
    sample = render(messages, nullptr, Ending::kFinished);
  }
  if (sample.plain.empty()) return std::nullopt;
  const std::string_view after = std::string_view(sample.text).substr(sample.plain.back().end);
  for (const Token& token : tokenizer_->encode(after)) {
    // Some tokenizers do not mark their closing token as special.
    const bool follows_text = trim(after.substr(0, token.range.begin)).empty();
    const bool blank = trim(after.substr(token.range.begin, token.range.size())).empty();
    if (!blank && (tokenizer_->is_special(token.id) || (follows_text && tokenizer_->is_added(token.id))))
      return token.id;
  }
  return std::nullopt;
}

// Templates skip what they have no place for. A value is in use if changing it changes the text.
void ChatFormat::check_nothing_dropped(const Conversation& conversation, const Rendering& whole,
                                       Ending ending) const {
  const auto changes_text = [&](Json messages, const Json& tools) {
    try {
      return render(std::move(messages), tools, ending).text != whole.text;
    } catch (const Error&) {
      return true;  // the template looked at the value
    }
  };
  if (!conversation.tools.is_null() && !changes_text(conversation.messages, nullptr))
    fail("the model's chat template leaves out \"tools\"");
  for (size_t i = 0; i < conversation.messages.size(); ++i) {
    const Json& message = conversation.messages[i];
    const auto require_use = [&](const char* key, const Json& other_value) {
      Json messages = conversation.messages;
      messages[i][key] = other_value;
      if (other_value.is_null()) messages[i].erase(key);
      if (!changes_text(std::move(messages), conversation.tools)) {
        fail("message {}: the model's chat template leaves out this {} message's \"{}\"", i + 1,
             message["role"].get<std::string>(), key);
      }
    };
    const auto require_text = [&](const char* key) {
      const std::string text = message.value(key, "");
      if (whole.text.find(trim(text)) == std::string::npos) require_use(key, text + "?");
    };
    if (message.contains("tool_calls")) require_use("tool_calls", nullptr);
    require_text("content");
    // Reasoning is meant to drop out of the history.
    if (ending == Ending::kFinished && conversation.trained[i]) {
      require_text("reasoning_content");
      require_text("thinking");
    }
  }
}

ChatFormat::Turn ChatFormat::find_turn(const Conversation& conversation, size_t index,
                                       const Rendering& whole) const {
  if (index == 0)
    fail(
        "message 1 is the assistant's, so it has no prompt: put a message before it, or give it \"weight\": "
        "0");
  const std::string prompt =
      render(first_messages(conversation, index), conversation.tools, Ending::kPrompt).text;
  if (!whole.text.starts_with(prompt)) fail_on_rewrite(index, prompt, whole.text);

  // The conversation as it reads when this turn is its last.
  const Rendering so_far =
      index + 1 == conversation.messages.size()
          ? whole
          : render(first_messages(conversation, index + 1), conversation.tools, Ending::kFinished);
  if (!so_far.text.starts_with(prompt)) fail_on_rewrite(index, so_far.text, whole.text);
  const size_t text_end = std::max<size_t>(prompt.size(), so_far.plain.empty() ? 0 : so_far.plain.back().end);
  const std::string_view after = std::string_view(so_far.text).substr(text_end);
  const std::vector<Token> tokens = tokenizer_->encode(after);
  const auto stop = std::find_if(tokens.begin(), tokens.end(),
                                 [&](const Token& token) { return stops_.contains(token.id); });
  if (stop == tokens.end()) {
    fail(
        "message {}: the chat template puts no closing token after the assistant's text, so the model could "
        "not "
        "learn to stop",
        index + 1);
  }

  const size_t shared = shared_length(so_far.text, whole.text);
  if (const size_t end = text_end + stop->range.end; shared >= end) return {{prompt.size(), end}, stop->id};
  // The template closes only the last turn of a conversation, so this one is just its text.
  const size_t end = text_end + stop->range.begin - utf8::trailing_space(after.substr(0, stop->range.begin));
  if (shared < end) fail_on_rewrite(index, so_far.text, whole.text);
  return {{prompt.size(), end}, std::nullopt};
}

std::vector<int32_t> ChatFormat::encode_prompt(const Conversation& conversation) const {
  const Rendering prompt = render(conversation.messages, conversation.tools, Ending::kPrompt);
  check_nothing_dropped(conversation, prompt, Ending::kPrompt);
  return ids_of(tokenizer_->encode(prompt.text, {.plain = prompt.plain}));
}

Example ChatFormat::encode_example(const Conversation& conversation) const {
  const Rendering whole = render(conversation.messages, conversation.tools, Ending::kFinished);
  check_nothing_dropped(conversation, whole, Ending::kFinished);
  std::vector<Turn> turns;
  // A token must not join a header to an answer: when generating, the prompt ends with the header.
  std::vector<uint32_t> breaks;
  for (size_t i = 0; i < conversation.messages.size(); ++i) {
    if (!conversation.trained[i]) continue;
    const ByteRange range = turns.emplace_back(find_turn(conversation, i, whole)).range;
    if (!breaks.empty() && range.begin < breaks.back())
      fail(
          "message {}: cannot tell which tokens to train, because the chat template merges it with the one "
          "before",
          i + 1);
    breaks.insert(breaks.end(), {range.begin, range.end});
  }

  const std::vector<Token> tokens = tokenizer_->encode(whole.text, {.plain = whole.plain, .breaks = breaks});
  Example example{.ids = ids_of(tokens), .trained = std::vector<bool>(tokens.size())};
  size_t at = 0;
  for (const Turn& turn : turns) {
    for (; at < tokens.size() && tokens[at].range.begin < turn.range.end; ++at)
      example.trained[at] = at > 0 && tokens[at].range.begin >= turn.range.begin;
    if (turn.closing_token && (at == 0 || tokens[at - 1].id != *turn.closing_token)) {
      fail("the tokenizer does not recognise the closing token {} after the assistant's text",
           quote(*tokenizer_->spelling(*turn.closing_token)));
    }
  }
  return example;
}

}  // namespace temper
