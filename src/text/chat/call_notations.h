#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"
#include "text/chat/answer_part.h"
#include "text/chat/answer_syntax.h"

// Reads one tool call off the front of marked text. A function that finds nothing may leave the text
// anywhere.
namespace temper {

// The "properties" of each tool's parameters, by its name.
using OfferedTools = std::map<std::string, Json, std::greater<>>;
OfferedTools offered_tools(const Json& tools);

enum class PartMatch { kNo, kSoFar, kWhole };

// `part` is one of a CallSyntax's. The white space after it stays.
PartMatch take_part(std::string_view& text, std::string_view part);

// A valid JSON object, as it is written.
std::optional<std::string> take_json_object(std::string_view& text);

// Arguments are within parse_json()'s limits.
std::optional<ToolCall> take_call(std::string_view& text, const CallSyntax& syntax,
                                  const OfferedTools& tools);

}  // namespace temper
