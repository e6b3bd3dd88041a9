#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"
#include "base/json.h"
#include "text/chat/example.h"
#include "text/chat/text_options.h"

namespace temper {

class ChatRenderer;
class Tokenizer;
struct AnswerSyntax;
struct ModelText;
struct TextConfig;
struct ToolSupport;

// The tokenizers that have been read, by folder or GGUF file. Codecs that are made with one cache read each
// once, and share its vocabulary.
using TokenizerCache = std::map<Path, ModelText>;

// The one path between text and token ids, for training, evaluation and generation alike.
// Text must be UTF-8. A codec may be used from several threads at once.
class TextCodec {
 public:
  // `model` is a GGUF file or a folder. From a folder it reads tokenizer.json and, where present,
  // tokenizer_config.json, special_tokens_map.json, the chat templates, generation_config.json and
  // config.json. Needs no weights.
  explicit TextCodec(const Path& model, const TextOptions& options = {}, TokenizerCache* cache = nullptr);

  // Adds neither BOS nor EOS.
  std::vector<int32_t> encode(std::string_view text) const;
  // Starts with one BOS if the tokenizer adds one. Empty text gives the model's BOS alone.
  std::vector<int32_t> encode_raw_prompt(std::string_view text) const;
  // The chat template's text for `messages`, up to where the assistant's answer starts. `tools` may be null,
  // and so may `kwargs`, which are chat_template_kwargs over the options' own.
  std::string render_chat_prompt(const Json& messages, const Json& tools = nullptr,
                                 const Json& kwargs = nullptr) const;
  std::vector<int32_t> encode_chat_prompt(const Json& messages, const Json& tools = nullptr,
                                          const Json& kwargs = nullptr) const;

  // One BOS if the tokenizer adds one, the text and one EOS. Every token after the first is a target. The
  // text spells no special token, unless it is plainly a rendered chat or documents joined by EOS.
  Example encode_document(std::string_view text) const;
  // As encode_document(), but the targets are only the completion and its EOS.
  Example encode_completion(std::string_view prompt, std::string_view completion) const;
  // The targets are each assistant turn's text and closing token. `tools` may be null. There is one example,
  // unless the template rewrites earlier text: each turn that it would disturb then gets its own.
  std::vector<Example> encode_conversation(const Json& messages, const Json& tools,
                                           const Json& kwargs = nullptr) const;

  // Special tokens are shown.
  std::string decode(std::span<const int32_t> ids) const;
  // What a token stands for in the middle of a text, which need not be whole characters. A special token
  // gives its spelling, and an id without a token nothing.
  std::string token_bytes(int32_t id) const;

  bool is_stop(int32_t id) const;
  bool has_chat_template() const;
  bool can_chat() const;                            // it has one, and that is sound
  const std::string& chat_template_source() const;  // empty if there is none
  // The template for conversations with or without tools. Throws if there is no usable one.
  const ChatRenderer& renderer(bool with_tools = false) const;
  // What the template for conversations with tools has a place for. Throws likewise.
  const ToolSupport& tool_support() const;
  // The variables that a prompt gets, the switch for thinking among them. Throws likewise.
  Json template_kwargs() const;
  // Whether a key of chat_template_kwargs can change what a template writes.
  bool template_heeds(std::string_view key) const;
  bool has_thinking_switch() const;
  // Whether prompts ask for thinking, if the options or the tune's rows chose.
  std::optional<bool> thinking() const;
  // How answers hold reasoning and, `with_tools`, calls. It is learnt on first use.
  const AnswerSyntax& answer_syntax(bool with_tools = false) const;
  // Whether a conversation so far had tools that were written into its messages.
  bool has_spelled_tools() const;
  const Tokenizer& tokenizer() const;
  const TextConfig& config() const;  // its stops include the templates' closing tokens
  const TextOptions& options() const;

 private:
  Example encode_plain(std::string_view prompt, std::string_view completion) const;

  struct Parts;
  std::shared_ptr<const Parts> parts_;
};

}  // namespace temper
