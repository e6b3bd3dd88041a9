#include "models/image/prompts.h"

#include "base/json.h"
#include "base/json_fields.h"
#include "base/log.h"
#include "base/quote.h"
#include "models/encoders/text_encoder.h"
#include "text/chat/chat_format.h"
#include "text/chat/codec.h"
#include "text/chat/conversation.h"

namespace temper {
namespace {

constexpr int64_t kMaxFluxPromptLength = 512;  // FluxPipeline's own limit

// One of a pipeline's tokenizers. What a prompt says is plain text, even if it spells a special token.
class PromptTokenizer {
 public:
  enum class Form { kChat, kPadded };

  PromptTokenizer(const Path& folder, Form form)
      : file_(folder / "tokenizer_config.json"), settings_(read_json_object(file_)), codec_(folder) {
    settings().require("truncation_side", "right");
    if (form == Form::kPadded) {
      settings().require("padding_side", "right");
      const auto& named = codec_.config().named_tokens;
      pad_ = named.contains("pad_token") ? codec_.tokenizer().find(named.at("pad_token")) : std::nullopt;
      if (!pad_) settings().reject("pad_token", "one of the tokenizer's tokens");
      return;
    }
    std::optional<TemplateSource> source = codec_.config().chat_template;
    if (!source)
      fail("{}: no chat template, in chat_template.jinja or tokenizer_config.json", folder.string());
    source->text.insert(0, "{% set enable_thinking = true %}");
    chat_.emplace(*source, codec_.config(), codec_.tokenizer());
  }

  JsonFields settings() const { return {settings_, file_.string()}; }

  // Each has at most `length` ids, or exactly that many in the padded form. With an `encoder` to name,
  // prompts that are cut get a warning.
  std::vector<TokenIds> encode(std::span<const std::string> prompts, int64_t length,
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

 private:
  TokenIds encode_text(const std::string& prompt) const {
    if (chat_) {
      const Json messages = Json::array({Json{{"role", "user"}, {"content", prompt}}});
      return chat_->encode_prompt(parse_conversation(messages, nullptr));
    }
    // Transformers 5 makes no token of space at the end, though some copies of T5's tokenizer.json would.
    const ByteRange whole(0, prompt.find_last_not_of(" \t\r\n") + 1);
    return ids_of(codec_.tokenizer().encode(prompt.substr(0, whole.end), {.plain = {&whole, 1}}));
  }

  Path file_;
  Json settings_;
  TextCodec codec_;
  std::optional<ChatFormat> chat_;
  std::optional<int32_t> pad_;
};

void check_flux_length(int64_t length) {
  if (length < 2 || length > kMaxFluxPromptLength)
    fail("FLUX.1 takes prompts of 2 to {} tokens, not {}", kMaxFluxPromptLength, length);
}

std::vector<TokenIds> z_image_ids(const Pipeline& pipeline, std::span<const std::string> prompts,
                                  int64_t length, const char* encoder) {
  return PromptTokenizer(pipeline.folder / "tokenizer", PromptTokenizer::Form::kChat)
      .encode(prompts, length, encoder);
}

HostTensor copy_of_row(const HostTensor& matrix, int64_t row) {
  const int64_t row_bytes = matrix.shape[1] * size_of(matrix.type);
  const char* first = static_cast<const char*>(matrix.data) + row * row_bytes;
  const auto bytes = std::make_shared<const std::vector<char>>(first, first + row_bytes);
  return {matrix.type, {1, matrix.shape[1]}, bytes->data(), bytes};
}

void encode_for_flux(Backend& backend, const Path& folder, std::span<const std::string> prompts,
                     int64_t length, const std::function<void(size_t, EncodedPrompt)>& take,
                     const LoraUpdates& updates) {
  check_flux_length(length);
  const PromptTokenizer clip_tokenizer(folder / "tokenizer", PromptTokenizer::Form::kPadded);
  const int64_t clip_length = clip_tokenizer.settings().count("model_max_length");
  const ClipEncoder clip = open_clip_encoder(folder / "text_encoder", clip_length, updates);
  const auto t5 = open_t5_encoder(folder / "text_encoder_2");
  const std::vector<TokenIds> clip_ids = clip_tokenizer.encode(prompts, clip_length, "CLIP");
  const std::vector<TokenIds> t5_ids =
      PromptTokenizer(folder / "tokenizer_2", PromptTokenizer::Form::kPadded).encode(prompts, length, "T5");

  std::vector<HostTensor> pooled;
  clip.encoder->encode(backend, clip_ids, [&](size_t i, const HostTensor& states) {
    pooled.push_back(copy_of_row(states, clip.pooled_row(clip_ids[i])));
  });
  t5->encode(backend, t5_ids,
             [&](size_t i, HostTensor states) { take(i, {std::move(states), std::move(pooled[i])}); });
}

}  // namespace

void encode_prompts(Backend& backend, const Pipeline& pipeline, std::span<const std::string> prompts,
                    int64_t length, const std::function<void(size_t, EncodedPrompt)>& take,
                    const LoraUpdates& clip) {
  if (pipeline.family == ImageFamily::kFlux) {
    encode_for_flux(backend, pipeline.folder, prompts, length, take, clip);
  } else {
    open_qwen3_encoder(pipeline.folder / "text_encoder", length)
        ->encode(backend, z_image_ids(pipeline, prompts, length, "Qwen3"),
                 [&](size_t i, HostTensor states) { take(i, {.tokens = std::move(states)}); });
  }
  backend.release_workspace();
}

std::vector<int64_t> count_prompt_tokens(const Pipeline& pipeline, std::span<const std::string> prompts,
                                         int64_t length) {
  std::vector<int64_t> counts;
  if (pipeline.family == ImageFamily::kFlux) {
    check_flux_length(length);
    counts.assign(prompts.size(), length);
  } else {
    for (const TokenIds& ids : z_image_ids(pipeline, prompts, length, nullptr))
      counts.push_back(std::ssize(ids));
  }
  return counts;
}

}  // namespace temper
