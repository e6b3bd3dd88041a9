#include "text/tokenizer/pre_tokenizer.h"

#include <array>
#include <optional>

#include "base/utf8.h"

namespace temper {
namespace {

constexpr std::string_view kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// Printable Latin-1 stands for itself. The other 68 bytes take the code points from 256 on, in order.
struct ByteAlphabet {
  std::array<std::string, 256> letters;
  std::array<std::optional<char>, 256 + 68> bytes;

  ByteAlphabet() {
    char32_t spare = 256;
    for (char32_t byte = 0; byte < 256; ++byte) {
      const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      const char32_t letter = printable ? byte : spare++;
      letters[byte] = utf8::encode(letter);
      bytes[letter] = static_cast<char>(byte);
    }
  }
};

const ByteAlphabet& byte_alphabet() {
  static const ByteAlphabet alphabet;
  return alphabet;
}

// Whether a stretch of text stays in one word with the stretch before it.
bool joins(SplitBehavior behavior, bool previous_matches, bool matches) {
  switch (behavior) {
    case SplitBehavior::kMergedWithPrevious:
      return matches && !previous_matches;
    case SplitBehavior::kMergedWithNext:
      return previous_matches && !matches;
    case SplitBehavior::kContiguous:
      return matches == previous_matches;
    default:
      return false;
  }
}

void split_by(Words& words, const Pattern& pattern, SplitOptions options) {
  std::vector<ByteRange> pieces;
  for (const ByteRange word : words.ranges) {
    std::optional<bool> previous;
    uint32_t done = word.begin;
    const auto take_until = [&](uint32_t end, bool matches) {
      if (previous && joins(options.behavior, *previous, matches)) {
        pieces.back().end = end;
      } else if (!matches || options.behavior != SplitBehavior::kRemoved) {
        pieces.emplace_back(done, end);
      }
      previous = matches;
      done = end;
    };
    for (const ByteRange match : pattern.find_all(words.text.bytes(word))) {
      if (word.begin + match.begin > done) take_until(word.begin + match.begin, options.invert);
      take_until(word.begin + match.end, !options.invert);
    }
    if (done < word.end) take_until(word.end, options.invert);
  }
  std::erase_if(pieces, [](ByteRange piece) { return piece.size() == 0; });
  words.ranges = std::move(pieces);
}

// `write(word, result)` appends each word's new spelling.
template <class Write>
void respell(Words& words, const Write& write) {
  TrackedText result = words.text.empty_like();
  for (ByteRange& word : words.ranges) {
    const size_t begin = result.size();
    write(word, result);
    word = {begin, result.size()};
  }
  words.text = std::move(result);
}

}  // namespace

PreTokenizer split_pre_tokenizer(Pattern pattern, SplitOptions options) {
  return [pattern = std::move(pattern), options](Words& words) { split_by(words, pattern, options); };
}

PreTokenizer byte_level_pre_tokenizer(ByteLevelOptions options) {
  return [options, pattern = Pattern::regex(kGpt2Words)](Words& words) {
    const TrackedText& text = words.text;
    if (options.add_prefix_space) {
      respell(words, [&](ByteRange word, TrackedText& result) {
        if (!text.bytes(word).starts_with(' ')) result.append(" ", text.origin(word.begin));
        result.append(text, word);
      });
    }
    if (options.use_regex) split_by(words, pattern, {});
    const auto& letters = byte_alphabet().letters;
    respell(words, [&](ByteRange word, TrackedText& result) {
      for (size_t at = word.begin; at < word.end; ++at)
        result.append(letters[static_cast<uint8_t>(text.bytes()[at])], text.origin(at));
    });
  };
}

PreTokenizer metaspace_pre_tokenizer(const MetaspaceOptions& options) {
  return [options, mark = Pattern::literal(options.replacement)](Words& words) {
    const TrackedText& text = words.text;
    respell(words, [&](ByteRange word, TrackedText& result) {
      const bool wanted = options.scheme == PrependScheme::kAlways ||
                          (options.scheme == PrependScheme::kFirst && text.origin(word.begin).begin == 0);
      const bool present =
          text.bytes(word).starts_with(' ') || text.bytes(word).starts_with(options.replacement);
      if (wanted && !present) result.append(options.replacement, text.origin(word.begin));
      for (size_t at = word.begin; at < word.end; ++at) {
        const std::string_view byte = text.bytes().substr(at, 1);
        result.append(byte == " " ? options.replacement : byte, text.origin(at));
      }
    });
    if (options.split) split_by(words, mark, {.behavior = SplitBehavior::kMergedWithNext});
  };
}

std::string in_byte_alphabet(std::string_view bytes) {
  std::string letters;
  for (const char byte : bytes) letters += byte_alphabet().letters[static_cast<uint8_t>(byte)];
  return letters;
}

std::string from_byte_alphabet(std::string_view token) {
  const auto& known = byte_alphabet().bytes;
  std::string bytes;
  for (size_t at = 0; at < token.size();) {
    const char32_t letter = utf8::next(token, at);
    if (letter >= known.size() || !known[letter]) return std::string(token);
    bytes += *known[letter];
  }
  return bytes;
}

}  // namespace temper
