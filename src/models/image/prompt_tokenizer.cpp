#include "models/image/prompt_tokenizer.h"

#include "base/log.h"
#include "base/quote.h"
#include "text/chat/conversation.h"

namespace temper {

PromptTokenizer::PromptTokenizer(const Path& folder, Form form)
    : settings_(folder / "tokenizer_config.json"), codec_(folder) {
  settings().require("truncation_side", "right");
  if (form == Form::kPadded) {
    settings().require("padding_side", "right");
    const auto& named = codec_.config().named_tokens;
    pad_ = named.contains("pad_token") ? codec_.tokenizer().find(named.at("pad_token")) : std::nullopt;
    if (!pad_) settings().reject("pad_token", "one of the tokenizer's tokens");
    return;
  }
  std::optional<TemplateSource> source = codec_.config().chat_template;
  if (!source) fail("{}: no chat template, in chat_template.jinja or tokenizer_config.json", folder);
  source->text.insert(0, "{% set enable_thinking = true %}");
  chat_.emplace(*source, codec_.config(), codec_.tokenizer());
}

std::vector<TokenIds> PromptTokenizer::encode(std::span<const std::string> prompts, int64_t length,
                                              const char* encoder) const {
  const TokenIds& prefix = codec_.tokenizer().prefix();
  const TokenIds& suffix = codec_.tokenizer().suffix();
  const int64_t room = length - std::ssize(prefix) - std::ssize(suffix);
  if (room < 1) fail("a length of {} tokens leaves no room for a prompt", length);
  std::vector<TokenIds> all;
  std::vector<std::string_view> cut;
  for (const std::string& prompt : prompts) {
    TokenIds ids = naming("the prompt " + quote(prompt), [&] { return encode_text(prompt); });
    if (std::ssize(ids) > room) {
      cut.emplace_back(prompt);
      ids.resize(room);
    }
    ids.insert(ids.begin(), prefix.begin(), prefix.end());
    ids.insert(ids.end(), suffix.begin(), suffix.end());
    if (pad_) ids.resize(length, *pad_);
    all.push_back(std::move(ids));
  }
  if (encoder != nullptr && !cut.empty()) {
    warn("{} reads only the first {} tokens of {}{}", encoder, length, quote(cut.front()),
         cut.size() > 1 ? fmt::format(" and of {} more of the prompts", cut.size() - 1) : "");
  }
  return all;
}

TokenIds PromptTokenizer::encode_text(const std::string& prompt) const {
  if (chat_) {
    const Json messages = Json::array({Json{{"role", "user"}, {"content", prompt}}});
    return chat_->encode_prompt(parse_conversation(messages, nullptr));
  }
  // Transformers 5 makes no token of space at the end, though some copies of T5's tokenizer.json would.
  const ByteRange whole(0, prompt.find_last_not_of(" \t\r\n") + 1);
  return ids_of(codec_.tokenizer().encode(prompt.substr(0, whole.end), {.plain = {&whole, 1}}));
}

}  // namespace temper
