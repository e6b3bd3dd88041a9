#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "text/chat/chat_markers.h"
#include "text/chat/chat_renderer.h"
#include "text/chat/example.h"

namespace temper {

// A chat template with its tokenizer: conversations to ids, and which of them the assistant wrote.
//
// An assistant turn starts where the template's prompt for it ends, and runs to the first stop token after
// its text. A turn that reads otherwise in the whole conversation is trained in an example of its own, after
// the prompt that generation would give it.
class ChatFormat {
 public:
  // The tokenizer must outlive the format.
  ChatFormat(const TemplateSource& source, const TextConfig& config, const Tokenizer& tokenizer,
             const Json& kwargs = Json::object());

  // The same format with other chat_template_kwargs. The template is not probed again.
  ChatFormat with(Json kwargs) const;

  const ChatRenderer& renderer() const { return renderer_; }
  const ChatMarkers& markers() const { return markers_; }
  const ToolSupport& tool_support() const { return renderer_.tool_support(); }
  bool has_spelled_tools() const { return *told_of_spelling_; }

  std::string render_prompt(const Conversation& given) const;
  std::vector<int32_t> encode_prompt(const Conversation& given) const;
  std::vector<Example> encode_examples(const Conversation& given) const;

 private:
  struct Turn {
    ByteRange range;
    int32_t closing_token;
    size_t message;
  };
  // An assistant's message as generation would write it.
  struct Answer {
    Rendering rendering;  // its prompt, then the message
    Turn turn;
    size_t text_end;       // before the closing token and any space that leads to it
    bool grafted = false;  // the template itself never writes the two together
  };

  // The conversation with its tools spelled as text if the template has no place for them, and with reasoning
  // under the key that the template reads.
  Conversation as_template_takes(const Conversation& conversation) const;
  Rendering checked_prompt(const Conversation& given) const;

  // `written` is `prompt` and then the message `index`.
  Answer finish_answer(const Conversation& conversation, size_t index, const Rendering& prompt,
                       Rendering written) const;
  Answer find_answer(const Conversation& conversation, size_t index, const Rendering& whole) const;
  // The turn within `whole`, if it reads the same there. The answer's rendering leaves out `skipped` bytes.
  std::optional<Turn> place_in(const Rendering& whole, const Answer& answer, size_t skipped = 0) const;
  // By message, the turns that can be placed without rendering the history again for each.
  std::vector<std::optional<Turn>> place_in_one_pass(const Conversation& conversation,
                                                     const Rendering& whole) const;
  Example tokenize(const Conversation& conversation, const Rendering& rendering,
                   const std::vector<Turn>& turns) const;

  ChatRenderer renderer_;
  ChatMarkers markers_;
  const Tokenizer* tokenizer_;
  std::shared_ptr<std::atomic<bool>> told_of_spelling_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace temper
