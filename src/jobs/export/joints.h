#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "text/chat/codec.h"
#include "text/chat/thinking.h"

// What a chat template writes between the parts of a chat. The template is not read: it is run on probes,
// and the text between their parts is kept.
namespace temper {

// In a joint, these stand for the system's text, the list of tools, the id of the call or result before, and
// the name of the last call.
constexpr std::string_view kSystemMark = "Sys7c41e9";
constexpr std::string_view kToolsMark = "Tools7c41e9";
constexpr std::string_view kIdMark = "Id7c41e9x";  // Mistral's template wants nine characters
constexpr std::string_view kNameMark = "Name7c41e9";

// kFinalUser is a user's message that ends the chat, and kEnd the end of the prompt.
enum class Part { kStart, kUser, kFinalUser, kReasoning, kText, kName, kArguments, kResult, kEnd };

struct Place {
  Part before, after;
  bool current;  // `after` is in the user's last message, or later

  auto operator<=>(const Place&) const = default;
};

struct Variant {
  bool system, tools, thinking_off;

  auto operator<=>(const Variant&) const = default;
};

struct JsonStyle {
  bool spaces = false;  // after commas and colons
  int indent = 0;
  bool python = false;  // as Python prints a dict
};

// A call's arguments one by one, as in <parameter=key>value</parameter> or key='value'.
struct KeyedArguments {
  std::string before_key, after_key, after_value, separator;
  bool python_strings = false;  // in single quotes; else they are bare
  bool python_words = false;    // True, False and None
};

// Of tools' definitions. The second is Harmony's, and the third Qwen3-Coder's.
enum class ToolNotation { kJson, kTypescript, kXml };

struct ToolFormat {
  ToolNotation notation = ToolNotation::kJson;
  JsonStyle definitions, arguments;  // with `keyed`, the second is that of each list or object
  std::optional<KeyedArguments> keyed;
  bool bare_functions = false;  // without {"type": "function", "function": ...} around them
  std::string separator;        // between definitions
  bool quotes_results = false;
  std::string call_tag;  // with which the model starts a call; empty if it starts with the call's JSON
};

struct Joints {
  std::map<Place, std::map<Variant, std::string>> texts;  // none starts with the BOS that a tokenizer adds
  std::optional<ToolFormat> tools;
  std::optional<ThinkTags> think_tags;
};

// A joint is the text between two parts. Throws, with the reason, if the template's joints are not fixed.
// Tools and reasoning that do not fit are left out.
Joints learn_joints(const TextCodec& codec, bool with_tools);

// Whether the template has a switch for thinking, which the tune's prompts have off, by choice or by default.
bool has_thinking_off(const TextCodec& codec);

// The prompt that the chat template gives a conversation of one message, if it takes one.
std::optional<std::vector<int32_t>> sample_chat_prompt(const TextCodec& codec,
                                                       std::optional<bool> thinking = std::nullopt);

// A template for Ollama, in the language of Go's text/template, that can stand between a Modelfile's triple
// quotes.
std::string go_template(const Joints& joints);

}  // namespace temper
