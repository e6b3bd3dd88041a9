#pragma once

#include <string>
#include <vector>

namespace temper {

struct ToolCall {
  std::string name;
  std::string arguments;  // a JSON object: as the model wrote it, if it wrote JSON

  bool operator==(const ToolCall&) const = default;
};

// Some or all of what a model says. The texts are valid UTF-8.
struct AnswerPart {
  std::string reasoning, text;
  std::vector<ToolCall> calls;

  AnswerPart& operator+=(const AnswerPart& more) {
    reasoning += more.reasoning;
    text += more.text;
    calls.insert(calls.end(), more.calls.begin(), more.calls.end());
    return *this;
  }
  bool operator==(const AnswerPart&) const = default;
};

}  // namespace temper
