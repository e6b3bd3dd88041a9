#include "text/tokenizer/bpe.h"

#include <algorithm>
#include <queue>
#include <tuple>

#include "base/quote.h"
#include "base/utf8.h"

namespace temper {
namespace {

constexpr int32_t kAbsorbed = -1;  // the id of a symbol that has become part of its left neighbour

uint64_t pair_key(int32_t left, int32_t right) {
  return uint64_t{static_cast<uint32_t>(left)} << 32 | static_cast<uint32_t>(right);
}

// Two neighbours that could merge. It is stale once either has another id.
struct Candidate {
  int32_t rank, position, left_id, right_id, merged_id;
  bool operator>(const Candidate& other) const {
    return std::tie(rank, position) > std::tie(other.rank, other.position);
  }
};

}  // namespace

Bpe::Bpe(Vocabulary vocabulary, BpeOptions options)
    : vocabulary_(std::move(vocabulary)), options_(std::move(options)) {
  for (const auto& [token, id] : vocabulary_) {
    if (token.empty()) continue;
    size_t end = 0;
    const char32_t first = utf8::next(token, end);
    if (end == token.size()) characters_[first] = id;
  }
  if (options_.byte_fallback) {
    for (int byte = 0; byte < 256; ++byte) bytes_[byte] = find(fmt::format("<0x{:02X}>", byte));
  }
}

std::optional<int32_t> Bpe::find(const std::string& token) const {
  const auto found = vocabulary_.find(token);
  return found == vocabulary_.end() ? std::nullopt : std::optional(found->second);
}

bool Bpe::has_characters_of(std::string_view token) const {
  for (size_t at = 0; at < token.size();) {
    if (!characters_.contains(utf8::next(token, at))) return false;
  }
  return true;
}

std::vector<Bpe::ListedMerge> Bpe::merges() const {
  std::vector<ListedMerge> list;
  list.reserve(merges_.size());
  for (const auto& [pair, merge] : merges_)
    list.push_back({merge.rank, static_cast<int32_t>(pair >> 32), static_cast<int32_t>(pair), merge.id});
  return list;
}

void Bpe::add_merge(const std::string& left, const std::string& right) {
  const auto id_of = [&](const std::string& token) {
    const auto id = find(token);
    if (!id)
      fail("merge {} needs the token {}, which is not in the vocabulary", next_rank_ + 1, quote(token));
    return *id;
  };
  const int32_t left_id = id_of(left);
  const int32_t right_id = id_of(right);
  merges_[pair_key(left_id, right_id)] = {next_rank_, id_of(left + right)};
  ++next_rank_;
}

void Bpe::add_merges_into(const std::string& token, int32_t rank) {
  const int32_t id = vocabulary_.at(token);
  if (!has_characters_of(token)) fail("the token {} has a character that is no token itself", quote(token));
  for (size_t at = 0; at < token.size();) {
    utf8::next(token, at);
    const std::optional<int32_t> left = at < token.size() ? find(token.substr(0, at)) : std::nullopt;
    if (const auto right = left ? find(token.substr(at)) : std::nullopt)
      merges_[pair_key(*left, *right)] = {rank, id};
  }
}

bool Bpe::encode(std::string_view word, const std::vector<bool>* banned, std::vector<Token>& tokens) const {
  if (options_.ignore_merges) {
    if (const auto id = find(std::string(word)); id && (banned == nullptr || !(*banned)[*id])) {
      tokens.push_back({*id, {0, word.size()}});
      return true;
    }
  }
  const size_t first = tokens.size();
  const bool complete = spell(word, tokens);
  if (tokens.size() > first + 1) merge(tokens, first, banned);
  return complete;
}

// One token for each character, or for each of its bytes.
bool Bpe::spell(std::string_view word, std::vector<Token>& tokens) const {
  bool complete = true;
  std::optional<Token> unknown;  // waits for the next known character, as in `tokenizers`
  const auto flush_unknown = [&] {
    if (unknown) tokens.push_back(*unknown);
    unknown.reset();
  };
  const auto byte_id = [&](char byte) { return bytes_[static_cast<uint8_t>(byte)]; };
  for (size_t at = 0; at < word.size();) {
    const size_t begin = at;
    const auto character = characters_.find(utf8::next(word, at));
    std::optional<int32_t> known =
        character == characters_.end() ? std::nullopt : std::optional(character->second);
    if (at == word.size() && !options_.word_suffix.empty())
      known = find(std::string(word.substr(begin)) + options_.word_suffix);
    if (known) {
      flush_unknown();
      tokens.push_back({*known, {begin, at}});
    } else if (std::all_of(word.begin() + begin, word.begin() + at, byte_id)) {
      for (size_t i = begin; i < at; ++i) tokens.push_back({*byte_id(word[i]), {i, i + 1}});
    } else if (!options_.unknown_token) {
      complete = false;
    } else if (unknown && options_.fuse_unknown) {
      unknown->range.end = at;
    } else {
      flush_unknown();
      const auto id = find(*options_.unknown_token);
      if (!id) fail("the tokenizer's unk_token {} is not in its vocabulary", quote(*options_.unknown_token));
      unknown = {*id, {begin, at}};
    }
  }
  flush_unknown();
  return complete;
}

void Bpe::merge(std::vector<Token>& tokens, size_t first, const std::vector<bool>* banned) const {
  Token* symbols = tokens.data() + first;
  const auto count = static_cast<int32_t>(tokens.size() - first);
  struct Link {
    int32_t previous, next;
  };
  std::vector<Link> links(count);
  for (int32_t i = 0; i < count; ++i) links[i] = {i - 1, i + 1};

  std::vector<Candidate> storage;
  storage.reserve(count);
  std::priority_queue queue(std::greater<>(), std::move(storage));
  const auto propose = [&](int32_t left) {
    if (left < 0 || links[left].next == count) return;
    const int32_t right_id = symbols[links[left].next].id;
    const auto found = merges_.find(pair_key(symbols[left].id, right_id));
    if (found == merges_.end() || (banned != nullptr && (*banned)[found->second.id])) return;
    queue.push({found->second.rank, left, symbols[left].id, right_id, found->second.id});
  };
  for (int32_t i = 0; i < count; ++i) propose(i);

  while (!queue.empty()) {
    const Candidate best = queue.top();
    queue.pop();
    const int32_t left = best.position;
    const int32_t right = links[left].next;
    if (symbols[left].id != best.left_id || right == count || symbols[right].id != best.right_id) continue;
    symbols[left].id = best.merged_id;
    symbols[left].range.end = std::max(symbols[left].range.end, symbols[right].range.end);
    symbols[right].id = kAbsorbed;
    links[left].next = links[right].next;
    if (links[left].next < count) links[links[left].next].previous = left;
    propose(links[left].previous);
    propose(left);
  }
  const auto absorbed = [](const Token& token) { return token.id == kAbsorbed; };
  tokens.erase(std::remove_if(tokens.begin() + first, tokens.end(), absorbed), tokens.end());
}

}  // namespace temper
