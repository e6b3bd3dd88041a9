#pragma once

#include <array>
#include <string>
#include <vector>

#include "base/json.h"

namespace temper {

constexpr size_t kMaxMessages = 2000;

// The keys under which a message may hold its reasoning.
constexpr std::array<const char*, 3> kReasoningKeys = {"reasoning_content", "thinking", "reasoning"};

// Messages in the one form that chat templates are given: content is a string, tool-call arguments are an
// object, and keys without a value are gone.
struct Conversation {
  Json messages = Json::array();
  Json tools;                 // a list that is not empty, or null
  std::vector<bool> trained;  // by message: the assistant's, unless its weight is 0
  size_t inserted = 0;        // messages at the start that the caller did not write

  Conversation first(size_t count) const;
  std::string name_of(size_t index) const;  // "message 3", as the caller counts
  bool trains_reasoning() const;
};

// Takes messages as OpenAI's API and Transformers write them. An Error names the message, counting from 1.
Conversation parse_conversation(const Json& messages, const Json& tools);

// The first of kReasoningKeys under which the message has any, or null.
const char* reasoning_key_of(const Json& message);

// Puts a system message in front, unless the first message is the system's or the developer's.
void add_default_system(Conversation& conversation, const std::string& text);

// Whether `text` is a role's name in any letter case.
bool spells_role(std::string_view text);

}  // namespace temper
