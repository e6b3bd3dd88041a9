#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "text/chat/chat_renderer.h"

namespace temper {

// How a chat template starts and ends turns, as samples show.
struct ChatMarkers {
  std::set<int32_t> stops;  // the model's, and the tokens with which the template closes a text or a call
  // What ends a text or a call that the template leaves without a stop token: what it writes up to the one
  // that comes before the next message, or else EOS. A closure is empty if the model has neither.
  std::string text_closure, call_closure;

  std::vector<std::string> openers;  // what a rendered chat may start with
  std::string joint;                 // between a question and its answer

  // Whether `text` is plainly a chat that this template has rendered.
  bool is_rendered_chat(std::string_view text) const;
};

ChatMarkers find_chat_markers(const ChatRenderer& renderer, const TextConfig& config,
                              const Tokenizer& tokenizer);

// The first token of `text` that is one of `stops`.
std::optional<Token> first_stop(std::string_view text, const std::set<int32_t>& stops,
                                const Tokenizer& tokenizer);

// What a model should write for the last message of `so_far` after `prompt`, where the template's finished
// conversation does not start with that prompt: Mistral's moves the system message, DeepSeek's prompt opens a
// think block, and Gemma 4's holds an empty one. Throws an Error if that cannot be told for certain.
Rendering graft_answer(const ChatRenderer& renderer, const ChatMarkers& markers, const Conversation& so_far,
                       const Rendering& prompt);

// Whether `written` is `prompt` and then `message`, and does not close at once a think block that the message
// has reasoning for.
bool continues_prompt(std::string_view prompt, std::string_view written, const Json& message);

// Whether the prompt ends with a think block that is closed, so that the answer follows at once.
bool closes_think_block(const Rendering& prompt);

[[noreturn]] void fail_on_reasoning(const ChatRenderer& renderer);

}  // namespace temper
