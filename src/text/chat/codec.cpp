#include "text/chat/codec.h"

#include <algorithm>
#include <array>
#include <mutex>

#include "base/log.h"
#include "base/quote.h"
#include "base/utf8.h"
#include "formats/gguf/gguf.h"
#include "text/chat/answer_syntax.h"
#include "text/chat/chat_format.h"
#include "text/chat/conversation.h"
#include "text/chat/plain_text.h"
#include "text/chat/template_kwargs.h"
#include "text/files/gguf_text.h"
#include "text/files/text_config.h"

namespace temper {
namespace {

void ensure_prefix(std::vector<int32_t>& ids, const std::vector<int32_t>& prefix) {
  if (ids.size() < prefix.size() || !std::equal(prefix.begin(), prefix.end(), ids.begin()))
    ids.insert(ids.begin(), prefix.begin(), prefix.end());
}

ModelText read_own_text(const Path& model, TokenizerCache* cache) {
  if (cache != nullptr) {
    if (!cache->contains(model)) cache->emplace(model, read_own_text(model, nullptr));
    return cache->at(model);
  }
  if (is_gguf_file(model)) return text_from_gguf(read_gguf_metadata(model), model.string());
  Tokenizer tokenizer = read_tokenizer(model);
  TextConfig config = read_text_config(model, tokenizer);
  return {std::move(tokenizer), std::move(config)};
}

ModelText read_model_text(const Path& model, const TextOptions& options, TokenizerCache* cache) {
  ModelText text = read_own_text(model, cache);
  text.config.tokenizer_source = model;
  if (!options.adapter.empty() && has_tokenizer(options.adapter)) {
    const TextConfig base = std::move(text.config);
    text = read_own_text(options.adapter, cache);
    text.config.tokenizer_source = options.adapter;
    text.config.stops.insert(base.stops.begin(), base.stops.end());
    if (!text.config.bos) text.config.bos = base.bos;
    if (!text.config.eos) text.config.eos = base.eos;
    if (!text.config.chat_template && !text.config.tool_template) {
      text.config.chat_template = base.chat_template;
      text.config.tool_template = base.tool_template;
      text.config.named_tokens.insert(base.named_tokens.begin(), base.named_tokens.end());
    }
  } else if (!options.adapter.empty()) {
    check_no_new_tokens(options.adapter, text.tokenizer);
    read_chat_templates(options.adapter, text.config);
  }
  if (options.chat_template) {
    text.config.chat_template = options.chat_template->text.empty() ? std::nullopt : options.chat_template;
    text.config.tool_template.reset();
  }
  return text;
}

}  // namespace

struct TextCodec::Parts {
  // A template that cannot be used is an error only once it is needed: plain text still works.
  struct Chat {
    std::optional<ChatFormat> format;
    std::string error;
  };

  Parts(Path model, ModelText text, TextOptions given)
      : folder(std::move(model)),
        options(std::move(given)),
        kwargs(template_kwargs_over("", options.chat_template_kwargs)),
        tokenizer(std::move(text.tokenizer)),
        config(std::move(text.config)),
        chat(open_chat(config.chat_template)),
        tool_chat(open_chat(config.tool_template)) {
    for (const int32_t id : config.stops) {
      if (tokenizer.is_added(id)) tokenizer.mark_special(id);  // no message may hold one
    }
    for (const std::string& name : options.special_tokens) {
      const std::optional<int32_t> id = tokenizer.find_added(name);
      if (!id) fail("--special-tokens: {} has no special token {}", config.tokenizer_source, quote(name));
      tokenizer.allow_in_plain_text(*id, !config.stops.contains(*id) && id != config.bos);
    }
    if (!chat.format) return;
    if (options.thinking && !heeds(kEnableThinking))
      warn("the chat template has no switch for thinking, so --thinking changes nothing");
    for (const auto& [name, value] : kwargs.get_ref<const Json::object_t&>()) {
      if (!heeds(name))
        warn("--chat-template-kwargs: the chat template does not read {}, so that changes nothing",
             quote(name));
    }
  }

  bool heeds(std::string_view key) const {
    const auto does = [&](const Chat& each) { return each.format && each.format->renderer().heeds(key); };
    return does(chat) || does(tool_chat);
  }

  Chat open_chat(const std::optional<TemplateSource>& source) {
    if (!source) {
      return {.error = fmt::format(
                  "{}: the model has no chat template (in {}), so it takes only plain text", folder,
                  is_gguf_file(folder) ? kGgufTemplateKey : "chat_template.jinja or tokenizer_config.json")};
    }
    try {
      ChatFormat format(*source, config, tokenizer, kwargs);
      config.stops.insert(format.markers().stops.begin(), format.markers().stops.end());
      return {.format = std::move(format)};
    } catch (const Error& error) {
      return {.error = error.what()};
    }
  }

  const ChatFormat& format(bool with_tools) const {
    const Chat& chosen = config.tool_template && with_tools ? tool_chat : chat;
    if (!chosen.format) throw Error(chosen.error);
    return *chosen.format;
  }

  // `given` is a row's or a request's, and `otherwise` counts if neither it nor the options choose.
  std::optional<bool> thinking(const ThinkingSwitch& thinking_switch, const Json& given,
                               std::optional<bool> otherwise) const {
    for (const std::optional<bool> choice :
         {thinking_switch.setting_in(given), options.thinking, thinking_switch.setting_in(kwargs)}) {
      if (choice) return choice;
    }
    return otherwise;
  }

  struct Choice {  // NOLINT(bugprone-exception-escape): Json's destructor allocates
    Json kwargs;
    std::optional<bool> thinking;
  };
  Choice choose(const ChatFormat& chosen, const Json& unchecked, std::optional<bool> otherwise) const {
    const Json given = naming("chat_template_kwargs", [&] { return checked_template_kwargs(unchecked); });
    const ThinkingSwitch& thinking_switch = chosen.renderer().thinking_switch();
    Choice choice{kwargs, thinking(thinking_switch, given, otherwise)};
    choice.kwargs.update(given);
    if (choice.thinking) thinking_switch.set(choice.kwargs, *choice.thinking);
    return choice;
  }

  ChatFormat prompt_format(const Conversation& conversation, const Json& given) const {
    const ChatFormat& chosen = format(!conversation.tools.is_null());
    return chosen.with(choose(chosen, given, options.rows_think).kwargs);
  }

  Conversation read(const Json& messages, const Json& tools) const {
    Conversation conversation = parse_conversation(messages, tools);
    if (options.system) add_default_system(conversation, *options.system);
    return conversation;
  }

  Path folder;  // or GGUF file
  TextOptions options;
  Json kwargs;  // the options'
  Tokenizer tokenizer;
  TextConfig config;
  Chat chat, tool_chat;
  // Without tools, and with them.
  mutable std::array<std::once_flag, 2> syntax_learnt;
  mutable std::array<AnswerSyntax, 2> syntaxes;
};

TextCodec::TextCodec(const Path& model, const TextOptions& options, TokenizerCache* cache)
    : parts_(std::make_shared<const Parts>(model, read_model_text(model, options, cache), options)) {}

std::vector<int32_t> TextCodec::encode(std::string_view text) const {
  return ids_of(tokenizer().encode(text));
}

std::vector<int32_t> TextCodec::encode_raw_prompt(std::string_view text) const {
  std::vector<int32_t> ids = encode(text);
  ensure_prefix(ids, tokenizer().prefix());
  if (!ids.empty()) return ids;
  if (!parts_->config.bos)
    fail("{}: the prompt is empty, and the model has no BOS token to start from", parts_->folder);
  return {*parts_->config.bos};
}

std::string TextCodec::render_chat_prompt(const Json& messages, const Json& tools, const Json& kwargs) const {
  const Conversation conversation = parts_->read(messages, tools);
  return parts_->prompt_format(conversation, kwargs).render_prompt(conversation);
}

std::vector<int32_t> TextCodec::encode_chat_prompt(const Json& messages, const Json& tools,
                                                   const Json& kwargs) const {
  const Conversation conversation = parts_->read(messages, tools);
  return parts_->prompt_format(conversation, kwargs).encode_prompt(conversation);
}

Example TextCodec::encode_document(std::string_view text) const { return encode_plain("", text); }

Example TextCodec::encode_completion(std::string_view prompt, std::string_view completion) const {
  if (options().system && !has_chat_template())
    fail("{} has no chat template, so --system cannot be used", parts_->folder);
  Example example = encode_plain(prompt, completion);
  example.empty_prompt = utf8::trim(prompt).empty();
  return example;
}

Example TextCodec::encode_plain(std::string_view prompt, std::string_view completion) const {
  const std::optional<int32_t> eos = parts_->config.eos;
  if (!eos) {
    fail("{}: the model has no EOS token to end a text with; set {}", parts_->folder,
         is_gguf_file(parts_->folder) ? "tokenizer.ggml.eos_token_id" : "eos_token in tokenizer_config.json");
  }
  const std::string text = std::string(prompt).append(completion);
  const ChatFormat* chat = parts_->chat.format ? &*parts_->chat.format : nullptr;
  const std::vector<ByteRange> plain = chat && chat->markers().is_rendered_chat(text)
                                           ? std::vector<ByteRange>()
                                           : plain_parts_of(text, config(), tokenizer());
  const auto boundary = static_cast<uint32_t>(prompt.size());
  const ByteRange answer(boundary, text.size());
  std::vector<Token> tokens = tokenizer().encode(
      text, {.plain = plain, .breaks = {&boundary, prompt.empty() ? 0U : 1U}, .lossless = {&answer, 1}});
  const int64_t context =
      std::ranges::count_if(tokens, [&](const Token& token) { return token.range.begin < boundary; });
  // A text that ends in a stop token, apart from white space, needs no other.
  const size_t end = text.size() - utf8::trailing_space(text);
  const auto closing = std::find_if(tokens.begin() + context, tokens.end(), [&](const Token& token) {
    return token.range.end >= end && is_stop(token.id);
  });
  tokens.erase(closing == tokens.end() ? closing : closing + 1, tokens.end());
  std::vector<int32_t> ids = ids_of(tokens);
  if (std::ssize(ids) == context || !is_stop(ids.back())) ids.push_back(*eos);
  const int64_t targets = std::ssize(ids) - context;
  ensure_prefix(ids, tokenizer().prefix());
  std::vector<bool> trained(ids.size(), true);
  trained[0] = false;
  if (context > 0) std::fill(trained.begin(), trained.end() - targets, false);
  return {.ids = std::move(ids),
          .trained = std::move(trained),
          .spells_special_token = spells_special_token(text, plain, tokenizer())};
}

std::vector<Example> TextCodec::encode_conversation(const Json& messages, const Json& tools,
                                                    const Json& kwargs) const {
  const Conversation conversation = parts_->read(messages, tools);
  const ChatFormat& format = parts_->format(!conversation.tools.is_null());
  const bool has_reasoning = conversation.trains_reasoning();
  auto [variables, thinks] =
      parts_->choose(format, kwargs, options().thinking_by_row ? std::optional(has_reasoning) : std::nullopt);
  std::vector<Example> examples = format.with(std::move(variables)).encode_examples(conversation);
  for (Example& example : examples) {
    example.has_reasoning = has_reasoning;
    example.thinking = thinks;
  }
  return examples;
}

Json TextCodec::template_kwargs() const {
  return parts_->choose(parts_->format(false), nullptr, options().rows_think).kwargs;
}

bool TextCodec::template_heeds(std::string_view key) const { return parts_->heeds(key); }
bool TextCodec::can_chat() const { return parts_->chat.format.has_value(); }
bool TextCodec::has_thinking_switch() const { return parts_->heeds(kEnableThinking); }

std::optional<bool> TextCodec::thinking() const {
  return parts_->thinking(can_chat() ? renderer().thinking_switch() : ThinkingSwitch(), nullptr,
                          options().rows_think);
}

const AnswerSyntax& TextCodec::answer_syntax(bool with_tools) const {
  const size_t index = with_tools ? 1 : 0;
  std::call_once(parts_->syntax_learnt[index],
                 [&] { parts_->syntaxes[index] = learn_answer_syntax(*this, with_tools); });
  return parts_->syntaxes[index];
}

std::string TextCodec::token_bytes(int32_t id) const {
  const std::string_view spelling = tokenizer().spelling(id).value_or("");
  if (spelling.empty() || tokenizer().is_special(id)) return std::string(spelling);
  return bytes_of_token(tokenizer().decoder(), spelling);
}

const TextConfig& TextCodec::config() const { return parts_->config; }
const TextOptions& TextCodec::options() const { return parts_->options; }
std::string TextCodec::decode(std::span<const int32_t> ids) const { return tokenizer().decode(ids); }
bool TextCodec::is_stop(int32_t id) const { return parts_->config.stops.contains(id); }
bool TextCodec::has_chat_template() const { return parts_->config.chat_template.has_value(); }
const ChatRenderer& TextCodec::renderer(bool with_tools) const {
  return parts_->format(with_tools).renderer();
}
const ToolSupport& TextCodec::tool_support() const { return parts_->format(true).tool_support(); }
bool TextCodec::has_spelled_tools() const {
  const auto has = [](const Parts::Chat& chat) { return chat.format && chat.format->has_spelled_tools(); };
  return has(parts_->chat) || has(parts_->tool_chat);
}
const Tokenizer& TextCodec::tokenizer() const { return parts_->tokenizer; }

const std::string& TextCodec::chat_template_source() const {
  static const std::string none;
  return has_chat_template() ? parts_->config.chat_template->text : none;
}

}  // namespace temper
