#include "text/chat/spelled_tools.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace temper {
namespace {

std::string tagged(std::string_view tag, std::string_view text) {
  return fmt::format("<{0}>\n{1}\n</{0}>", tag, text);
}

std::string with_more(const std::string& first, std::string_view separator, const std::string& second) {
  return first.empty() || second.empty() ? first + second : fmt::format("{}{}{}", first, separator, second);
}

constexpr std::string_view kBeforeTools = "These functions are available:\n<tools>\n";
constexpr std::string_view kAfterTools =
    "\n</tools>\nCall one like this:\n<tool_call>\n{\"name\":...,\"arguments\":{...}}\n</tool_call>";

std::string definitions_of(const Json& tools) {
  std::string lines;
  for (const Json& tool : tools) lines = with_more(lines, "\n", to_text(tool));
  return fmt::format("{}{}{}", kBeforeTools, lines, kAfterTools);
}

void spell_calls(Json& message) {
  for (const Json& call : message["tool_calls"]) {
    const Json& function = call.contains("function") ? call.at("function") : call;
    const Json spelled{{"name", function.at("name")}, {"arguments", function.at("arguments")}};
    message["content"] = with_more(message["content"], "\n", tagged("tool_call", to_text(spelled)));
  }
  message.erase("tool_calls");
}

void add_definitions(Conversation& conversation, const std::string& text, bool in_system_message) {
  Json& first = conversation.messages.front();
  if (first["role"] == "system" || first["role"] == "developer") {
    first["content"] = with_more(first["content"], "\n\n", text);
  } else if (in_system_message) {
    add_default_system(conversation, text);
  } else {
    first["content"] = with_more(text, "\n\n", first["content"]);
  }
}

constexpr const char* kCallsInJinja =
    R"({%- set spelled = namespace(messages=[], text='', after_result=false) %}
{%- for message in messages %}
  {%- if message['role'] in ['tool', 'ipython'] %}
    {%- set result = '<tool_response>\n' + message['content'] + '\n</tool_response>' %}
    {%- set spelled.text = spelled.text + '\n' + result if spelled.after_result else result %}
    {%- set earlier = spelled.messages[:-1] if spelled.after_result else spelled.messages %}
    {%- set spelled.messages = earlier + [{'role': 'user', 'content': spelled.text}] %}
  {%- elif message['tool_calls'] %}
    {%- set spelled.text = message['content'] or '' %}
    {%- for tool_call in message['tool_calls'] %}
      {%- set called = tool_call['function'] or tool_call %}
      {%- set given = called['arguments'] %}
      {%- set spelled.text = spelled.text + ('\n' if spelled.text else '') + '<tool_call>\n{"name":' +
            (called['name'] | tojson) + ',"arguments":' +
            (given if given is string else given | tojson(separators=[',', ':'])) + '}\n</tool_call>' %}
    {%- endfor %}
    {%- set spelled.messages = spelled.messages + [{'role': message['role'], 'content': spelled.text,
          'reasoning_content': message['reasoning_content'] or message['thinking'] or message['reasoning'] or ''}] %}
  {%- else %}
    {%- set spelled.messages = spelled.messages + [message] %}
  {%- endif %}
  {%- set spelled.after_result = message['role'] in ['tool', 'ipython'] %}
{%- endfor %}
{%- set messages = spelled.messages %}
)";

std::string definitions_in_jinja(bool in_system_message) {
  return fmt::format(
      R"({{%- if tools %}}
  {{%- set offer = namespace(text='') %}}
  {{%- for tool in tools %}}
    {{%- set offer.text = offer.text + ('' if loop.first else '\n') + (tool | tojson(separators=[',', ':'])) %}}
  {{%- endfor %}}
  {{%- set offer.text = {} + offer.text + {} %}}
  {{%- set opening = messages[0]['content'] or '' %}}
  {{%- if messages[0]['role'] in ['system', 'developer'] %}}
    {{%- set offer.text = opening + ('\n\n' if opening else '') + offer.text %}}
    {{%- set messages = [{{'role': messages[0]['role'], 'content': offer.text}}] + messages[1:] %}}
  {{%- else %}}
    {{%- set messages = {} %}}
  {{%- endif %}}
  {{%- set tools = none %}}
{{%- endif %}}
)",
      to_text(kBeforeTools), to_text(kAfterTools),
      in_system_message
          ? "[{'role': 'system', 'content': offer.text}] + messages"
          : R"([{'role': messages[0]['role'], 'content': offer.text + ('\n\n' if opening else '') + opening}] + messages[1:])");
}

}  // namespace

std::string tool_spelling_in_jinja(const ToolSupport& support) {
  return (support.calls ? "" : kCallsInJinja) +
         (support.definitions ? "" : definitions_in_jinja(support.system_message));
}

bool needs_spelling(const Conversation& conversation, const ToolSupport& support) {
  const auto has_calls = [](const Json& message) { return message.contains("tool_calls"); };
  return (!support.definitions && !conversation.tools.is_null()) ||
         (!support.calls &&
          std::any_of(conversation.messages.begin(), conversation.messages.end(), has_calls));
}

Conversation spell_tools(const Conversation& conversation, const ToolSupport& support) {
  Conversation spelled{.tools = support.definitions ? conversation.tools : Json(),
                       .inserted = conversation.inserted};
  bool after_result = false;
  for (size_t i = 0; i < conversation.messages.size(); ++i) {
    Json message = conversation.messages[i];
    if (!support.calls && message.contains("tool_calls")) spell_calls(message);
    const bool is_result = !support.calls && (message["role"] == "tool" || message["role"] == "ipython");
    if (is_result)
      message = {{"role", "user"},
                 {"content", tagged("tool_response", message["content"].get<std::string>())}};
    // Results in a row are one message, since roles may have to alternate.
    if (std::exchange(after_result, is_result) && is_result) {
      Json& earlier = spelled.messages.back()["content"];
      earlier = with_more(earlier, "\n", message["content"]);
      continue;
    }
    spelled.messages.push_back(std::move(message));
    spelled.trained.push_back(conversation.trained[i]);
  }
  if (!support.definitions && !conversation.tools.is_null())
    add_definitions(spelled, definitions_of(conversation.tools), support.system_message);
  return spelled;
}

}  // namespace temper
