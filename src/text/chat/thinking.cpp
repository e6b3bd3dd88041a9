#include "text/chat/thinking.h"

#include <fmt/format.h>

#include "base/strings.h"
#include "base/utf8.h"
#include "text/chat/rendering.h"
#include "text/jinja/template.h"

namespace temper {

Json thinking_variables(std::string_view source, bool on) {
  const jinja::Template parsed(source, "the chat template");
  const auto has_string = [&](std::string_view text) {
    return contains(source, fmt::format("'{}'", text)) || contains(source, fmt::format("\"{}\"", text));
  };
  if (parsed.reads("enable_thinking")) return {{"enable_thinking", on}};
  if (parsed.reads("disable_reasoning")) return {{"disable_reasoning", !on}};  // Muse
  if (parsed.reads("reasoning_effort")) {
    // Mistral, Cohere, Hunyuan and Solar. gpt-oss has no level that means off.
    for (const char* off : {"none", "no_think", "minimal"}) {
      if (has_string(off)) return {{"reasoning_effort", on ? "high" : off}};
    }
  }
  if (parsed.reads("thinking_budget")) return {{"thinking_budget", on ? -1 : 0}};  // Seed-OSS
  if (parsed.reads("thinking_mode") && has_string("disabled"))
    return {{"thinking_mode", on ? "enabled" : "disabled"}};  // MiniMax
  if (parsed.reads("thinking")) return {{"thinking", on}};    // DeepSeek V3.1, Granite 3, Kimi
  return Json::object();
}

ThinkSplit split_think_block(std::string_view content) {
  const size_t end = content.find(kEndThink);
  if (end == std::string_view::npos) return {std::nullopt, content};
  std::string_view reasoning = utf8::trim(content.substr(0, end));
  if (reasoning.starts_with(kThink)) {
    reasoning.remove_prefix(kThink.size());
  } else if (!reasoning.empty() && sets_off_a_mention(content[end - 1])) {
    return {std::nullopt, content};
  }
  const std::string_view rest = content.substr(end + kEndThink.size());
  return {utf8::trim(reasoning), rest.substr(utf8::leading_space(rest))};
}

}  // namespace temper
