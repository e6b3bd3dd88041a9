#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "text/chat/codec.h"

// Reads tool calls out of an answer. No model's format is known here: it is learnt from what the chat
// template writes for a call, which is what the model was trained to write.
namespace temper::server {

// Calls are: open NAME middle ARGUMENTS, any number of (between NAME middle ARGUMENTS), then close. ARGUMENTS
// is a JSON object. The parts are kept without white space, which may stand anywhere in them.
struct CallSyntax {
  std::string open, middle, close;
  std::optional<std::string> between;  // none if the template writes one call at most
};

// Nothing if the template writes calls in another shape.
std::optional<CallSyntax> learn_call_syntax(const TextCodec& codec);

struct ToolCall {
  std::string name;
  std::string arguments;  // as the model wrote them

  bool operator==(const ToolCall&) const = default;
};

// Splits an answer, as it streams, into text and the calls that end it. What is not wholly a run of valid
// calls to one of the `tools` stays text.
class CallReader {
 public:
  CallReader(CallSyntax syntax, std::set<std::string> tools)
      : syntax_(std::move(syntax)), tools_(std::move(tools)) {}

  // Returns the text that cannot be part of a call.
  std::string push(std::string_view text);

  struct Ending {
    std::string text;
    std::vector<ToolCall> calls;
  };
  Ending finish();

 private:
  std::vector<ToolCall> read_calls(std::string_view text) const;

  CallSyntax syntax_;
  std::set<std::string> tools_;
  std::string held_;
};

}  // namespace temper::server
