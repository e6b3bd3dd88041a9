#include "server/tool_calls.h"

#include <algorithm>
#include <cctype>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "text/chat/stream_decoder.h"

namespace temper::server {
namespace {

constexpr std::string_view kSpaces = " \t\r\n";
constexpr char kAnyId = '\1';  // in a part of the syntax: where the model makes up an id for the call

// Mistral's template insists on ids of nine characters.
constexpr std::string_view kSampleId = "sample0id";
constexpr std::string_view kSampleName = "sample_tool";
constexpr std::string_view kSampleArguments = R"({"sample_key":["value",1]})";
constexpr std::string_view kSampleText = "Sample";

void skip_spaces(std::string_view& text) {
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
}

enum class Match { kNo, kSoFar, kWhole };

// Takes `part` off the front of `text`.
Match take_part(std::string_view& text, std::string_view part) {
  for (const char wanted : part) {
    skip_spaces(text);
    if (text.empty()) return Match::kSoFar;
    if (wanted == kAnyId) {
      while (!text.empty() && (std::isalnum(static_cast<unsigned char>(text[0])) != 0 || text[0] == '_'))
        text.remove_prefix(1);
    } else if (text[0] == wanted) {
      text.remove_prefix(1);
    } else {
      return Match::kNo;
    }
  }
  skip_spaces(text);
  return Match::kWhole;
}

// Takes a valid JSON object off the front of `text`.
std::optional<std::string> take_object(std::string_view& text) {
  if (!text.starts_with('{')) return std::nullopt;
  size_t end = 0;
  int64_t depth = 0;
  for (bool in_string = false; end < text.size() && (end == 0 || depth > 0); ++end) {
    if (text[end] == '"') in_string = !in_string;
    if (!in_string) depth += text[end] == '{' ? 1 : text[end] == '}' ? -1 : 0;
    if (text[end] == '\\') ++end;
  }
  std::string object(text.substr(0, end));
  if (!Json::accept(object)) return std::nullopt;
  text.remove_prefix(object.size());
  return object;
}

// What the model is trained to write for an answer of this many calls, or with 0 for one of plain text: as a
// client would get it, so without special tokens, and then without white space.
std::string sample_answer(const TextCodec& codec, int calls) {
  const Json parameters = {{"type", "object"}, {"properties", {{"sample_key", {{"type", "array"}}}}}};
  const Json tool = {
      {"type", "function"},
      {"function", {{"name", kSampleName}, {"description", "A sample."}, {"parameters", parameters}}}};
  Json answer = {{"role", "assistant"}, {"content", calls == 0 ? kSampleText : ""}};
  for (int i = 0; i < calls; ++i) {
    answer["tool_calls"].push_back({{"id", kSampleId},
                                    {"type", "function"},
                                    {"function", {{"name", kSampleName}, {"arguments", kSampleArguments}}}});
  }
  const Json question = {{"role", "user"}, {"content", "Hello."}};
  const Example example =
      codec.encode_conversation(Json::array({question, answer}), Json::array({tool})).at(0);
  StreamDecoder decoder(codec, false);
  std::string text;
  for (size_t i = 0; i < example.ids.size(); ++i) {
    if (example.trained[i] && !codec.is_stop(example.ids[i])) text += decoder.push(example.ids[i]);
  }
  text += decoder.finish();
  std::erase_if(text, [](char c) { return kSpaces.find(c) != std::string_view::npos; });
  for (size_t at = 0; (at = text.find(kSampleId, at)) != std::string::npos;)
    text.replace(at, kSampleId.size(), 1, kAnyId);
  return text;
}

// Takes `text` up to `mark` off its front, and the mark too.
std::string take_before(std::string& text, std::string_view mark) {
  const size_t at = text.find(mark);
  if (at == std::string::npos) fail("the template does not write {}", mark);
  std::string before = text.substr(0, at);
  text.erase(0, at + mark.size());
  return before;
}

}  // namespace

std::optional<CallSyntax> learn_call_syntax(const TextCodec& codec) {
  std::optional<CallSyntax> syntax;
  try {
    std::string plain = sample_answer(codec, 0);
    const std::string lead = take_before(plain, kSampleText);  // of any answer: an empty think block, say
    std::string one = sample_answer(codec, 1);
    if (one.starts_with(lead)) one.erase(0, lead.size());
    std::string open = take_before(one, kSampleName);
    std::string middle = take_before(one, kSampleArguments);
    if (open.empty() || one.find(kSampleName) != std::string::npos) return std::nullopt;
    syntax = {std::move(open), std::move(middle), std::move(one)};

    std::string two = sample_answer(codec, 2);
    take_before(two, kSampleArguments);
    syntax->between = take_before(two, kSampleName);
    return syntax;
  } catch (const Error&) {
    return syntax;  // as far as the template goes
  }
}

std::string CallReader::push(std::string_view text) {
  held_ += text;
  size_t start = 0;
  for (; start < held_.size(); ++start) {
    std::string_view rest = std::string_view(held_).substr(start);
    if (take_part(rest, syntax_.open) != Match::kNo) break;
  }
  std::string free = held_.substr(0, start);
  held_.erase(0, start);
  return free;
}

CallReader::Ending CallReader::finish() {
  const std::string text = std::exchange(held_, {});
  for (size_t start = 0; start < text.size(); ++start) {
    if (auto calls = read_calls(std::string_view(text).substr(start)); !calls.empty())
      return {text.substr(0, start), std::move(calls)};
  }
  return {text, {}};
}

std::vector<ToolCall> CallReader::read_calls(std::string_view text) const {
  if (take_part(text, syntax_.open) != Match::kWhole) return {};
  std::vector<ToolCall> calls;
  do {
    const size_t before = calls.size();
    for (const std::string& name : tools_) {
      if (!text.starts_with(name)) continue;
      std::string_view rest = text.substr(name.size());
      if (take_part(rest, syntax_.middle) != Match::kWhole) continue;
      if (std::optional<std::string> arguments = take_object(rest)) {
        calls.push_back({name, std::move(*arguments)});
        text = rest;
        break;
      }
    }
    if (calls.size() == before) return {};
    if (std::string_view rest = text; take_part(rest, syntax_.close) == Match::kWhole && rest.empty())
      return calls;
  } while (syntax_.between && take_part(text, *syntax_.between) == Match::kWhole);
  return {};
}

}  // namespace temper::server
