#include "text/tokenizer/detokenizer.h"

#include <utility>

#include "base/strings.h"
#include "base/utf8.h"
#include "text/tokenizer/pre_tokenizer.h"

namespace temper {
namespace {

using Kind = DecodeStep::Kind;

std::string replace(std::string_view token, const Pattern& pattern, std::string_view content) {
  std::string result;
  size_t done = 0;
  for (const ByteRange match : pattern.find_all(token)) {
    result.append(token, done, match.begin - done).append(content);
    done = match.end;
  }
  return result.append(token, done);
}

}  // namespace

std::optional<char> fallback_byte(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  return parse_count(token.substr(3, 2), 16);
}

std::string bytes_of_token(std::span<const DecodeStep> steps, std::string_view spelling) {
  std::string token(spelling);
  for (const DecodeStep& step : steps) {
    if (step.kind == Kind::kByteLevel) return from_byte_alphabet(token);
    if (const auto byte = fallback_byte(token); byte && step.kind == Kind::kByteFallback) return {*byte};
    if (step.kind == Kind::kReplace || step.kind == Kind::kMetaspace)
      token = replace(token, *step.pattern, step.content);
    if (step.kind == Kind::kJoinWithSpaces) token.insert(0, 1, ' ');
  }
  return token;
}

Detokenizer::Detokenizer(std::span<const DecodeStep> steps, bool continues_text) {
  bool fused = false;
  for (const DecodeStep& step : steps) {
    stages_.push_back({&step, fused, !continues_text, continues_text ? 0 : step.start, {}});
    fused = fused || step.fuses();
  }
}

std::string Detokenizer::push(std::string_view spelling) {
  feed(0, spelling);
  return std::exchange(ready_, {});
}

std::string Detokenizer::finish() {
  for (size_t index = 0; index < stages_.size(); ++index) flush(index);
  return std::exchange(ready_, {});
}

void Detokenizer::feed(size_t index, std::string_view token) {
  if (index == stages_.size()) {
    ready_ += token;
    return;
  }
  Stage& stage = stages_[index];
  const DecodeStep& step = *stage.step;
  const bool first = std::exchange(stage.at_start, false);
  switch (step.kind) {
    case Kind::kFuse:
      return feed(index + 1, token);
    case Kind::kReplace:
      return feed(index + 1, replace(token, *step.pattern, step.content));
    case Kind::kMetaspace:
      return feed(index + 1, replace(token, *step.pattern, first && step.start > 0 ? "" : step.content));
    case Kind::kJoinWithSpaces:
      return feed(index + 1, std::string(first ? "" : " ").append(token));
    case Kind::kStrip:
      return feed(index + 1, strip(stage, token));
    case Kind::kByteLevel:
      stage.held += from_byte_alphabet(token);
      return feed(index + 1, utf8::take_text(stage.held, false));
    case Kind::kByteFallback:
      // One bad byte spoils its whole run of byte tokens, so the run waits until it ends.
      if (const std::optional<char> byte = fallback_byte(token)) {
        stage.held += *byte;
        return;
      }
      flush(index);
      return feed(index + 1, token);
  }
}

void Detokenizer::flush(size_t index) {
  Stage& stage = stages_[index];
  std::string held = std::exchange(stage.held, {});
  if (held.empty() || stage.step->kind == Kind::kStrip) return;
  if (stage.step->kind == Kind::kByteFallback && !utf8::is_valid(held)) {
    for (size_t i = 0; i < held.size(); ++i) feed(index + 1, utf8::kReplacement);
  } else {
    feed(index + 1, utf8::take_text(held, true));
  }
}

std::string Detokenizer::strip(Stage& stage, std::string_view token) {
  const DecodeStep& step = *stage.step;
  if (!stage.fused) {
    stage.to_strip = step.start;
    stage.held.clear();
  }
  for (; stage.to_strip > 0 && token.starts_with(step.content); --stage.to_strip)
    token.remove_prefix(step.content.size());
  if (!token.empty()) stage.to_strip = 0;
  std::string text = std::exchange(stage.held, {}).append(token);
  for (size_t i = 0; i < step.stop && text.ends_with(step.content); ++i) {
    text.resize(text.size() - step.content.size());
    stage.held += step.content;
  }
  return text;
}

}  // namespace temper
