#include <algorithm>

#include "base/json.h"
#include "text/files/gguf_text.h"
#include "text/tokenizer/sentencepiece.h"
#include "text/tokenizer/style.h"

namespace temper {
namespace {

class GgufTextWriter {
 public:
  GgufTextWriter(const TextCodec& codec, int64_t vocabulary, GgufMetadata& metadata)
      : tokenizer_(codec.tokenizer()),
        config_(codec.config()),
        style_(style_of(tokenizer_)),
        is_gemma4_(style_.words == nullptr && style_.space == PrependScheme::kNever &&
                   tokenizer_.find_added("<|turn>")),
        size_(vocabulary),
        metadata_(metadata) {
    sample_chat(codec);
  }

  std::vector<std::string> write() {
    write_tokens();
    if (style_.words != nullptr || is_gemma4_) write_merges();
    if (style_.words == nullptr) {
      write_scores();
      write_space();
    }
    write_start();
    write_stops();
    write_name();
    if (config_.chat_template) metadata_.values[kGgufTemplateKey] = config_.chat_template->text;
    if (config_.tool_template) {
      metadata_.values[fmt::format("{}.tool_use", kGgufTemplateKey)] = config_.tool_template->text;
      metadata_.values["tokenizer.chat_templates"] = std::vector<std::string>{"tool_use"};
    }
    // llama.cpp ignores kComposesKey and kPrependSchemeKey, so the comparison comes before they are set.
    const ModelText seen = text_from_gguf(metadata_, "the exported tokenizer");
    for (const std::string& text : texts_tokenised_otherwise(tokenizer_, seen.tokenizer))
      caveats_.push_back(
          fmt::format("llama.cpp tokenises some texts otherwise than the model's own tokenizer, such as {}",
                      Json(text).dump(-1, ' ', true)));
    if (!chat_.empty() && ids_of(seen.tokenizer.encode(chat_)) != ids_of(tokenizer_.encode(chat_)))
      caveats_.emplace_back("llama.cpp tokenises this model's chats otherwise than its own tokenizer does");
    if (style_.composes) metadata_.values[kComposesKey] = true;
    if (style_.space == PrependScheme::kFirst) metadata_.values[kPrependSchemeKey] = std::string("first");
    return caveats_;
  }

 private:
  void set(std::string_view name, GgufValue value) {
    metadata_.values[fmt::format("tokenizer.ggml.{}", name)] = std::move(value);
  }
  void set_id(std::string_view name, std::optional<int32_t> id) {
    if (id && *id < size_ && tokenizer_.spelling(*id))
      set(fmt::format("{}_token_id", name), static_cast<uint32_t>(*id));
  }

  void sample_chat(const TextCodec& codec) {
    if (!codec.has_chat_template()) return;
    Json messages;
    for (const char* role : {"user", "assistant", "user"})
      messages.push_back({{"role", role}, {"content", "Hello"}});
    try {
      chat_ = codec.render_chat_prompt(messages);
    } catch (const Error& error) {
      caveats_.push_back(
          fmt::format("the chat template was copied, but could not be tried: {}", error.what()));
    }
  }

  SentencePiece::Type type_of(int32_t id) const {
    const std::optional<std::string_view> spelling = tokenizer_.spelling(id);
    if (!spelling) return SentencePiece::kUnused;
    if (style_.words == nullptr && tokenizer_.model().options().unknown_token == *spelling)
      return SentencePiece::kUnknown;
    if (is_gemma4_ && is_shown_gemma4_token(*spelling)) return SentencePiece::kUserDefined;
    if (tokenizer_.is_special(id)) return SentencePiece::kControl;
    if (style_.words == nullptr && fallback_byte(*spelling)) return SentencePiece::kByte;
    return tokenizer_.is_added(id) ? SentencePiece::kUserDefined : SentencePiece::kNormal;
  }

  // llama.cpp looks for added tokens in the text as it comes, where a space is still a space.
  std::string text_of(int32_t id) const {
    if (!tokenizer_.spelling(id)) return fmt::format("[PAD{}]", id);
    if (!tokenizer_.is_added(id)) return std::string(*tokenizer_.spelling(id));
    const AddedToken& token = tokenizer_.added_tokens().at(id);
    const bool has_marks = style_.words == nullptr && !is_gemma4_ &&
                           type_of(id) == SentencePiece::kUserDefined && token.content != kSpaceMark;
    const std::string spaced =
        has_marks ? bytes_of_token(tokenizer_.decoder(), token.content) : token.content;
    return tokenizer_.find(spaced).value_or(id) == id ? spaced : token.content;
  }

  void write_tokens() {
    // Gemma 3's tokenizer has a token for images that its smallest model has no row for.
    for (auto id = static_cast<int32_t>(size_); id < tokenizer_.size(); ++id) {
      if (tokenizer_.spelling(id) && !tokenizer_.is_added(id))
        fail("the tokenizer has {} tokens, but the model only {}", tokenizer_.size(), size_);
    }
    if (tokenizer_.size() > size_)
      caveats_.push_back(
          fmt::format("added tokens from id {} on are left out, as the model has no rows for them", size_));
    std::vector<std::string> tokens;
    std::vector<int32_t> types;
    for (int32_t id = 0; id < size_; ++id) {
      tokens.push_back(text_of(id));
      types.push_back(static_cast<int32_t>(type_of(id)));
    }
    set("tokens", std::move(tokens));
    set("token_type", std::move(types));
    set("model", std::string(style_.words != nullptr ? "gpt2" : is_gemma4_ ? kGemma4Tokenizer : "llama"));
    set("pre", std::string(style_.words != nullptr ? style_.words->name
                           : is_gemma4_            ? kGemma4Tokenizer
                                                   : "default"));
  }

  void write_merges() {
    std::vector<std::string> merges;
    for (const Bpe::ListedMerge& merge : ordered_merges(tokenizer_))
      merges.push_back(fmt::format("{} {}", text_of(merge.left), text_of(merge.right)));
    set("merges", std::move(merges));
  }

  // A token's score stands for its earliest merge.
  void write_scores() {
    for (int byte = 0; byte < 256; ++byte) {
      if (const std::string token = fmt::format("<0x{:02X}>", byte); !tokenizer_.find(token))
        fail("llama.cpp needs a token for each byte, but the tokenizer has no {}", token);
    }
    std::vector<float> scores(size_, -1e9F);
    for (const Bpe::ListedMerge& merge : tokenizer_.model().merges()) {
      if (merge.id < size_) scores[merge.id] = std::max(scores[merge.id], -static_cast<float>(merge.rank));
    }
    set("scores", std::move(scores));
  }

  // A chat that starts with a special token gets no space at all from a tokenizer that adds only the first.
  void write_space() {
    const bool starts_special = !chat_.empty() && tokenizer_.is_added(tokenizer_.encode(chat_).at(0).id);
    set("add_space_prefix",
        style_.space == PrependScheme::kAlways || (style_.space == PrependScheme::kFirst && !starts_special));
  }

  // llama.cpp drops the BOS that a template writes if it adds one itself, so none is ever doubled.
  void write_start() {
    const std::vector<int32_t>& prefix = tokenizer_.prefix();
    if (prefix.size() > 1)
      fail("the tokenizer puts {} tokens before a text, but GGUF has room for one", prefix.size());
    const bool chat_lacks_it =
        !prefix.empty() && !chat_.empty() && tokenizer_.encode(chat_).at(0).id != prefix[0];
    if (chat_lacks_it)
      caveats_.emplace_back("the model's chats start without BOS, so plain text will get none either");
    // For Gemma 4, llama.cpp adds one anyway, and Ollama would add one to that which its renderer writes.
    set("add_bos_token", !prefix.empty() && !chat_lacks_it && !is_gemma4_);
    set("add_eos_token", false);
    set_id("bos", prefix.empty() ? config_.bos : prefix[0]);
    for (const auto& [name, key] : {std::pair("unknown", "unk_token"), std::pair("padding", "pad_token")}) {
      if (config_.named_tokens.contains(key)) set_id(name, tokenizer_.find(config_.named_tokens.at(key)));
    }
  }

  // GGUF has keys for three stop tokens. Those that llama.cpp knows by their spelling need no key.
  void write_stops() {
    set_id("eos", config_.eos);
    std::vector<int32_t> others;
    std::copy_if(config_.stops.rbegin(), config_.stops.rend(), std::back_inserter(others),
                 [&](int32_t id) { return id != config_.eos && tokenizer_.spelling(id); });
    std::ranges::stable_partition(others, [&](int32_t id) { return !always_stops(text_of(id)); });
    for (size_t i = 0; i < others.size(); ++i) {
      if (i < 2) {
        set_id(i == 0 ? "eot" : "eom", others[i]);
      } else if (!always_stops(text_of(others[i]))) {
        caveats_.push_back(fmt::format("llama.cpp will not stop at the token {:?}", text_of(others[i])));
      }
    }
    if (others.size() > 2) set("eos_token_ids", std::vector(config_.stops.begin(), config_.stops.end()));
  }

  // llama.cpp strips the space after special tokens only if the model's name has "phi3", and then also
  // requires Phi-3's four tokens.
  void write_name() {
    const auto& added = tokenizer_.added_tokens();
    bool wanted = std::ranges::any_of(added, [](const auto& entry) { return entry.second.rstrip; });
    for (const char* token : {"<unk>", "<s>", "</s>", "<|endoftext|>"})
      wanted = wanted && tokenizer_.find(token);
    std::string name = metadata_.text("general.name");
    if (wanted && find_phi3(name) == std::string::npos) name += name.empty() ? "Phi3" : " (Phi3)";
    while (!wanted && find_phi3(name) != std::string::npos) name.insert(find_phi3(name) + 3, 1, ' ');
    if (!name.empty()) metadata_.values["general.name"] = name;
  }

  const Tokenizer& tokenizer_;
  const TextConfig& config_;
  TokenizerStyle style_;
  bool is_gemma4_;
  int64_t size_;
  GgufMetadata& metadata_;
  std::string chat_;  // a short one, rendered; empty without a template
  std::vector<std::string> caveats_;
};

}  // namespace

std::vector<std::string> add_text_to_gguf(const TextCodec& codec, int64_t vocabulary,
                                          GgufMetadata& metadata) {
  return GgufTextWriter(codec, vocabulary, metadata).write();
}

}  // namespace temper
