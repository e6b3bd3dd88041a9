#include "text/chat/chat_renderer.h"

#include "base/strings.h"
#include "base/utf8.h"
#include "text/chat/thinking.h"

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

}  // namespace

namespace sample_chat {

constexpr const char* kCallId = "abcdefghi";  // Mistral's have nine characters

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

ChatRenderer::ChatRenderer(const TemplateSource& source, const TextConfig& config, const TextOptions& options)
    : template_(source.text, source.name), variables_(config.named_tokens) {
  // Some templates write reasoning only while they are asked to think.
  const Json unset = variables_;
  const Json on = thinking_variables(source.text, true);
  variables_.update(on);
  find_dialect();
  find_reasoning_keys();
  using namespace sample_chat;
  const auto plain =
      sample({message("user", kQuestion), message("assistant", kAnswer)}, ChatEnding::kFinished);
  const bool mentions_block = contains(source.text, kEndThink);
  takes_think_block_ = reasoning_keys_.empty() && mentions_block && plain &&
                       !contains(plain->markup_after(kQuestion), kEndThink);
  variables_ = unset;
  if (options.thinking) variables_.update(thinking_variables(source.text, *options.thinking));
  may_think_more_ = !on.empty() && options.thinking != true && (mentions_block || !reasoning_keys_.empty());
  find_tool_support(source.text);
}

Json ChatRenderer::variables_for(ChatEnding ending) const {
  Json variables = variables_;
  variables["add_generation_prompt"] = ending == ChatEnding::kPrompt;
  variables["documents"] = nullptr;
  return variables;
}

Json ChatRenderer::data_of(Json messages, const Json& tools) const {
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
  Json data = {{"tools", tools.is_null() && dialect_.needs_tools ? Json::array() : tools},
               {"messages", nullptr}};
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
  jinja::RenderedPrefixes rendered = template_.render_prefixes(
      variables_for(ending), data_of(conversation.messages, conversation.tools), "messages", lengths);
  const size_t agreed = shared_length(rendered.start, whole.text);
  std::vector<std::optional<Prefix>> prefixes(lengths.size());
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

void ChatRenderer::find_tool_support(std::string_view source) {
  using namespace sample_chat;
  const Json question = message("user", kQuestion);
  const auto sample_call = [&] { return sample({question, calling(1)}, ChatEnding::kFinished); };
  if (!sample_call()) {
    dialect_.arguments_as_text = true;
    dialect_.arguments_as_text = sample_call().has_value();
  }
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
