#include "text/chat/chat_renderer.h"

#include <algorithm>
#include <utility>

#include "base/strings.h"
#include "base/utf8.h"

namespace temper {
namespace {

Rendering rendering_of(jinja::Rendered rendered) {
  if (!utf8::is_valid(rendered.text)) fail("the conversation is not valid UTF-8");
  Rendering result{std::move(rendered.text), {}};
  for (const jinja::Range range : rendered.data_ranges) {
    // A role is the template's to use, as in '<|' + role | upper + '|>'.
    if (!spells_role(std::string_view(result.text).substr(range.begin, range.end - range.begin)))
      result.plain.emplace_back(range.begin, range.end);
  }
  return result;
}

bool writes(const std::optional<Rendering>& rendering, std::string_view text) {
  return rendering && contains(rendering->text, text);
}

bool has_text_and_calls(const Json& message) {
  return message.contains("tool_calls") && !message.value("content", "").empty();
}

Json with_text_apart_from_calls(Json messages) {
  Json apart = Json::array();
  for (Json& message : messages) {
    if (has_text_and_calls(message)) {
      Json calls = {{"role", message["role"]}, {"content", ""}, {"tool_calls", message["tool_calls"]}};
      message.erase("tool_calls");
      apart.push_back(std::exchange(message, std::move(calls)));
    }
    apart.push_back(std::move(message));
  }
  return apart;
}

// As opposed to a truth value, a number or a word such as "high".
bool is_free_text(const Json& value) {
  const auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || c == '_'; };
  return value.is_structured() ||
         (value.is_string() && !std::ranges::all_of(value.get_ref<const std::string&>(), is_letter));
}

}  // namespace

namespace sample_chat {

Json message(const char* role, std::string_view content) { return {{"role", role}, {"content", content}}; }

Json calling(int calls) {
  const Json call = {{"id", kCallId},
                     {"type", "function"},
                     {"function", {{"name", kFunction}, {"arguments", Json::object()}}}};
  Json answer = message("assistant", "");
  answer["tool_calls"] = Json::array_t(calls, call);
  return answer;
}

Json result() { return {{"role", "tool"}, {"content", "Done."}, {"tool_call_id", kCallId}}; }

Json tools() {
  const Json parameters = {{"type", "object"}, {"properties", Json::object()}};
  return Json::array(
      {Json{{"type", "function"},
            {"function", {{"name", kFunction}, {"description", "A sample."}, {"parameters", parameters}}}}});
}

}  // namespace sample_chat

ChatRenderer::ChatRenderer(const TemplateSource& source, const TextConfig& config, Json kwargs)
    : template_(source.text, source.name),
      thinking_switch_(source.text),
      named_tokens_(config.named_tokens),
      kwargs_(kwargs) {
  thinking_switch_.set(kwargs_, true);  // some templates write reasoning only while they are asked to think
  find_dialect();
  find_reasoning_keys();
  find_tool_support(source.text);
  find_reasoning_habits(source.text);
  kwargs_ = std::move(kwargs);
}

std::string_view ChatRenderer::thinking_advice() const {
  const bool may_think_more = thinking_switch_.exists() && thinking_switch_.setting_in(kwargs_) != true;
  return knows_reasoning_ && may_think_more ? ": give --thinking on" : "";
}

void ChatRenderer::place_reasoning(Json& message) const {
  if (reasoning_keys_.empty() || message["role"] != "assistant") return;
  const auto is_given = [&](const std::string& key) { return !message.value(key, "").empty(); };
  const std::string& key = reasoning_keys_.front();
  const std::string content = message["content"];
  if (const char* given = reasoning_key_of(message)) {
    if (std::ranges::none_of(reasoning_keys_, is_given)) {
      const Json reasoning = message[given];
      message.erase(given);
      message[key] = reasoning;
    }
  } else if (const auto [reasoning, answer] = split_think_block(content); reasoning && needs_block_as_key_) {
    if (!reasoning->empty()) message[key] = *reasoning;
    message["content"] = answer;
  }
  if (reasons_beside_calls_ && message.contains("tool_calls") && is_given("content")) {
    message[key] = (is_given(key) ? message.value(key, "") + "\n\n" : "") + message.value("content", "");
    message["content"] = "";
  }
}

Json ChatRenderer::variables_for(ChatEnding ending) const {
  Json variables = named_tokens_;
  variables["add_generation_prompt"] = ending == ChatEnding::kPrompt;
  variables["documents"] = nullptr;
  // A template may write the switch's value as a part of its markup.
  if (const std::string& name = thinking_switch_.name();
      kwargs_.contains(name) && !is_free_text(kwargs_[name]))
    variables[name] = kwargs_[name];
  return variables;
}

Json ChatRenderer::data_of(Json messages, const Json& tools) const {
  if (dialect_.text_apart_from_calls) messages = with_text_apart_from_calls(std::move(messages));
  for (Json& message : messages) {
    if (dialect_.content_parts)
      message["content"] = Json::array({Json{{"type", "text"}, {"text", message["content"]}}});
    if (dialect_.needs_reasoning && message["role"] == "assistant") message.emplace(kReasoningKeys[0], "");
    if (!dialect_.arguments_as_text || !message.contains("tool_calls")) continue;
    for (Json& call : message["tool_calls"]) {
      Json& arguments = (call.contains("function") ? call["function"] : call)["arguments"];
      arguments = to_text(arguments);
    }
  }
  Json data = kwargs_;
  if (const std::string& name = thinking_switch_.name(); data.contains(name) && !is_free_text(data[name]))
    data.erase(name);
  data["tools"] = tools.is_null() && dialect_.needs_tools ? Json::array() : tools;
  data["messages"] = std::move(messages);
  return data;
}

Rendering ChatRenderer::render(Json messages, const Json& tools, ChatEnding ending) const {
  return rendering_of(template_.render(variables_for(ending), data_of(std::move(messages), tools)));
}

std::optional<Rendering> ChatRenderer::try_render(Json messages, const Json& tools, ChatEnding ending) const {
  try {
    return render(std::move(messages), tools, ending);
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::optional<Rendering> ChatRenderer::sample(Json::array_t messages, ChatEnding ending,
                                              const Json& tools) const {
  if (dialect_.needs_system) messages.insert(messages.begin(), sample_chat::message("system", "Be brief."));
  return try_render(std::move(messages), tools, ending);
}

std::vector<std::optional<ChatRenderer::Prefix>> ChatRenderer::render_prefixes(
    const Conversation& conversation, const Rendering& whole, std::span<const size_t> lengths,
    ChatEnding ending) const {
  std::vector<std::optional<Prefix>> prefixes(lengths.size());
  const Json& messages = conversation.messages;
  if (dialect_.text_apart_from_calls && std::any_of(messages.begin(), messages.end(), has_text_and_calls))
    return prefixes;  // the template would count otherwise
  jinja::RenderedPrefixes rendered = template_.render_prefixes(
      variables_for(ending), data_of(conversation.messages, conversation.tools), "messages", lengths);
  const size_t agreed = shared_length(rendered.start, whole.text);
  for (size_t i = 0; i < lengths.size(); ++i) {
    if (auto& prefix = rendered.prefixes[i]; prefix && prefix->shared <= agreed)
      prefixes[i] = {prefix->shared, rendering_of(std::move(prefix->rest))};
  }
  return prefixes;
}

void ChatRenderer::find_dialect() {
  using namespace sample_chat;
  const Json::array_t chat = {message("user", kQuestion), message("assistant", kAnswer)};
  for (const Dialect dialect : {Dialect{}, Dialect{.needs_system = true}, Dialect{.needs_tools = true},
                                Dialect{.content_parts = true}, Dialect{.needs_reasoning = true}}) {
    dialect_ = dialect;
    const std::optional<Rendering> rendering = sample(chat, ChatEnding::kFinished);
    if (writes(rendering, kQuestion) && writes(rendering, kAnswer)) return;
  }
  dialect_ = {};  // a conversation's own render will say what is wrong
}

void ChatRenderer::find_reasoning_keys() {
  using namespace sample_chat;
  for (const char* key : kReasoningKeys) {
    const auto is_written_in = [&](Json answer) {
      answer[key] = kReasoning;
      return writes(sample({message("user", kQuestion), answer}, ChatEnding::kFinished), kReasoning);
    };
    if (is_written_in(message("assistant", kAnswer)) || is_written_in(calling(1)))
      reasoning_keys_.emplace_back(key);
  }
}

void ChatRenderer::find_reasoning_habits(std::string_view source) {
  using namespace sample_chat;
  const auto after_question = [&](const Json& answer) {
    return sample({message("user", kQuestion), answer}, ChatEnding::kFinished);
  };
  knows_reasoning_ = contains(source, kEndThink) || !reasoning_keys_.empty();
  Json answer = message("assistant", kAnswer);
  if (reasoning_keys_.empty()) {
    const auto plain = after_question(answer);
    takes_think_block_ = knows_reasoning_ && plain && !contains(plain->markup_after(kQuestion), kEndThink);
    return;
  }
  const auto letters_of = [&](const Json& each) {
    return without_blanks(after_question(each).value_or(Rendering()).text);
  };
  answer[reasoning_keys_.front()] = kReasoning;
  const std::string block = fmt::format("{}{}{}{}", kThink, kReasoning, kEndThink, kAnswer);
  needs_block_as_key_ = letters_of(answer) != letters_of(message("assistant", block));

  Json reasoned = calling(1), spoken = calling(1);
  reasoned[reasoning_keys_.front()] = spoken["content"] = kReasoning;
  reasons_beside_calls_ =
      writes(after_question(spoken), kReasoning) && letters_of(reasoned) == letters_of(spoken);
}

void ChatRenderer::find_tool_support(std::string_view source) {
  using namespace sample_chat;
  const Json question = message("user", kQuestion);
  const auto sample_call = [&] { return sample({question, calling(1)}, ChatEnding::kFinished); };
  if (!sample_call()) {
    dialect_.arguments_as_text = true;
    dialect_.arguments_as_text = sample_call().has_value();
  }
  Json spoken = calling(1);
  spoken["content"] = kAnswer;
  if (const auto prompt = sample({question, spoken, result()}, ChatEnding::kPrompt); writes(prompt, kAnswer))
    dialect_.text_apart_from_calls =
        prompt->text.rfind(result().value("content", "")) < prompt->text.rfind(kAnswer);
  // A template that raises an error over tools has at least looked at them.
  const auto has_place = [](const std::optional<Rendering>& rendering) {
    return !rendering || writes(rendering, kFunction);
  };
  tool_support_ = {.definitions = contains(source, "tools") &&
                                  has_place(sample({question}, ChatEnding::kFinished, tools())),
                   .calls = contains(source, "tool_calls") && has_place(sample_call()),
                   .system_message = writes(try_render(Json::array({message("system", kFunction), question}),
                                                       nullptr, ChatEnding::kFinished),
                                            kFunction)};
}

}  // namespace temper
