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

// The value of --chat-template-kwargs, on one line. What is wrong with it is a UsageError.
std::string template_kwargs_argument(const std::string& text);

// What a command or a tune changes of a model's own way with text.
struct TextOptions {
  std::optional<std::string> system;            // starts each conversation that has no system message
  bool inherit_system = true;                   // whether a run's own stands in where `system` is empty
  std::optional<bool> thinking;                 // the template's enable_thinking
  std::optional<TemplateSource> chat_template;  // one without text means none
  std::set<std::string> special_tokens;  // those that users' text may spell, which otherwise stays text
  Path adapter;  // a folder whose tokenizer files and template, where it has them, replace the model's
  std::string chat_template_kwargs;  // a JSON object, or empty; `thinking` wins where they disagree
  bool inherit_kwargs = true;        // whether a run's own stand in for the keys that this lacks
  // Where nothing else sets the switch for thinking, a row has it on if it has reasoning, and a prompt has it
  // as the tune's rows had.
  bool thinking_by_row = true;
  std::optional<bool> rows_think;

  // A run records these options as its codec has resolved them: see text_record().
  void declare(OptionTable& table) {
    const auto add = table.section({"Text", ModelKind::kText, Recorded::kNo});
    add("system", system, "The system message of chats that have none",
        {.may_be_empty = true, .usual = "the one that the run's rows share", .label = "System message"});
    add("no-system", OptionField::negation(inherit_system), "Leave out the run's system message",
        {.excludes = {"system"}});
    add("thinking", OptionField::words(thinking, {{"on", true}, {"off", false}}),
        "Whether the model is asked to think first",
        {.usual = "for a row, whether it has reasoning; for a prompt, the run's or the template's"});
    add("chat-template-kwargs",
        OptionField::text(
            [this](const std::string& text) { chat_template_kwargs = template_kwargs_argument(text); },
            [this] { return chat_template_kwargs; }),
        R"(Variables for the template, such as {"reasoning_effort": "low"})",
        {.placeholder = "JSON", .usual = "the run's", .label = "Template variables"});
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
