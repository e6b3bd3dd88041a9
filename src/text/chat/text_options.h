#pragma once

#include <optional>
#include <set>
#include <string>

#include "base/files.h"

namespace temper {

struct TemplateSource {
  std::string text;
  std::string name;  // for messages
};

// What a command or a tune changes of a model's own way with text.
struct TextOptions {
  std::optional<std::string> system;            // starts each conversation that has no system message
  bool inherit_system = true;                   // whether a run's own stands in where `system` is empty
  std::optional<bool> thinking;                 // the template's enable_thinking
  std::optional<TemplateSource> chat_template;  // one without text means none
  std::set<std::string> special_tokens;  // those that users' text may spell, which otherwise stays text
  Path adapter;  // a folder whose tokenizer files and template, where it has them, replace the model's
};

}  // namespace temper
