#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat/thinking.h"

// How a model's answers hold reasoning and tool calls. That is learnt from what the chat template writes for
// sample answers, which is what the model was trained to write.
//
// Answers are read as marked text, in which a special token is its spelling between two bytes that UTF-8
// lacks. So the token [THINK] is markup, and the same seven characters are text.
namespace temper {

class StreamDecoder;
class TextCodec;

std::string marked(std::string_view token);
std::string without_tokens(std::string_view marked_text);
std::string with_tokens_spelled(std::string marked_text);
inline bool starts_with_token(std::string_view marked_text) { return marked_text.starts_with('\xFF'); }

// Of the special tokens, only `tokens` are marked. The others give nothing.
std::string decode_marked(const TextCodec& codec, std::span<const int32_t> ids,
                          const std::set<int32_t>& tokens);
std::string push_marked(StreamDecoder& decoder, const TextCodec& codec, int32_t id,
                        const std::set<int32_t>& tokens);

// In a part of a CallSyntax: where the model makes up an id for the call.
constexpr char kAnyId = '\1';

// Calls are: open CALL, any number of (between CALL), then close. White space may stand anywhere in these
// parts, or be missing.
struct CallSyntax {
  // What a CALL is.
  enum class Notation {
    kObject,       // {"name": NAME, "arguments": {...}}, in any order
    kJson,         // NAME middle {...}
    kPython,       // NAME middle (key='text', ...)
    kQuoteTokens,  // NAME middle {key:QUOTE text QUOTE, ...}, as in Gemma 4
    kTags,         // NAME middle, and for each argument: key_open KEY key_close VALUE value_close
  };

  Notation notation = Notation::kObject;
  std::string open, middle, close;
  std::optional<std::string> between;  // none if the template writes one call at most
  std::string quote, key_open, key_close, value_close;
  bool text_follows = false;  // the answer's text comes after its calls
};

// Harmony's answers, and Muse's, are messages: a header, `message`, a body, and one of `ends` before the
// next.
struct ChannelSyntax {
  std::string message;
  std::vector<std::string> ends;
};

struct AnswerSyntax {
  std::set<int32_t> tokens;  // the special tokens that have a part in it
  std::vector<ThinkTags> think_tags;
  bool has_own_tags = false;  // the template knows the first of them
  std::optional<ChannelSyntax> channels;
  std::vector<CallSyntax> calls;  // the template's first; with channels, what a message to a tool may hold
};

// What cannot be learnt is left out.
AnswerSyntax learn_answer_syntax(const TextCodec& codec, bool with_tools);

}  // namespace temper
