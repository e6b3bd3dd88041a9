#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "text/chat/answer_part.h"
#include "text/chat/call_notations.h"
#include "text/chat/stream_decoder.h"

namespace temper {

// Takes generated tokens apart, as they come, into reasoning, text and tool calls. What may become markup is
// held back, and a call comes whole. Reasoning has no white space at its ends, nor the text after it at its
// start. What is not wholly a run of valid calls to the offered tools stays text.
class AnswerReader {
 public:
  // For text that is no chat's answer, and has no markup. The codec must outlive the reader.
  AnswerReader(const TextCodec& codec, bool continues_text);
  // For the answer to a chat's `prompt`, which may end in an open think block. `tools` may be null.
  AnswerReader(const TextCodec& codec, std::span<const int32_t> prompt, const Json& tools);

  AnswerPart push(int32_t id);
  AnswerPart finish();

  bool in_reasoning() const { return state_ == State::kReasoning; }

 private:
  // kStart is before a think block or a channel's header, and kToolMessage the body of a message to a tool.
  enum class State { kStart, kHeader, kReasoning, kText, kToolMessage };

  bool step(bool last);  // returns whether there may be more to do
  bool read_start(bool last);
  bool read_header(bool last);
  bool read_body(bool last);
  void open_think_block(const ThinkTags& tags);
  void enter(State state);

  void add_reasoning(std::string_view marked_text);
  void add_text(std::string_view marked_text);
  void release_text(std::string_view marked_text);
  void finish_tool_message();
  void finish_calls();

  const TextCodec* codec_;
  const AnswerSyntax* syntax_;
  OfferedTools tools_;
  StreamDecoder decoder_;

  const ThinkTags* opened_by_prompt_ = nullptr;  // the model may write the tag again
  State state_ = State::kText;
  std::vector<std::string> ends_;  // of the body that is being read
  std::string unread_;             // marked text
  std::string maybe_calls_;        // marked text from where a call may start, or a message to a tool
  std::string recipient_;
  std::string reasoning_gap_, text_gap_;  // white space that counts only if more follows
  bool has_reasoning_ = false, has_text_ = false, skips_blanks_ = false;
  AnswerPart ready_;
};

// The example with only those targets that are reasoning or its tags. It may be left with none.
Example reasoning_of(Example example, const TextCodec& codec);

}  // namespace temper
