#include "text/chat/thinking.h"

#include <fmt/format.h>

#include <array>

#include "base/strings.h"
#include "base/utf8.h"
#include "text/chat/rendering.h"
#include "text/jinja/template.h"

namespace temper {

ThinkingSwitch::ThinkingSwitch(std::string_view source) {
  const jinja::Template parsed(source, "the chat template");
  const auto has_string = [&](std::string_view text) {
    return contains(source, fmt::format("'{}'", text)) || contains(source, fmt::format("\"{}\"", text));
  };
  const auto offer = [&](const char* name, Json on, Json off) {
    if (exists() || !parsed.reads(name)) return;
    name_ = name;
    on_ = std::move(on);
    off_ = std::move(off);
  };
  offer(kEnableThinking, true, false);
  offer("disable_reasoning", false, true);  // Muse
  // Mistral, Cohere, Hunyuan and Solar. gpt-oss has no level that means off.
  for (const char* off : {"none", "no_think", "minimal"}) {
    if (has_string(off)) offer("reasoning_effort", "high", off);
  }
  offer("thinking_budget", -1, 0);                                            // Seed-OSS
  if (has_string("disabled")) offer("thinking_mode", "enabled", "disabled");  // MiniMax
  offer("thinking", true, false);  // DeepSeek V3.1, Granite 3, Kimi
}

std::optional<bool> ThinkingSwitch::setting_in(const Json& variables) const {
  if (exists() && variables.contains(name_)) return variables[name_] != off_;
  if (variables.contains(kEnableThinking)) return variables[kEnableThinking] == true;
  return std::nullopt;
}

void ThinkingSwitch::set(Json& variables, bool on) const {
  if (exists() && !(variables.contains(name_) && setting_in(variables) == on))
    variables[name_] = on ? on_ : off_;
}

std::span<const ThinkTags> known_think_tags() {
  static const std::array<ThinkTags, 3> tags{{{std::string(kThink), std::string(kEndThink)},
                                              {"<|channel>thought", "<channel|>"},
                                              {"[THINK]", "[/THINK]"}}};
  return tags;
}

ThinkSplit split_think_block(std::string_view content) {
  const auto split_at = [&](size_t begin, size_t end, size_t tag_bytes) {
    const std::string_view rest = content.substr(end + tag_bytes);
    return ThinkSplit{utf8::trim(content.substr(begin, end - begin)), rest.substr(utf8::leading_space(rest))};
  };
  const std::string_view trimmed = utf8::trim(content);
  for (const auto& [open, close] : known_think_tags()) {
    if (!trimmed.starts_with(open)) continue;
    const size_t begin = content.find(open) + open.size(), end = content.find(close, begin);
    if (end != std::string_view::npos) return split_at(begin, end, close.size());
  }
  const size_t end = content.find(kEndThink);
  if (end == std::string_view::npos ||
      (!trimmed.starts_with(kEndThink) && sets_off_a_mention(content[end - 1])))
    return {std::nullopt, content};
  return split_at(0, end, kEndThink.size());
}

}  // namespace temper
