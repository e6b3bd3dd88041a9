#pragma once

#include <optional>
#include <span>

#include "base/json.h"
#include "base/json_fields.h"
#include "models/encoders/text_encoder.h"
#include "text/chat/chat_format.h"
#include "text/chat/codec.h"

namespace temper {

// One of a pipeline's tokenizers. What a prompt says is plain text, even if it spells a special token.
class PromptTokenizer {
 public:
  enum class Form { kChat, kPadded };

  PromptTokenizer(const Path& folder, Form form);

  const JsonFields& settings() const { return settings_; }

  // Each has at most `length` ids, or exactly that many in the padded form. With an `encoder` to name,
  // prompts that are cut get a warning.
  std::vector<TokenIds> encode(std::span<const std::string> prompts, int64_t length,
                               const char* encoder) const;

 private:
  TokenIds encode_text(const std::string& prompt) const;

  JsonFields settings_;
  TextCodec codec_;
  std::optional<ChatFormat> chat_;
  std::optional<int32_t> pad_;
};

}  // namespace temper
