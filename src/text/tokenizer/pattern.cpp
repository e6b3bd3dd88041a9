#include "text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "base/utf8.h"

namespace temper {
namespace {

using Code = std::unique_ptr<pcre2_code, void (*)(pcre2_code*)>;

std::string reason_of(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

Code compile(std::string_view source, int& error) {
  PCRE2_SIZE offset = 0;
  constexpr uint32_t kOptions = PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
  return {pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(), kOptions, &error, &offset,
                        nullptr),
          pcre2_code_free};
}

[[noreturn]] void refuse(std::string_view syntax) {
  fail("{} in a regular expression is not supported", syntax);
}

// The escape at the start of `rest`: "\s", "\p{L}".
std::string_view escape_at(std::string_view rest) {
  const bool braced = rest.starts_with("\\p{") || rest.starts_with("\\P{") || rest.starts_with("\\x{");
  const size_t close = braced ? rest.find('}') : std::string_view::npos;
  return rest.substr(0, close == std::string_view::npos ? 2 : close + 1);
}

std::string translate_escape(std::string_view escape) {
  if (escape == "\\s") return "\\p{White_Space}";  // PCRE2's own \s also takes U+180E
  if (escape == "\\S") return "\\P{White_Space}";
  if (escape.size() == 2 && std::string_view("wWbBhHvV").find(escape[1]) != std::string_view::npos)
    refuse(escape);
  if (escape.size() > 6 && escape[1] != 'x') {
    // To PCRE2 a script's bare name means its extensions, which include shared punctuation.
    std::string script = fmt::format("{}sc:{}", escape.substr(0, 3), escape.substr(3));
    if (int error = 0; compile(script, error)) return script;
  }
  return std::string(escape);
}

std::string translate(std::string_view source) {
  std::string result;
  bool in_class = false;
  while (!source.empty()) {
    if (source[0] == '\\') {
      const std::string_view escape = escape_at(source);
      result += translate_escape(escape);
      source.remove_prefix(escape.size());
      continue;
    }
    if (in_class && source[0] == '[') refuse("a nested character class");
    if (in_class && source.starts_with("&&")) refuse("&&");
    if (!in_class && source.starts_with("}+")) refuse("{n,m}+");
    if (!in_class && source.starts_with("{,")) refuse("{,n}");
    if (!in_class && source.starts_with("(?m")) refuse("(?m)");
    in_class = source[0] == '[' || (in_class && source[0] != ']');
    result += source[0];
    source.remove_prefix(1);
  }
  return result;
}

std::vector<ByteRange> find_matches(const pcre2_code* code, std::string_view text) {
  thread_local const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  std::vector<ByteRange> found;
  for (size_t at = 0; at <= text.size();) {
    const int status = pcre2_match(code, reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), at,
                                   PCRE2_NO_UTF_CHECK, match.get(), nullptr);
    if (status == PCRE2_ERROR_NOMATCH) break;
    if (status < 0) fail("a regular expression gave up on this text: {}", reason_of(status));
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
    if (bounds[0] < bounds[1] || found.empty() || found.back().end != bounds[1]) {
      found.emplace_back(bounds[0], bounds[1]);
      at = bounds[1];
    } else if (at < text.size()) {
      utf8::next(text, at);  // an empty match does not count where the last match ended
    } else {
      break;
    }
  }
  return found;
}

}  // namespace

Pattern Pattern::literal(std::string text) {
  if (text.empty()) fail("an empty pattern is not supported");
  Pattern pattern;
  pattern.literal_ = std::move(text);
  return pattern;
}

Pattern Pattern::regex(std::string_view source) { return perl_regex(translate(source)); }

Pattern Pattern::perl_regex(std::string_view source) {
  int error = 0;
  Code code = compile(source, error);
  if (!code) fail("cannot compile a regular expression: {}", reason_of(error));
  pcre2_jit_compile(code.get(), PCRE2_JIT_COMPLETE);  // where the system forbids it, PCRE2 interprets
  Pattern pattern;
  pattern.compiled_ = std::move(code);
  return pattern;
}

std::vector<ByteRange> Pattern::find_all(std::string_view text) const {
  if (text.empty()) return {};
  if (compiled_) return find_matches(compiled_.get(), text);
  std::vector<ByteRange> found;
  for (size_t at = text.find(literal_); at != std::string_view::npos;
       at = text.find(literal_, found.back().end))
    found.emplace_back(at, at + literal_.size());
  return found;
}

}  // namespace temper
