#include "jobs/export/usage.h"

#include <fmt/format.h>

#include "base/json.h"
#include "run/run_record.h"
#include "text/chat/spelled_tools.h"
#include "text/chat/thinking.h"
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

// llama.cpp and Ollama always say whether to think, and by default say yes. So "off" cannot be a mere
// default.
std::string thinking_lines(const std::string& source, bool on) {
  std::string lines;
  const Json variables = thinking_variables(source, on);
  for (const auto& [name, value] : variables.items()) {
    const std::string set = fmt::format("{{%- set {} = {} %}}", name, to_text(value));
    lines += on ? fmt::format("{{%- if {} is not defined %}}{}{{%- endif %}}\n", name, set) : set + "\n";
  }
  return lines;
}

}  // namespace

Usage::Usage(const ModelSource& source, const TextCodec& codec, const SamplingSettings& given)
    : codec(codec), sampling(given.over(stated_sampling(source).over({}))) {
  if (!source.record) return;
  // A record that does not say may have had tools. Lines for them change no other chat.
  spells_tools = codec.has_chat_template() && source.record->text.spelled_tools;
  longest_row = source.record->text.longest_row.value_or(0);
}

std::string Usage::exported(const TemplateSource& chat_template) const {
  const TextOptions& options = codec.options();
  std::string lines;
  if (options.system) lines += system_lines(*options.system);
  if (options.thinking) lines += thinking_lines(chat_template.text, *options.thinking);
  if (spells_tools) lines += tool_spelling_in_jinja(codec.tool_support());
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
