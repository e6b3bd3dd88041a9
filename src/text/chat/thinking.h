#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/json.h"

namespace temper {

constexpr std::string_view kThink = "<think>";
constexpr std::string_view kEndThink = "</think>";

// Among chat_template_kwargs, this stands for the template's own switch, whatever that is called.
constexpr const char* kEnableThinking = "enable_thinking";

// The variable that turns thinking on or off in a chat template.
class ThinkingSwitch {  // NOLINT(bugprone-exception-escape): Json's destructor allocates
 public:
  ThinkingSwitch() = default;
  explicit ThinkingSwitch(std::string_view source);

  bool exists() const { return !name_.empty(); }
  const std::string& name() const { return name_; }

  // Whether these variables ask for thinking, if they say.
  std::optional<bool> setting_in(const Json& variables) const;
  // A level that agrees already, such as a reasoning_effort, stays.
  void set(Json& variables, bool on) const;

 private:
  std::string name_;
  Json on_, off_;
};

struct ThinkTags {
  std::string open, close;
};

// <think>, Gemma 4's thought channel, and Mistral's [THINK].
std::span<const ThinkTags> known_think_tags();

// An assistant's content, less its think tags and the white space around them.
struct ThinkSplit {
  std::optional<std::string_view> reasoning;  // if it starts with a think block
  std::string_view answer;
};

// The block ends at the first closing tag. An opening <think> may be missing, as a prompt may hold that; but
// then a closing tag after a space or a quotation mark is one that the answer speaks of.
ThinkSplit split_think_block(std::string_view content);

}  // namespace temper
