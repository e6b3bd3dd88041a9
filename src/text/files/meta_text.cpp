#include "text/files/meta_text.h"

namespace temper {
namespace {

constexpr const char* kLlama3Begin = "<|begin_of_text|>";

constexpr const char* kLlama2Chat = R"(
{%- set has_system = messages[0].role == 'system' -%}
{%- set turns = messages[1:] if has_system else messages -%}
{%- for turn in turns -%}
  {%- if turn.role != ['user', 'assistant'][loop.index0 % 2] -%}
    {{- raise_exception('after an optional system message, user and assistant must take turns') -}}
  {%- elif turn.role == 'assistant' -%}
    {{- ' ' + turn.content | trim + ' </s>' -}}
  {%- elif loop.first and has_system -%}
    {{- '<s>[INST] ' + ('<<SYS>>\n' + messages[0].content + '\n<</SYS>>\n\n' + turn.content) | trim + ' [/INST]' -}}
  {%- else -%}
    {{- '<s>[INST] ' + turn.content | trim + ' [/INST]' -}}
  {%- endif -%}
{%- endfor -%})";

constexpr const char* kLlama3Chat = R"(
{{- '<|begin_of_text|>' -}}
{%- for turn in messages -%}
  {%- if turn.role not in ['system', 'user', 'assistant'] -%}
    {{- raise_exception('the roles are system, user and assistant; for others, add a chat_template.jinja') -}}
  {%- endif -%}
  {{- '<|start_header_id|>' + turn.role + '<|end_header_id|>\n\n' + turn.content | trim + '<|eot_id|>' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|start_header_id|>assistant<|end_header_id|>\n\n' -}}
{%- endif -%})";

}  // namespace

TemplateSource meta_chat_template(const Tokenizer& tokenizer) {
  if (tokenizer.find_added(kLlama3Begin)) return {kLlama3Chat, "Llama 3's chat format"};
  return {kLlama2Chat, "Llama 2's chat format"};
}

void add_default_tokens(const Tokenizer& tokenizer, TextConfig& config) {
  const bool llama3 = tokenizer.find_added(kLlama3Begin).has_value();
  const auto fill = [&](const char* key, std::optional<int32_t>& id, const char* token) {
    if (!id) id = tokenizer.find_added(token);
    if (const auto spelling = tokenizer.spelling(id.value_or(-1)))
      config.named_tokens.emplace(key, *spelling);
  };
  fill("bos_token", config.bos, llama3 ? kLlama3Begin : "<s>");
  fill("eos_token", config.eos, llama3 ? "<|end_of_text|>" : "</s>");
  if (!llama3) return;
  for (const char* token : {"<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"})
    config.stops.insert(tokenizer.find_added(token).value());
}

}  // namespace temper
