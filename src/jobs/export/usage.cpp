#include "jobs/export/usage.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/json.h"
#include "run/run_record.h"
#include "text/chat/chat_renderer.h"
#include "text/chat/template_kwargs.h"
#include "text/files/gguf_text.h"
#include "text/files/text_config.h"

namespace temper {
namespace {

// In the escapes that Jinja and llama.cpp's interpreter share.
std::string jinja_string(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\' || c == '\n' || c == '\r') quoted += '\\';
    quoted += c == '\n' ? 'n' : c == '\r' ? 'r' : c;
  }
  return quoted + '"';
}

std::string system_lines(const std::string& system) {
  return "{%- if messages[0]['role'] not in ['system', 'developer'] %}\n"
         "{%- set messages = [{'role': 'system', 'content': " +
         jinja_string(system) + "}] + messages %}\n{%- endif %}\n";
}

std::string jinja_value(const Json& value) {
  if (value.is_string()) return jinja_string(value.get_ref<const std::string&>());
  if (!value.is_structured()) return value.is_null() ? "none" : to_text(value);
  std::string items;
  for (const auto& [key, item] : value.items())
    items +=
        (items.empty() ? "" : ", ") + (value.is_object() ? jinja_string(key) + ": " : "") + jinja_value(item);
  return value.is_object() ? "{" + items + "}" : "[" + items + "]";
}

// llama.cpp and Ollama always say whether to think, and by default say yes. So "off" cannot be a mere
// default.
std::string variable_lines(const TextCodec& codec, const std::string& source) {
  const jinja::Template parsed(source, "the chat template");
  const ThinkingSwitch thinking(source);
  Json variables = template_kwargs_over("", codec.options().chat_template_kwargs);
  if (codec.thinking()) thinking.set(variables, *codec.thinking());
  std::string lines;
  for (const auto& [name, value] : variables.get_ref<const Json::object_t&>()) {
    if (!parsed.reads(name)) continue;
    const std::string set = fmt::format("{{%- set {} = {} %}}", name, jinja_value(value));
    lines += name == thinking.name() && codec.thinking() == false
                 ? set + "\n"
                 : fmt::format("{{%- if {0} is not defined or {0} is none %}}{1}{{%- endif %}}\n", name, set);
  }
  return lines;
}

// Only a message that has its reasoning under a key that the template does not read is made anew.
std::string reasoning_key_lines(const std::vector<std::string>& read) {
  if (read.empty() || read.size() == kReasoningKeys.size()) return "";
  std::vector<std::string> own, others;
  for (const char* key : kReasoningKeys)
    (std::ranges::count(read, key) > 0 ? own : others).push_back(fmt::format("message['{}']", key));
  return fmt::format(R"({{%- set renamed = namespace(messages=[]) %}}
{{%- for message in messages %}}
  {{%- if ({0}) and not ({1}) and message['tool_calls'] %}}
    {{%- set renamed.messages = renamed.messages + [{{'role': message['role'], 'content': message['content'] or '', '{2}': {0}, 'tool_calls': message['tool_calls']}}] %}}
  {{%- elif ({0}) and not ({1}) %}}
    {{%- set renamed.messages = renamed.messages + [{{'role': message['role'], 'content': message['content'] or '', '{2}': {0}}}] %}}
  {{%- else %}}
    {{%- set renamed.messages = renamed.messages + [message] %}}
  {{%- endif %}}
{{%- endfor %}}
{{%- set messages = renamed.messages %}}
)",
                     fmt::join(others, " or "), fmt::join(own, " or "), read.front());
}

constexpr const char* kTextApartFromCalls = R"({%- set apart = namespace(messages=[]) %}
{%- for message in messages %}
  {%- if message['tool_calls'] and message['content'] %}
    {%- set apart.messages = apart.messages + [{'role': message['role'], 'content': message['content'],
          'reasoning_content': message['reasoning_content'] or message['reasoning'] or ''},
          {'role': message['role'], 'content': '', 'tool_calls': message['tool_calls']}] %}
  {%- else %}
    {%- set apart.messages = apart.messages + [message] %}
  {%- endif %}
{%- endfor %}
{%- set messages = apart.messages %}
)";

}  // namespace

Usage::Usage(const ModelSource& source, const TextCodec& codec, const SamplingSettings& given)
    : codec(codec), sampling(given.over(stated_sampling(source).over({}))) {
  if (!source.record) return;
  // A record that does not say may have had tools. Lines for them change no other chat.
  spells_tools = codec.has_chat_template() && source.record->text.spelled_tools;
  is_tune = codec.can_chat();
  has_learnt_reasoning = source.record->text.rows_think != false && source.record->text.thinking != false;
  longest_row = source.record->text.longest_row.value_or(0);
}

std::string Usage::exported(const TemplateSource& chat_template) const {
  const TextOptions& options = codec.options();
  std::string lines;
  if (options.system) lines += system_lines(*options.system);
  if (codec.can_chat()) lines += variable_lines(codec, chat_template.text);
  if (spells_tools) lines += tool_spelling_in_jinja(codec.tool_support());
  if (is_tune) {
    const ChatRenderer& renderer = codec.renderer(chat_template.text != codec.chat_template_source());
    if (has_learnt_reasoning) lines += reasoning_key_lines(renderer.reasoning_keys());
    if (renderer.needs_text_apart_from_calls()) lines += kTextApartFromCalls;
  }
  return lines + chat_template.text;
}

void Usage::add_to(GgufMetadata& metadata) const {
  const TextConfig& config = codec.config();
  if (config.chat_template) metadata.values[kGgufTemplateKey] = exported(*config.chat_template);
  if (config.tool_template)
    metadata.values[fmt::format("{}.tool_use", kGgufTemplateKey)] = exported(*config.tool_template);
  write_sampling(sampling, metadata);
}

}  // namespace temper
