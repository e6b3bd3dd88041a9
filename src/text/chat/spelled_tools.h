#pragma once

#include "text/chat/conversation.h"

namespace temper {

// What a chat template has a place for.
struct ToolSupport {
  bool definitions = true;
  bool calls = true;  // and their results
  bool system_message = true;
};

// Whether the conversation has tools or calls that the template would leave out.
bool needs_spelling(const Conversation& conversation, const ToolSupport& support);

// The same conversation with whatever the template has no place for written into its messages, in the tags
// of the Hermes format, which many servers parse.
Conversation spell_tools(const Conversation& conversation, const ToolSupport& support);

// Lines of Jinja that do the same to `messages` and `tools`, to stand before a template that is exported.
std::string tool_spelling_in_jinja(const ToolSupport& support);

}  // namespace temper
