#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/example.h"
#include "text/jinja/template.h"
#include "text/spelled_tools.h"
#include "text/text_config.h"
#include "text/tokenizer/tokenizer.h"

namespace temper {

// A chat template with its tokenizer: conversations to ids, and which of them the assistant wrote.
//
// No marker strings are searched for. An assistant turn starts where the template's prompt for it ends, and
// runs to the first stop token after its text. A turn that reads otherwise in the whole conversation is
// trained in an example of its own, after the prompt that generation would give it.
class ChatFormat {
 public:
  // The tokenizer must outlive the format.
  ChatFormat(const TemplateSource& source, const TextConfig& config, const Tokenizer& tokenizer,
             const TextOptions& options = {});

  // The token that the template puts after an assistant's text.
  std::optional<int32_t> closing_token() const { return closing_token_; }

  const ToolSupport& tool_support() const { return tool_support_; }

  std::string render_prompt(const Conversation& given) const;
  std::vector<int32_t> encode_prompt(const Conversation& given) const;
  std::vector<Example> encode_examples(const Conversation& given) const;

 private:
  struct Rendering {
    std::string text;
    std::vector<ByteRange> plain;  // what came from the messages and tools
  };
  struct Turn {
    ByteRange range;
    std::optional<int32_t> closing_token;
  };
  // An assistant's message as generation would write it.
  struct Answer {
    Rendering rendering;  // its prompt, then the message
    Turn turn;
    size_t text_end;  // before the closing token and any space that leads to it
    bool grafted;     // the template itself never writes the two together
  };
  enum class Ending { kFinished, kPrompt };

  Rendering render(Json messages, const Json& tools, Ending ending) const;
  Rendering checked_prompt(const Conversation& given) const;
  std::optional<int32_t> find_closing_token() const;
  ToolSupport find_tool_support(std::string_view source) const;
  // With its tools written as text, if the template has no place for them.
  Conversation as_template_takes(const Conversation& conversation) const;
  // Of the messages from `first` on, and of the tools if that is all of them.
  void check_nothing_dropped(const Conversation& conversation, const Rendering& whole, Ending ending,
                             size_t first = 0) const;
  Answer find_answer(const Conversation& conversation, size_t index, const Rendering& whole) const;
  Rendering graft_answer(Conversation so_far, const Rendering& prompt) const;
  static std::optional<Turn> place_in(const Rendering& whole, const Answer& answer);
  Example tokenize(const Rendering& rendering, const std::vector<Turn>& turns) const;

  jinja::Template template_;
  Json variables_;  // those that are the same for every conversation
  std::set<int32_t> stops_;
  const Tokenizer* tokenizer_;
  std::optional<int32_t> closing_token_;
  ToolSupport tool_support_;
  std::unique_ptr<std::atomic<bool>> told_of_spelling_ = std::make_unique<std::atomic<bool>>(false);
};

}  // namespace temper
