#pragma once

#include "text/chat/chat_markers.h"

namespace temper {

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
