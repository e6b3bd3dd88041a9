#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/chat/conversation.h"
#include "text/chat/rendering.h"
#include "text/chat/spelled_tools.h"
#include "text/chat/thinking.h"
#include "text/files/text_config.h"
#include "text/jinja/template.h"

namespace temper {

enum class ChatEnding { kFinished, kPrompt };

// The texts of the sample conversations from which a template's ways are learnt.
namespace sample_chat {

constexpr const char* kQuestion = "Hello.";
constexpr const char* kReasoning = "A greeting.";
constexpr const char* kAnswer = "Good day.";
constexpr const char* kFunction = "a_probe";
constexpr const char* kCallId = "abcdefghi";  // Mistral's have nine characters

Json message(const char* role, std::string_view content);
Json calling(int calls);  // an assistant's message
Json result();            // of one call
Json tools();

}  // namespace sample_chat

// A chat template, given messages in the form that it expects. Samples show what that is.
class ChatRenderer {
 public:
  // A rendering that starts with `shared` bytes of the whole conversation's.
  struct Prefix {
    size_t shared;
    Rendering rest;
  };

  // `kwargs` have passed checked_template_kwargs(). Their strings are users' text, as messages are.
  ChatRenderer(const TemplateSource& source, const TextConfig& config, Json kwargs);

  void set_kwargs(Json kwargs) { kwargs_ = std::move(kwargs); }
  // Whether a key of the kwargs can change what is written.
  bool heeds(std::string_view key) const {
    return template_.reads(key) || (key == kEnableThinking && thinking_switch_.exists());
  }
  const ThinkingSwitch& thinking_switch() const { return thinking_switch_; }

  Rendering render(Json messages, const Json& tools, ChatEnding ending) const;
  // Nothing if the template raises an error.
  std::optional<Rendering> try_render(Json messages, const Json& tools, ChatEnding ending) const;
  // try_render(), after a system message if the template insists on one.
  std::optional<Rendering> sample(Json::array_t messages, ChatEnding ending,
                                  const Json& tools = nullptr) const;

  // The first `lengths[i]` messages, for ascending lengths, in time linear in the conversation's length. One
  // that is missing needs a render of its own.
  std::vector<std::optional<Prefix>> render_prefixes(const Conversation& conversation, const Rendering& whole,
                                                     std::span<const size_t> lengths,
                                                     ChatEnding ending) const;

  const ToolSupport& tool_support() const { return tool_support_; }
  // Those of kReasoningKeys that the template reads.
  const std::vector<std::string>& reasoning_keys() const { return reasoning_keys_; }
  // Whether the template takes reasoning only as a think block in the content, as SmolLM3's does.
  bool takes_think_block() const { return takes_think_block_; }
  // Whether the text beside a call is given as a message of its own, before the call. Gemma 4's template
  // would write it after the call's result, and end the turn there.
  bool needs_text_apart_from_calls() const { return dialect_.text_apart_from_calls; }
  // Puts an assistant's reasoning where the template reads it.
  void place_reasoning(Json& message) const;
  // Advice to end the error about reasoning that the template has no place for. May be empty.
  std::string_view thinking_advice() const;

 private:
  struct Dialect {
    bool needs_system = false;     // some templates insist on a system message, as others forbid one
    bool needs_tools = false;      // a list, even if it is empty
    bool content_parts = false;    // content is a list of typed parts, as for vision models
    bool needs_reasoning = false;  // every answer has reasoning_content, even if it is empty
    bool arguments_as_text = false;
    bool text_apart_from_calls = false;
  };

  Json variables_for(ChatEnding ending) const;
  Json data_of(Json messages, const Json& tools) const;
  void find_dialect();
  void find_tool_support(std::string_view source);
  void find_reasoning_keys();
  void find_reasoning_habits(std::string_view source);

  jinja::Template template_;
  ThinkingSwitch thinking_switch_;
  Json named_tokens_, kwargs_;
  Dialect dialect_;
  ToolSupport tool_support_;
  std::vector<std::string> reasoning_keys_;
  bool takes_think_block_ = false;
  bool needs_block_as_key_ = false;    // it would write a think block in the content as the answer
  bool reasons_beside_calls_ = false;  // to gpt-oss, a text beside a call is reasoning, and it takes only one
  bool knows_reasoning_ = false;
};

// Templates skip what they have no place for. These checks throw an Error if that would lose users' text.

// The template writes the content and each call of the messages from `first` on, and the tools if that is
// all of them. Reasoning is meant to drop out of the history. The content of a message that is `trained` is
// left to check_answer_kept.
void check_nothing_dropped(const ChatRenderer& renderer, const Conversation& conversation, ChatEnding ending,
                           size_t first = 0);

// `written` has the message's reasoning and content unchanged, apart from white space at their ends.
void check_answer_kept(const ChatRenderer& renderer, const Json& message, const Rendering& written);

}  // namespace temper
