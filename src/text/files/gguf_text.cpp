#include "text/files/gguf_text.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "base/log.h"
#include "base/quote.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "text/tokenizer/sentencepiece.h"
#include "text/tokenizer/style.h"

namespace temper {
namespace {

// Keys after "tokenizer.ggml." that are read here, or that say nothing about how text becomes tokens.
constexpr std::array kKnownTextKeys{"model",
                                    "pre",
                                    "tokens",
                                    "token_type",
                                    "token_type_count",
                                    "scores",
                                    "merges",
                                    "add_bos_token",
                                    "add_eos_token",
                                    "add_space_prefix",
                                    "normalizer.nfc",
                                    "metaspace.prepend_scheme",
                                    "clean_spaces",
                                    "add_padding_token",
                                    "add_unknown_token",
                                    "add_mask_token"};

std::string ggml_key(std::string_view name) { return fmt::format("tokenizer.ggml.{}", name); }

class GgufTextReader {
 public:
  GgufTextReader(const GgufMetadata& metadata, const std::string& file) : metadata_(metadata), file_(file) {}

  ModelText read() {
    style_ = read_style();
    read_pieces();
    TokenizerParts parts = parts_in_style(style_);
    if (style_.words != nullptr || is_gemma4()) {
      parts.model = model_with_merges();
    } else {
      restore_lost_scores();
      parts.model = model_with_scores();
    }
    if (is_gemma4()) parts.pre_tokenizers.push_back(split_pre_tokenizer(Pattern::regex("\\n+"), {}));
    TextConfig config = read_special_tokens();
    // llama.cpp gives Gemma 4 its BOS whatever the file says.
    if (config.bos &&
        (is_gemma4() || flag("add_bos_token", style_.words == nullptr || style_.words->adds_bos)))
      parts.prefix = {*config.bos};
    if (flag("add_eos_token", false))
      inform("{}: add_eos_token is set, but an EOS would end a prompt, so prompts get none", file_);
    config.chat_template = read_template(kGgufTemplateKey);
    config.tool_template = read_template(fmt::format("{}.tool_use", kGgufTemplateKey));
    Tokenizer tokenizer(std::move(parts));
    add_tokens(tokenizer);
    refuse_other_keys();
    return {std::move(tokenizer), std::move(config)};
  }

 private:
  bool flag(std::string_view name, bool otherwise) const {
    const bool* value = metadata_.find<bool>(ggml_key(name));
    return value != nullptr ? *value : otherwise;
  }

  // Ollama's files have the name only as their pre-tokenizer.
  bool is_gemma4() const {
    return metadata_.text(ggml_key("model")) == kGemma4Tokenizer ||
           (metadata_.text(ggml_key("model")) == "llama" &&
            metadata_.text(ggml_key("pre")) == kGemma4Tokenizer &&
            metadata_.values.contains(ggml_key("merges")));
  }

  TokenizerStyle read_style() const {
    TokenizerStyle style{.composes = flag("normalizer.nfc", false)};
    const auto& model = metadata_.at<std::string>(ggml_key("model"));
    if (is_gemma4()) return style;
    if (model == "llama") {
      const bool is_gemma = metadata_.text("general.architecture").starts_with("gemma");
      style.space = flag("add_space_prefix", !is_gemma) ? PrependScheme::kAlways : PrependScheme::kNever;
      if (metadata_.text(kPrependSchemeKey) == "first") style.space = PrependScheme::kFirst;
      return style;
    }
    if (model != "gpt2")
      fail("expected the tokenizer model \"llama\", \"gpt2\" or \"gemma4\", found {}", quote(model));
    const auto* name = metadata_.find<std::string>(ggml_key("pre"));
    style.words = find_word_rule(name != nullptr ? *name : "");
    if (style.words != nullptr) return style;
    std::vector<std::string_view> known;
    for (const WordRule& rule : word_rules()) known.push_back(rule.name);
    fail("expected the pre-tokenizer (tokenizer.ggml.pre) to be one of {}, found {}", fmt::join(known, ", "),
         name != nullptr ? quote(*name) : "none; convert the model again");
  }

  template <class T>
  const std::vector<T>* per_token(std::string_view name, size_t count) const {
    const auto* list = metadata_.find<std::vector<T>>(ggml_key(name));
    if (list != nullptr && list->size() != count)
      fail("expected {} to have {} entries, one for each token, found {}", ggml_key(name), count,
           list->size());
    return list;
  }

  void read_pieces() {
    const auto& tokens = metadata_.at<std::vector<std::string>>(ggml_key("tokens"));
    if (tokens.empty() || tokens.size() > kMaxModelTokens)
      fail("expected 1 to {} tokens, found {}", kMaxModelTokens, tokens.size());
    const size_t bytes = std::transform_reduce(tokens.begin(), tokens.end(), size_t{0}, std::plus(),
                                               [](const std::string& token) { return token.size(); });
    // Each byte may make a merge of some 60 bytes.
    if (bytes > 8 * kMiB) fail("expected at most 8 MiB of tokens, found {} bytes", bytes);
    const auto* types = per_token<int32_t>("token_type", tokens.size());
    const auto* scores = style_.words == nullptr ? per_token<float>("scores", tokens.size()) : nullptr;
    for (size_t id = 0; id < tokens.size(); ++id) {
      SentencePiece piece{tokens[id], scores != nullptr ? (*scores)[id] : 0};
      if (types != nullptr) piece.type = (*types)[id];
      if (piece.type < SentencePiece::kNormal || piece.type > SentencePiece::kByte)
        fail("token {}: expected a type from 1 to 6, found {}", id, (*types)[id]);
      if (piece.text.empty()) piece = {fmt::format("[EMPTY_{}]", id), 0, SentencePiece::kUnused};
      if (!utf8::is_valid(piece.text)) fail("token {}: expected UTF-8, found {}", id, quote(piece.text));
      if (style_.words == nullptr) check_piece(piece);
      if (piece.type == SentencePiece::kUserDefined && is_shown_gemma4_token(piece.text) && is_gemma4())
        piece.type = SentencePiece::kControl;
      pieces_.push_back(std::move(piece));
    }
    // Unused tokens at the end only pad the list up to the embeddings' rows.
    while (pieces_.size() > 1 && pieces_.back().type == SentencePiece::kUnused) pieces_.pop_back();
  }

  Bpe byte_level_bpe() const {
    Bpe::Vocabulary vocabulary(pieces_.size());
    for (const SentencePiece& piece : pieces_)
      add_to_vocabulary(vocabulary, piece.text, static_cast<int32_t>(vocabulary.size()));
    return {std::move(vocabulary), {.ignore_merges = style_.words->ignore_merges}};
  }

  Bpe model_with_merges() const {
    Bpe model = style_.words != nullptr ? byte_level_bpe() : sentencepiece_bpe(pieces_, true);
    for (const std::string& merge : metadata_.at<std::vector<std::string>>(ggml_key("merges"))) {
      const size_t space = merge.find(' ', 1);
      if (space == std::string::npos || !utf8::is_valid(merge))
        fail("expected a merge of two tokens, found {}", quote(merge));
      model.add_merge(merge.substr(0, space), merge.substr(space + 1));
    }
    return model;
  }

  // A file made from a tokenizer.json has one score for all. Sentencepiece numbers its pieces in the order of
  // their merges, and Llama's and Mistral's vocabularies merge runs of spaces last.
  void restore_lost_scores() {
    std::set<float> scores;
    for (const SentencePiece& piece : pieces_) {
      if (piece.type == SentencePiece::kNormal) scores.insert(piece.score);
      if (scores.size() > 1) return;
    }
    for (size_t id = 0; id < pieces_.size(); ++id) {
      std::string_view rest = pieces_[id].text;
      while (rest.starts_with(kSpaceMark)) rest.remove_prefix(std::string_view(kSpaceMark).size());
      pieces_[id].score = rest.empty() ? -1e9F : -static_cast<float>(id);
    }
  }

  Bpe model_with_scores() const {
    Bpe model = sentencepiece_bpe(pieces_, true);
    int64_t unreachable = 0;
    add_merges_by_score(
        pieces_,
        [&](const SentencePiece& piece) {
          const bool normal = piece.type == SentencePiece::kNormal;
          if (model.has_characters_of(piece.text)) return normal || piece.type == SentencePiece::kUserDefined;
          unreachable += normal ? 1 : 0;
          return false;
        },
        model);
    if (unreachable > 0)
      warn("{}: {} tokens are never used, as each has a character that is no token itself", file_,
           unreachable);
    return model;
  }

  std::optional<int32_t> checked_id(const std::string& key, std::optional<int64_t> id) const {
    if (!id || *id == -1 || *id == UINT32_MAX) return std::nullopt;
    if (*id < 0 || *id >= std::ssize(pieces_))
      fail("expected {} to be below {}, found {}", key, pieces_.size(), *id);
    return static_cast<int32_t>(*id);
  }

  // In sentencepiece's style, BOS and EOS have their usual ids unless the file says otherwise.
  std::optional<int32_t> token_id(std::string_view name, std::optional<int64_t> usual = {}) const {
    const std::string key = ggml_key(fmt::format("{}_token_id", name));
    const std::optional<int64_t> stated = metadata_.whole_number(key);
    return checked_id(key, stated || style_.words != nullptr ? stated : usual);
  }

  // Whatever its type, a token that starts or ends a text becomes a control token.
  TextConfig read_special_tokens() {
    TextConfig config{.bos = token_id("bos", 1), .eos = token_id("eos", 2)};
    const auto name = [&](const char* key, std::optional<int32_t> id) {
      if (id) config.named_tokens[key] = pieces_[*id].text;
    };
    name("bos_token", config.bos);
    name("eos_token", config.eos);
    name("unk_token", token_id("unknown"));
    name("pad_token", token_id("padding"));
    const auto stop_at = [&](std::optional<int32_t> id) {
      if (id) config.stops.insert(*id);
    };
    for (const auto id : {config.eos, token_id("eot"), token_id("eom")}) stop_at(id);
    if (const std::string key = ggml_key("eos_token_ids"); metadata_.values.contains(key)) {  // Ollama's
      for (const int32_t id : metadata_.at<std::vector<int32_t>>(key)) stop_at(checked_id(key, id));
    }
    // In Harmony, <|end|> also stands between the reasoning and the answer.
    const auto has = [&](const char* token) {
      return std::ranges::count(pieces_, token, &SentencePiece::text) > 0;
    };
    const bool is_harmony = has("<|return|>") && has("<|call|>");
    for (int32_t id = 0; id < std::ssize(pieces_); ++id) {
      if (always_stops(pieces_[id].text)) stop_at(id);
      if (is_harmony && pieces_[id].text == "<|end|>") config.stops.erase(id);
      if (id == config.bos || config.stops.contains(id)) pieces_[id].type = SentencePiece::kControl;
    }
    return config;
  }

  std::optional<TemplateSource> read_template(const std::string& key) const {
    if (metadata_.text(key).empty()) return std::nullopt;
    return TemplateSource{metadata_.text(key), fmt::format("{} ({})", file_, key)};
  }

  void add_tokens(Tokenizer& tokenizer) const {
    const bool phi3 = find_phi3(metadata_.text("general.name")) != std::string::npos;
    size_t bytes = 0;
    for (const SentencePiece& piece : pieces_) {
      const bool special = piece.type == SentencePiece::kControl || piece.type == SentencePiece::kUnknown;
      if (!special && piece.type != SentencePiece::kUserDefined) continue;
      if (bytes += piece.text.size(); bytes > 4 * kMiB)
        fail("expected at most 4 MiB of special and added tokens");
      const bool keeps_space = piece.text == "<unk>" || piece.text == "<s>" || piece.text == "<|endoftext|>";
      tokenizer.add_token({.content = piece.text, .special = special, .rstrip = phi3 && !keeps_space});
    }
  }

  void refuse_other_keys() const {
    for (const auto& [key, value] : metadata_.values) {
      const auto is_key = [&key = key](const char* name) { return key == ggml_key(name); };
      const bool is_off = value == GgufValue(false) || value == GgufValue(std::vector<int32_t>());
      if (!key.starts_with("tokenizer.") || key.starts_with(kGgufTemplateKey) ||
          key == "tokenizer.huggingface.json" || key.ends_with("_token_id") || key.ends_with("_token_ids") ||
          is_off || std::ranges::any_of(kKnownTextKeys, is_key))
        continue;
      fail(
          "the key {:?} may change how text becomes tokens, and Temper does not apply it; use the original "
          "checkpoint",
          key);
    }
  }

  const GgufMetadata& metadata_;
  const std::string& file_;
  TokenizerStyle style_;
  std::vector<SentencePiece> pieces_;
};

}  // namespace

ModelText text_from_gguf(const GgufMetadata& metadata, const std::string& file) {
  return naming(file, [&] { return GgufTextReader(metadata, file).read(); });
}

size_t find_phi3(std::string_view name) {
  const std::string lower = ascii_lower(name);
  return std::min(lower.find("phi3"), lower.find("phi-3"));
}

bool is_shown_gemma4_token(std::string_view token) {
  constexpr std::array kShown{"<|channel>",       "<channel|>",       "<|tool_call>", "<tool_call|>",
                              "<|tool_response>", "<tool_response|>", "<|\"|>"};
  return std::ranges::find(kShown, token) != kShown.end();
}

// llama.cpp's list has more, of other families. "</s>" is left out: to Qwen and Gemma that is a tag of HTML.
bool always_stops(std::string_view token) {
  constexpr std::array kStops{"<|eot_id|>", "<|eom_id|>",    "<|end_of_text|>", "<|im_end|>",
                              "<|end|>",    "<|endoftext|>", "<end_of_turn>",   "<eos>",
                              "<|return|>", "<|call|>",      "<turn|>",         "<|tool_response>"};
  return std::ranges::find(kStops, token) != kStops.end();
}

}  // namespace temper
