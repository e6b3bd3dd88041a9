#include "text/tokenizer/tokenizer.h"

#include <algorithm>

#include "base/held_log.h"
#include "base/quote.h"
#include "base/utf8.h"

namespace temper {
namespace {

constexpr size_t kMaxAddedTokenBytes = 1024;

std::optional<uint32_t> break_within(std::span<const uint32_t> breaks, ByteRange range) {
  const auto next = std::ranges::upper_bound(breaks, range.begin);
  return next != breaks.end() && *next < range.end ? std::optional(*next) : std::nullopt;
}

void check_text(std::string_view text) {
  if (std::ssize(text) > kMaxTextBytes)
    fail("a text of {} is over the limit of {}", format_bytes(std::ssize(text)), format_bytes(kMaxTextBytes));
  if (const size_t at = utf8::valid_length(text); at < text.size())
    fail("expected UTF-8 text, found the byte 0x{:02X} at offset {}", static_cast<uint8_t>(text[at]), at);
}

}  // namespace

Tokenizer::Tokenizer(TokenizerParts parts)
    : parts_(std::make_shared<const TokenizerParts>(std::move(parts))),
      next_id_(static_cast<int32_t>(parts_->model.vocabulary().size())) {
  for (const auto& [token, id] : parts_->model.vocabulary()) {
    if (spelling(id)) fail("the tokens {} and {} share the id {}", quote(token), quote(*spelling(id)), id);
    set_spelling(id, token);
  }
}

void Tokenizer::set_spelling(int32_t id, std::string spelling) {
  if (id < 0 || id > kMaxTokenId) fail("expected token ids from 0 to {}, found {}", kMaxTokenId, id);
  if (id >= size()) {
    spellings_.resize(id + 1);
    special_.resize(id + 1);
    banned_in_plain_.resize(id + 1);
  }
  spellings_[id] = std::move(spelling);
}

int32_t Tokenizer::add_token(AddedToken token) {
  if (token.content.empty() || token.content.size() > kMaxAddedTokenBytes)
    fail("expected an added token of 1 to {} bytes, found {}", kMaxAddedTokenBytes, quote(token.content));
  const std::optional<int32_t> known = find(token.content);
  token.id = known.value_or(next_id_);
  if (!known && spelling(token.id))
    fail("the added token {} needs the id {}, which is taken", quote(token.content), token.id);
  next_id_ = std::max(next_id_, token.id + 1);
  const std::string text(token.normalized && !token.verbatim
                             ? normalize(token.content, {0, token.content.size()}).bytes()
                             : token.content);
  set_spelling(token.id, text);
  added_[token.id] = token;
  if (token.special) mark_special(token.id);
  added_ids_[token.content] = token.id;
  (token.normalized ? normalized_finder_ : raw_finder_).add(text, token);
  return token.id;
}

void Tokenizer::mark_special(int32_t id) {
  special_.at(id) = true;
  banned_in_plain_[id] = true;
  if (is_added(id)) special_finder_.add(added_[id].content, {.id = id});
}

void Tokenizer::allow_in_plain_text(int32_t id, bool as_text) {
  banned_in_plain_.at(id) = false;
  if (as_text) special_[id] = false;
}

std::vector<Token> Tokenizer::find_special(std::string_view text) const {
  std::vector<Token> found;
  for (const auto& piece :
       special_finder_.split(text, [&](int32_t id, ByteRange) -> bool { return banned_in_plain_[id]; })) {
    if (piece.id) found.push_back({*piece.id, piece.range});
  }
  return found;
}

std::optional<int32_t> Tokenizer::find_added(const std::string& content) const {
  const auto found = added_ids_.find(content);
  return found == added_ids_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<int32_t> Tokenizer::find(const std::string& token) const {
  const std::optional<int32_t> added = find_added(token);
  return added ? added : parts_->model.find(token);
}

std::optional<std::string_view> Tokenizer::spelling(int32_t id) const {
  if (id < 0 || id >= size() || !spellings_[id]) return std::nullopt;
  return *spellings_[id];
}

TrackedText Tokenizer::normalize(std::string_view text, ByteRange part) const {
  TrackedText result(part);
  for (size_t at = part.begin; at < part.end;) {
    const size_t begin = at;
    utf8::next(text, at);
    result.append(text.substr(begin, at - begin), {begin, at});
  }
  for (const Normalizer& normalizer : parts_->normalizers) result = normalizer(result);
  return result;
}

std::vector<Token> Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  check_text(text);
  std::vector<Token> tokens;
  const auto allows = [&](int32_t id, ByteRange origin) {
    return !(banned_in_plain_[id] && overlaps(options.plain, origin)) &&
           !break_within(options.breaks, origin);
  };
  for (const auto& raw : raw_finder_.split(text, allows)) {
    if (raw.id) {
      tokens.push_back({*raw.id, raw.range});
      continue;
    }
    const TrackedText normal = normalize(text, raw.range);
    const auto allows_normal = [&](int32_t id, ByteRange range) { return allows(id, normal.origin(range)); };
    for (const auto& piece : normalized_finder_.split(normal.bytes(), allows_normal)) {
      if (piece.id) {
        tokens.push_back({*piece.id, normal.origin(piece.range)});
      } else {
        encode_words(text, normal.slice(piece.range), options, tokens);
      }
    }
  }
  return tokens;
}

Words Tokenizer::split_words(TrackedText text) const {
  const ByteRange whole = text.whole();
  Words words{std::move(text), {whole}};
  for (const PreTokenizer& pre_tokenizer : parts_->pre_tokenizers) pre_tokenizer(words);
  return words;
}

std::vector<std::string> Tokenizer::words(std::string_view text) const {
  check_text(text);
  TrackedText normal = normalize(text, {0, text.size()});
  if (normal.size() == 0) return {};
  const Words words = split_words(std::move(normal));
  std::vector<std::string> spelled;
  spelled.reserve(words.ranges.size());
  for (const ByteRange word : words.ranges) spelled.emplace_back(words.text.bytes(word));
  return spelled;
}

// What stands before a break is split as if the text ended there. What follows it is cut from the words of
// the whole, since the pre-tokenizers might put a space in front of a text of its own.
void Tokenizer::encode_words(std::string_view input, TrackedText text, const EncodeOptions& options,
                             std::vector<Token>& tokens) const {
  const auto first_from = [](const TrackedText& within, ByteRange part, uint32_t offset) {
    while (part.begin < part.end && within.origin(part.begin).begin < offset) ++part.begin;
    return part.begin;
  };
  uint32_t done = 0;  // of the input
  const auto encode_rest_of = [&](TrackedText start) {
    const Words words = split_words(std::move(start));
    for (ByteRange word : words.ranges) {
      word.begin = first_from(words.text, word, done);
      if (word.size() > 0) encode_word(input, words.text, word, options, tokens);
    }
  };
  while (const auto offset = break_within(
             options.breaks, {std::max(done, text.origin(0).begin), text.origin(text.whole()).end})) {
    const uint32_t cut = first_from(text, text.whole(), *offset);
    if (cut == text.size()) break;  // the normalizer made one character of the two sides
    encode_rest_of(text.slice({0, cut}));
    done = *offset;
  }
  encode_rest_of(std::move(text));
}

void Tokenizer::encode_word(std::string_view input, const TrackedText& text, ByteRange word,
                            const EncodeOptions& options, std::vector<Token>& tokens) const {
  const size_t first = tokens.size();
  // A special token can also be in BPE's own vocabulary, within reach of its merges.
  const std::vector<bool>* banned = overlaps(options.plain, text.origin(word)) ? &banned_in_plain_ : nullptr;
  if (parts_->unigram) {
    parts_->unigram->encode(text.bytes(word), banned, tokens);
  } else if (!parts_->model.encode(text.bytes(word), banned, tokens)) {
    if (const ByteRange origin = text.origin(word); overlaps(options.lossless, origin)) {
      fail("the tokenizer has no token for a character in {}, so it cannot be trained: remove it",
           quote(input.substr(origin.begin, origin.size())));
    }
    log_once(*warned_of_loss_,
             "the text has a character that this tokenizer has no token for; such characters are left out",
             LogLevel::kWarning);
  }
  for (size_t i = first; i < tokens.size(); ++i)
    tokens[i].range = text.origin({word.begin + tokens[i].range.begin, word.begin + tokens[i].range.end});
}

std::string Tokenizer::decode(std::span<const int32_t> ids) const {
  Detokenizer detokenizer(parts_->decoder, false);
  std::string text;
  for (const int32_t id : ids) {
    if (const auto token = spelling(id)) text += detokenizer.push(*token);
  }
  return text + detokenizer.finish();
}

bool overlaps(std::span<const ByteRange> sorted, ByteRange range) {
  const auto next =
      std::ranges::partition_point(sorted, [&](ByteRange other) { return other.end <= range.begin; });
  return next != sorted.end() && next->begin < range.end;
}

std::vector<int32_t> ids_of(std::span<const Token> tokens) {
  std::vector<int32_t> ids;
  ids.reserve(tokens.size());
  for (const Token& token : tokens) ids.push_back(token.id);
  return ids;
}

}  // namespace temper
