// Both formats rank whole tokens where tokenizer.json lists merges: any two neighbours that spell a token may
// merge, the best rank first and the leftmost among equals. So both become parts of the one Tokenizer.
#include "text/tokenizer/readers.h"

#include <algorithm>
#include <bit>
#include <map>

#include "base/byte_reader.h"
#include "base/quote.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "text/tokenizer/sentencepiece.h"
#include "text/tokenizer/style.h"

namespace temper {
namespace {

constexpr int64_t kMaxModelFileBytes = 16 * kMiB;

// ---- sentencepiece: a ModelProto in Protocol Buffers' wire format

struct ProtoField {
  uint64_t id = 0;
  uint64_t number = 0;     // an integer, or a float's bits
  std::string_view bytes;  // a string or a message
};

template <class Use>
void for_each_proto_field(std::string_view message, const Use& use) {
  ByteReader reader(message, "the sentencepiece model");
  while (!reader.rest().empty()) {
    const uint64_t key = reader.varint();
    ProtoField field{.id = key / 8};
    switch (key % 8) {
      case 0:
        field.number = reader.varint();
        break;
      case 1:
        field.number = reader.number<uint64_t>();
        break;
      case 2:
        field.bytes = reader.take(reader.varint());
        break;
      case 5:
        field.number = reader.number<uint32_t>();
        break;
      default:
        fail("expected a sentencepiece model or tiktoken's ranks, found neither");
    }
    use(field);
  }
}

// With the format's defaults.
struct SentencePieceModel {
  std::vector<SentencePiece> pieces;
  uint64_t algorithm = 1;
  bool byte_fallback = false;
  bool space_as_suffix = false;
  std::string bos = "<s>";
  bool has_normalizer = false;
  bool maps_characters = false;
  bool add_dummy_prefix = true;
  bool remove_extra_spaces = true;
  bool escape_spaces = true;
};

SentencePiece parse_sentence_piece(std::string_view message) {
  SentencePiece piece;
  for_each_proto_field(message, [&](const ProtoField& field) {
    if (field.id == 1) piece.text = field.bytes;
    if (field.id == 2) piece.score = std::bit_cast<float>(static_cast<uint32_t>(field.number));
    if (field.id == 3) piece.type = field.number;
  });
  check_piece(piece);
  if (piece.type < SentencePiece::kNormal || piece.type > SentencePiece::kByte ||
      piece.type == SentencePiece::kUnused)
    fail("the piece {} is unused or of an unknown type ({}), which is not supported", quote(piece.text),
         piece.type);
  return piece;
}

SentencePieceModel parse_sentencepiece_proto(std::string_view bytes) {
  SentencePieceModel model;
  const auto trainer_field = [&](const ProtoField& field) {
    if (field.id == 3) model.algorithm = field.number;
    if (field.id == 24) model.space_as_suffix = field.number != 0;
    if (field.id == 35) model.byte_fallback = field.number != 0;
    if (field.id == 46) model.bos = field.bytes;
  };
  const auto character_map_field = [&](const ProtoField& field) {
    if (field.id == 2 && !field.bytes.empty()) model.maps_characters = true;
  };
  const auto normalizer_field = [&](const ProtoField& field) {
    character_map_field(field);
    if (field.id == 3) model.add_dummy_prefix = field.number != 0;
    if (field.id == 4) model.remove_extra_spaces = field.number != 0;
    if (field.id == 5) model.escape_spaces = field.number != 0;
  };
  for_each_proto_field(bytes, [&](const ProtoField& field) {
    if (model.pieces.size() > kMaxModelTokens) fail("expected at most {} tokens", kMaxModelTokens);
    if (field.id == 1) model.pieces.push_back(parse_sentence_piece(field.bytes));
    if (field.id == 2) for_each_proto_field(field.bytes, trainer_field);
    if (field.id == 3) for_each_proto_field(field.bytes, normalizer_field);
    if (field.id == 5) for_each_proto_field(field.bytes, character_map_field);  // the denormalizer
    model.has_normalizer = model.has_normalizer || field.id == 3;
  });
  return model;
}

void refuse_other_sentencepiece(const SentencePieceModel& model) {
  if (!model.has_normalizer)
    fail("the sentencepiece model is cut short: it has no settings after its pieces");
  const auto refuse = [](bool present, const char* what) {
    if (present) fail("a sentencepiece model with {} is not supported", what);
  };
  refuse(model.algorithm != 2, model.algorithm == 1 ? "model_type unigram" : "a model_type other than BPE");
  refuse(model.maps_characters, "a normalization rule other than identity");
  refuse(model.remove_extra_spaces, "remove_extra_whitespaces");
  refuse(model.space_as_suffix, "treat_whitespace_as_suffix");
  refuse(!model.escape_spaces, "escape_whitespaces off");
}

Tokenizer parse_sentencepiece(std::string_view bytes, const TokenizerModelOptions& options) {
  const SentencePieceModel model = parse_sentencepiece_proto(bytes);
  refuse_other_sentencepiece(model);
  TokenizerParts parts =
      parts_in_style({.space = model.add_dummy_prefix ? options.space : PrependScheme::kNever});
  parts.model = sentencepiece_bpe(model.pieces, model.byte_fallback);
  if (!parts.model.options().unknown_token)
    fail("the sentencepiece model has no piece for unknown characters");
  add_merges_by_score(
      model.pieces, [](const SentencePiece& piece) { return piece.type == SentencePiece::kNormal; },
      parts.model);
  if (const auto bos = parts.model.find(model.bos); bos && options.add_bos) parts.prefix = {*bos};

  Tokenizer tokenizer(std::move(parts));
  for (const SentencePiece& piece : model.pieces) {
    if (piece.type == SentencePiece::kControl || piece.type == SentencePiece::kUnknown)
      tokenizer.add_token({.content = piece.text, .special = true});
    if (piece.type == SentencePiece::kUserDefined)
      tokenizer.add_token({.content = piece.text, .normalized = true, .verbatim = true});
  }
  return tokenizer;
}

// ---- tiktoken: a line for each token, with its bytes in base64 and its rank, which is also its id

// The 256 ids after the ranks, by the names that Hugging Face's Llama 3.1 to 3.3 give them.
std::vector<std::string> llama3_special_tokens() {
  const std::map<int, const char*> named{
      {0, "begin_of_text"},   {1, "end_of_text"},   {4, "finetune_right_pad_id"},
      {6, "start_header_id"}, {7, "end_header_id"}, {8, "eom_id"},
      {9, "eot_id"},          {10, "python_tag"}};
  std::vector<std::string> tokens(256);
  for (int i = 0, reserved = 0; i < 256; ++i) {
    tokens[i] = named.contains(i) ? fmt::format("<|{}|>", named.at(i))
                                  : fmt::format("<|reserved_special_token_{}|>", reserved++);
  }
  return tokens;
}

Bpe::Vocabulary parse_tiktoken_ranks(std::string_view text) {
  Bpe::Vocabulary vocabulary;
  for (int64_t number = 1; !text.empty(); ++number) {
    std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    line = line.substr(0, line.find_last_not_of(" \t\r") + 1);
    if (line.empty()) continue;
    const std::string token = from_base64(line.substr(0, line.find_first_of(" \t")));
    const std::string_view rank = line.substr(line.find_last_of(" \t") + 1);
    if (token.empty() || token.size() > kMaxModelTokenBytes || rank != std::to_string(vocabulary.size())) {
      fail("line {}: expected a token of up to {} bytes in base64 and the rank {}, found {}", number,
           kMaxModelTokenBytes, vocabulary.size(), quote(line));
    }
    add_to_vocabulary(vocabulary, in_byte_alphabet(token), static_cast<int32_t>(vocabulary.size()));
  }
  check_has_every_byte(vocabulary);
  return vocabulary;
}

Tokenizer parse_tiktoken(std::string_view text, const TokenizerModelOptions& options) {
  TokenizerParts parts = parts_in_style({.words = find_word_rule("llama-bpe")});
  parts.model = Bpe(parse_tiktoken_ranks(text), {.ignore_merges = true});
  for (const auto& [token, rank] : parts.model.vocabulary()) parts.model.add_merges_into(token, rank);
  if (options.add_bos) parts.prefix = {static_cast<int32_t>(parts.model.vocabulary().size())};
  Tokenizer tokenizer(std::move(parts));
  for (const std::string& token : llama3_special_tokens()) {
    if (tokenizer.find(token)) fail("the special token {} is among the ranks", quote(token));
    tokenizer.add_token({.content = token, .special = true});
  }
  return tokenizer;
}

}  // namespace

Tokenizer parse_tokenizer_model(std::string_view bytes, const TokenizerModelOptions& options) {
  if (bytes.starts_with("version https://git-lfs"))
    fail("expected a tokenizer, found a Git LFS pointer; run `git lfs pull` in its repository");
  bytes = utf8::without_byte_order_mark(bytes);
  if (bytes.empty()) fail("expected a sentencepiece model or tiktoken's ranks, found an empty file");
  // The lengths and keys of a sentencepiece model's first pieces are control characters.
  const std::string_view start = bytes.substr(0, 32);
  const auto is_binary = [](unsigned char c) { return c < '\t' || (c > '\r' && c < ' '); };
  const bool binary = std::ranges::any_of(start, is_binary);
  return binary ? parse_sentencepiece(bytes, options) : parse_tiktoken(bytes, options);
}

Tokenizer read_tokenizer_model(const Path& file, const TokenizerModelOptions& options) {
  const std::string bytes = read_file(file, kMaxModelFileBytes);
  return naming(file.string(), [&] { return parse_tokenizer_model(bytes, options); });
}

}  // namespace temper
