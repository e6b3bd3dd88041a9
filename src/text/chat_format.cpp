#include "text/chat_format.h"

#include <algorithm>

#include "base/log.h"
#include "text/conversation.h"
#include "text/thinking.h"
#include "text/tokenizer/quote.h"
#include "text/tokenizer/utf8.h"

namespace temper {
namespace {

constexpr std::string_view kThink = "<think>";
constexpr std::string_view kEndThink = "</think>";
// An example for each answer takes the square of a conversation's length.
constexpr size_t kMaxSplitBytes = 64 * kMiB;

Json first_messages(const Conversation& conversation, size_t count) {
  return Json::array_t(conversation.messages.begin(), conversation.messages.begin() + count);
}

Conversation start_of(const Conversation& conversation, size_t count) {
  return {first_messages(conversation, count),
          conversation.tools,
          {conversation.trained.begin(), conversation.trained.begin() + static_cast<int64_t>(count)}};
}

std::string_view trim(std::string_view text) {
  text.remove_prefix(utf8::leading_space(text));
  return text.substr(0, text.size() - utf8::trailing_space(text));
}

// What stands in a think block at the start of `content`. The opening tag may be missing.
std::string_view reasoning_in(std::string_view content) {
  const size_t end = content.find(kEndThink);
  std::string_view reasoning = trim(content.substr(0, end == std::string_view::npos ? 0 : end));
  if (reasoning.starts_with(kThink)) reasoning.remove_prefix(kThink.size());
  return trim(reasoning);
}

// Removes the reasoning from a message, wherever it holds it, and returns it.
std::string take_reasoning(Json& message) {
  const std::string content = message["content"];
  for (const char* key : {"reasoning_content", "thinking"}) {
    if (std::string reasoning(trim(message.value(key, ""))); !reasoning.empty()) {
      message.erase(key);
      return reasoning;
    }
  }
  if (const size_t end = content.find(kEndThink); end != std::string::npos) {
    const std::string_view rest = std::string_view(content).substr(end + kEndThink.size());
    message["content"] = rest.substr(utf8::leading_space(rest));
  }
  return std::string(reasoning_in(content));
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
      "text: {} becomes {} once the answer follows",
      index + 1, quote(part.substr(at)), quote(whole.substr(at)));
}

Json variables_of(const TemplateSource& source, const TextConfig& config, const TextOptions& options) {
  Json variables(config.named_tokens);
  if (options.thinking) variables.update(thinking_variables(source.text, *options.thinking));
  return variables;
}

}  // namespace

ChatFormat::ChatFormat(const TemplateSource& source, const TextConfig& config, const Tokenizer& tokenizer,
                       const TextOptions& options)
    : template_(source.text, source.name),
      variables_(variables_of(source, config, options)),
      stops_(config.stops),
      tokenizer_(&tokenizer),
      closing_token_(find_closing_token()),
      tool_support_(find_tool_support(source.text)) {
  if (closing_token_) stops_.insert(*closing_token_);
}

ChatFormat::Rendering ChatFormat::render(Json messages, const Json& tools, Ending ending) const {
  Json variables = variables_;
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

// A template that raises an error over tools has at least looked at them.
ToolSupport ChatFormat::find_tool_support(std::string_view source) const {
  constexpr const char* kQuestion = R"([{"role": "user", "content": "Hi."}])";
  constexpr const char* kTools =
      R"([{"type": "function", "function": {"name": "a_probe", "description": "", "parameters": {}}}])";
  constexpr const char* kCall = R"([{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "",
      "tool_calls": [{"type": "function", "function": {"name": "a_probe", "arguments": {}}}]}])";
  constexpr const char* kSystem =
      R"([{"role": "system", "content": "a_probe"}, {"role": "user", "content": "Hi."}])";
  const auto writes_probe = [&](const char* messages, const char* tools, bool on_error) {
    try {
      const Rendering sample = render(Json::parse(messages), Json::parse(tools), Ending::kFinished);
      return sample.text.find("a_probe") != std::string::npos;
    } catch (const Error&) {
      return on_error;
    }
  };
  const auto mentions = [&](std::string_view word) { return source.find(word) != std::string_view::npos; };
  return {.definitions = mentions("tools") && writes_probe(kQuestion, kTools, true),
          .calls = mentions("tool_calls") && writes_probe(kCall, "null", true),
          .system_message = writes_probe(kSystem, "null", false)};
}

Conversation ChatFormat::as_template_takes(const Conversation& conversation) const {
  if (!needs_spelling(conversation, tool_support_)) return conversation;
  if (!told_of_spelling_->exchange(true)) {
    inform(
        "The chat template has no place for tools or their calls, so they are written into the messages, in "
        "<tools> and <tool_call> tags");
  }
  return spell_tools(conversation, tool_support_);
}

// Templates skip what they have no place for. A value is in use if changing it changes the text.
void ChatFormat::check_nothing_dropped(const Conversation& conversation, const Rendering& whole,
                                       Ending ending, size_t first) const {
  const auto changes_text = [&](Json messages, const Json& tools) {
    try {
      return render(std::move(messages), tools, ending).text != whole.text;
    } catch (const Error&) {
      return true;  // the template looked at the value
    }
  };
  if (first == 0 && !conversation.tools.is_null() && !changes_text(conversation.messages, nullptr))
    fail("the model's chat template leaves out \"tools\"");
  for (size_t i = first; i < conversation.messages.size(); ++i) {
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
      if (whole.text.find(reasoning_in(message["content"].get_ref<const std::string&>())) ==
          std::string::npos)
        fail("message {}: the model's chat template leaves out this message's think block", i + 1);
    }
  }
}

// For a template whose prompt is not the start of the finished conversation: the prompt, then the last
// message as the template writes it. Mistral's moves the system message, and DeepSeek's opens a think block.
ChatFormat::Rendering ChatFormat::graft_answer(Conversation so_far, const Rendering& prompt) const {
  const size_t index = so_far.messages.size() - 1;
  // A stand-in for the message shows where its header ends.
  Json messages = so_far.messages;
  messages[index] = {{"role", "assistant"}, {"content", "?"}};
  Rendering header = render(std::move(messages), so_far.tools, Ending::kFinished);
  const size_t start = header.plain.empty() ? 0 : header.plain.back().end - 1;
  if (header.plain.empty() || header.text[start] != '?') fail_on_rewrite(index, prompt.text, header.text);
  header.text.resize(start);
  header.plain.pop_back();

  // The prompt must end with that same header, and at most a think tag.
  const auto tail = [](const Rendering& rendering) {
    return std::string_view(rendering.text).substr(rendering.plain.empty() ? 0 : rendering.plain.back().end);
  };
  if (!tail(prompt).starts_with(tail(header))) fail_on_rewrite(index, prompt.text, header.text);
  const std::string_view opening = tail(prompt).substr(tail(header).size());
  if (!opening.empty() && trim(opening) != kThink) fail_on_rewrite(index, prompt.text, header.text);

  Rendering result = prompt;
  if (!opening.empty()) {
    result.text += take_reasoning(so_far.messages[index]);
    if (result.text.size() > prompt.text.size())
      result.plain.emplace_back(prompt.text.size(), result.text.size());
    result.text += fmt::format("\n{}\n\n", kEndThink);
  }
  const Rendering finished = render(so_far.messages, so_far.tools, Ending::kFinished);
  if (!finished.text.starts_with(header.text)) fail_on_rewrite(index, header.text, finished.text);
  check_nothing_dropped(so_far, finished, Ending::kFinished, index);
  const auto moved = [&](size_t at) { return std::max(at, start) - start + result.text.size(); };
  for (const ByteRange range : finished.plain) {
    if (range.end > start) result.plain.emplace_back(moved(range.begin), moved(range.end));
  }
  result.text.append(finished.text, start);
  return result;
}

ChatFormat::Answer ChatFormat::find_answer(const Conversation& conversation, size_t index,
                                           const Rendering& whole) const {
  if (index == 0)
    fail(
        "message 1 is the assistant's, so it has no prompt: put a message before it, or give it \"weight\": "
        "0");
  const Rendering prompt = render(first_messages(conversation, index), conversation.tools, Ending::kPrompt);
  // The conversation as it reads when this turn is its last.
  Rendering so_far =
      index + 1 == conversation.messages.size()
          ? whole
          : render(first_messages(conversation, index + 1), conversation.tools, Ending::kFinished);
  const bool grafted = !so_far.text.starts_with(prompt.text);
  if (grafted) so_far = graft_answer(start_of(conversation, index + 1), prompt);

  const size_t begin = prompt.text.size();
  const size_t data_end = std::max<size_t>(begin, so_far.plain.empty() ? 0 : so_far.plain.back().end);
  const std::string_view after = std::string_view(so_far.text).substr(data_end);
  const std::vector<Token> tokens = tokenizer_->encode(after);
  const auto stop = std::find_if(tokens.begin(), tokens.end(),
                                 [&](const Token& token) { return stops_.contains(token.id); });
  if (stop == tokens.end()) {
    fail(
        "message {}: the chat template puts no closing token after the assistant's text, so the model could "
        "not learn to stop",
        index + 1);
  }
  const size_t text_end =
      data_end + stop->range.begin - utf8::trailing_space(after.substr(0, stop->range.begin));
  return {std::move(so_far), {{begin, data_end + stop->range.end}, stop->id}, text_end, grafted};
}

std::optional<ChatFormat::Turn> ChatFormat::place_in(const Rendering& whole, const Answer& answer) {
  const size_t shared = shared_length(answer.rendering.text, whole.text);
  if (answer.grafted || shared < answer.text_end) return std::nullopt;
  if (shared >= answer.turn.range.end) return answer.turn;
  // The template closes only the last turn of a conversation, so this one is just its text.
  return Turn{{answer.turn.range.begin, answer.text_end}, std::nullopt};
}

ChatFormat::Rendering ChatFormat::checked_prompt(const Conversation& given) const {
  const Conversation conversation = as_template_takes(given);
  Rendering prompt = render(conversation.messages, conversation.tools, Ending::kPrompt);
  check_nothing_dropped(conversation, prompt, Ending::kPrompt);
  return prompt;
}

std::string ChatFormat::render_prompt(const Conversation& given) const { return checked_prompt(given).text; }

std::vector<int32_t> ChatFormat::encode_prompt(const Conversation& given) const {
  const Rendering prompt = checked_prompt(given);
  return ids_of(tokenizer_->encode(prompt.text, {.plain = prompt.plain}));
}

std::vector<Example> ChatFormat::encode_examples(const Conversation& given) const {
  const Conversation conversation = as_template_takes(given);
  const Rendering whole = render(conversation.messages, conversation.tools, Ending::kFinished);
  std::vector<Example> examples;
  std::vector<Turn> turns;  // those that can be trained within the whole
  Conversation rest = conversation;
  size_t split_bytes = 0, last_split = 0;
  for (size_t i = 0; i < conversation.messages.size(); ++i) {
    if (!conversation.trained[i]) continue;
    const Answer answer = find_answer(conversation, i, whole);
    if (const std::optional<Turn> turn = place_in(whole, answer)) {
      if (!turns.empty() && turn->range.begin < turns.back().range.end)
        fail(
            "message {}: cannot tell which tokens to train, because the chat template merges it with the one "
            "before",
            i + 1);
      turns.push_back(*turn);
      continue;
    }
    split_bytes += answer.rendering.text.size();
    if (split_bytes > kMaxSplitBytes) fail("the conversation is too long to train an answer at a time");
    if (!answer.grafted)
      check_nothing_dropped(start_of(conversation, i + 1), answer.rendering, Ending::kFinished, i);
    examples.push_back(tokenize(answer.rendering, {answer.turn}));
    rest.trained[i] = false;
    last_split = i;
  }
  if (examples.empty() || !turns.empty()) {
    check_nothing_dropped(rest, whole, Ending::kFinished);
    examples.push_back(tokenize(whole, turns));
  } else {
    const Conversation history = start_of(conversation, last_split);
    check_nothing_dropped(history, render(history.messages, history.tools, Ending::kPrompt), Ending::kPrompt);
  }
  return examples;
}

Example ChatFormat::tokenize(const Rendering& rendering, const std::vector<Turn>& turns) const {
  // A token must not join a header to an answer: when generating, the prompt ends with the header.
  std::vector<uint32_t> breaks;
  for (const Turn& turn : turns) breaks.insert(breaks.end(), {turn.range.begin, turn.range.end});
  const std::vector<Token> tokens =
      tokenizer_->encode(rendering.text, {.plain = rendering.plain, .breaks = breaks});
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
