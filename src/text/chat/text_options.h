#pragma once

#include <optional>
#include <set>
#include <string>

#include "base/files.h"
#include "base/option.h"

namespace temper {

struct TemplateSource {
  std::string text;
  std::string name;  // for messages
};

TemplateSource read_template_file(const Path& file);

// What a command or a tune changes of a model's own way with text.
struct TextOptions {
  std::optional<std::string> system;            // starts each conversation that has no system message
  bool inherit_system = true;                   // whether a run's own stands in where `system` is empty
  std::optional<bool> thinking;                 // the template's enable_thinking
  std::optional<TemplateSource> chat_template;  // one without text means none
  std::set<std::string> special_tokens;  // those that users' text may spell, which otherwise stays text
  Path adapter;  // a folder whose tokenizer files and template, where it has them, replace the model's

  // A run records these options as its codec has resolved them: see text_record().
  void declare(OptionTable& table) {
    const auto add = table.section({"Text", ModelKind::kText, Recorded::kNo});
    add("system", system, "The system message of chats that have none",
        {.may_be_empty = true, .usual = "the one that the run's rows share", .label = "System message"});
    add("no-system", OptionField::negation(inherit_system), "Leave out the run's system message",
        {.excludes = {"system"}});
    add("thinking", OptionField::words(thinking, {{"on", true}, {"off", false}}),
        "Whether the model is asked to think first", {.usual = "the run's, or the template's"});
    add("chat-template",
        OptionField::text([this](const std::string& file) { chat_template = read_template_file(file); },
                          [this] { return chat_template ? chat_template->name : ""; }),
        "A Jinja template",
        {.placeholder = "FILE", .path = PathRole::kPath, .usual = "the run's, or the model's"});
    add("special-tokens", special_tokens,
        "Special tokens that text may spell, such as labels; others stay text", {.usual = "the run's"});
  }
};

}  // namespace temper
