#pragma once

#include <string>
#include <vector>

#include "base/json.h"

// What the JSON values of a row stand for.
namespace temper {

using RowMember = Json::object_t::value_type;

bool is_blank(const Json& value);

// The messages that a value is, or that its text spells in JSON or Python; otherwise null.
Json messages_in(const Json& value, std::string_view field);

// Every text in a member, without the names of roles and with no blanks at its ends.
std::vector<std::string> texts_in(const RowMember& member);
bool all_are_within(const std::vector<std::string>& parts, const std::vector<std::string>& wholes);

// The first few keys, for a message.
std::string keys_of(const Json::object_t& members);

}  // namespace temper
