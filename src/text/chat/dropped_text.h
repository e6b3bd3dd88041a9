#pragma once

#include "text/chat/chat_renderer.h"

// Templates skip what they have no place for. These checks throw an Error if that would lose users' text.
namespace temper {

// The template writes the content and each call of the messages from `first` on, and the tools if that is
// all of them. Reasoning is meant to drop out of the history. The content of a message that is `trained` is
// left to check_answer_kept.
void check_nothing_dropped(const ChatRenderer& renderer, const Conversation& conversation, ChatEnding ending,
                           size_t first = 0);

// `written` has the message's reasoning and content unchanged, apart from white space at their ends.
void check_answer_kept(const ChatRenderer& renderer, const Json& message, const Rendering& written);

}  // namespace temper
