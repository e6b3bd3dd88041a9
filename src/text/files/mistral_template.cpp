#include "text/files/mistral_template.h"

#include <fmt/format.h>

namespace temper {
namespace {

constexpr const char* kMistralChat = R"(
{%- set questions = namespace(first=-1, last=-1) -%}
{%- for message in messages -%}
  {%- if message.role == 'user' -%}
    {%- set questions.first = loop.index0 if questions.first < 0 else questions.first -%}
    {%- set questions.last = loop.index0 -%}
  {%- endif -%}
{%- endfor -%}
{{- '<s>' -}}
{%- for message in messages -%}
  {%- if not loop.first and message.role in ['user', 'assistant'] and messages[loop.index0 - 1].role == message.role -%}
    {{- raise_exception('two messages in a row are the ' + message.role + "'s: join them") -}}
  {%- elif message.role == 'system' -%}
    {{- '[SYSTEM_PROMPT]' + message.content + '[/SYSTEM_PROMPT]' -}}
  {%- elif message.role == 'user' -%}
    {%- if tools and loop.index0 == (questions.first if version >= 13 else questions.last) -%}
      {{- '[AVAILABLE_TOOLS][' -}}
      {%- for tool in tools -%}
        {{- '{"type": "function", "function": {"name": ' + tool.function.name | tojson + ', "description": ' -}}
        {{- (tool.function.description or '') | tojson + ', "parameters": ' + (tool.function.parameters or {}) | tojson -}}
        {{- '}}]' if loop.last else '}}, ' -}}
      {%- endfor -%}
      {{- '[/AVAILABLE_TOOLS]' -}}
    {%- endif -%}
    {{- '[INST]' + message.content + '[/INST]' -}}
  {%- elif message.role == 'assistant' -%}
    {%- if version >= 13 and message.reasoning_content -%}
      {{- '[THINK]' + message.reasoning_content + '[/THINK]' -}}
    {%- endif -%}
    {{- (message.content or '').rstrip(' ') -}}
    {%- for each in message.tool_calls or [] -%}
      {%- set name, arguments = each.function.name, each.function.arguments | tojson -%}
      {%- if version >= 11 -%}
        {{- '[TOOL_CALLS]' + name + ('[CALL_ID]' + each.id if version < 13 and each.id else '') + '[ARGS]' + arguments -}}
      {%- else -%}
        {{- ('[TOOL_CALLS][' if loop.first else ', ') + '{"name": ' + name | tojson + ', "arguments": ' + arguments -}}
        {{- (', "id": ' + each.id | tojson if each.id else '') + ('}]' if loop.last else '}') -}}
      {%- endif -%}
    {%- endfor -%}
    {{- '</s>' -}}
  {%- elif message.role == 'tool' -%}
    {%- if version < 13 and not message.tool_call_id -%}
      {{- raise_exception("a tool's result needs a tool_call_id") -}}
    {%- endif -%}
    {{- '[TOOL_RESULTS]' + (message.tool_call_id + '[TOOL_CONTENT]' if version < 13 else '') + message.content + '[/TOOL_RESULTS]' -}}
  {%- else -%}
    {{- raise_exception('the roles are system, user, assistant and tool') -}}
  {%- endif -%}
{%- endfor -%})";

}  // namespace

std::optional<TemplateSource> mistral_chat_template(int version) {
  if (version != 7 && version != 11 && version != 13) return std::nullopt;
  return TemplateSource{fmt::format("{{%- set version = {} -%}}{}", version, kMistralChat),
                        fmt::format("Mistral's chat format v{}", version)};
}

}  // namespace temper
