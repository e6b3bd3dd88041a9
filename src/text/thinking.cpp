#include "text/thinking.h"

#include "text/jinja/template.h"

namespace temper {

Json thinking_variables(std::string_view source, bool on) {
  const jinja::Template parsed(source, "the chat template");
  if (parsed.reads("enable_thinking")) return {{"enable_thinking", on}};
  // Other templates have levels of effort, and none that means off.
  if (parsed.reads("reasoning_effort") && source.find("'none'") != std::string_view::npos)
    return {{"reasoning_effort", on ? "high" : "none"}};                           // Mistral
  if (parsed.reads("thinking_budget")) return {{"thinking_budget", on ? -1 : 0}};  // Seed-OSS
  if (parsed.reads("thinking")) return {{"thinking", on}};  // DeepSeek V3.1, Granite 3, Kimi
  return Json::object();
}

}  // namespace temper
