#include "text/chat/answer_syntax.h"

#include <algorithm>
#include <functional>

#include "base/strings.h"
#include "text/chat/call_notations.h"
#include "text/chat/chat_renderer.h"
#include "text/chat/stream_decoder.h"

namespace temper {
namespace {

using Notation = CallSyntax::Notation;

constexpr char kTokenBegin = '\xFF', kTokenEnd = '\xFE';

// In alphabetical order, as Gemma 4 writes them.
constexpr std::string_view kFirstKey = "key_one", kFirstValue = "first value";
constexpr std::string_view kSecondKey = "key_two", kSecondValue = "second value";

Json sample_arguments() { return {{kFirstKey, kFirstValue}, {kSecondKey, kSecondValue}}; }

Json sample_calls(int count, std::string_view text = "") {
  Json message = sample_chat::calling(count);
  message["content"] = text;
  for (Json& call : message["tool_calls"]) call["function"]["arguments"] = sample_arguments();
  return message;
}

size_t place_of(std::string_view text, std::string_view part, size_t from = 0) {
  const size_t at = text.find(part, from);
  if (at == std::string_view::npos) fail("the template does not write {}", part);
  return at;
}

std::string text_between(std::string_view text, std::string_view before, std::string_view after) {
  const size_t begin = place_of(text, before) + before.size();
  return std::string(text.substr(begin, place_of(text, after, begin) - begin));
}

// Where the sample call stands in an answer, and its notation.
struct CallInAnswer {
  CallSyntax syntax;
  size_t begin, end;

  // Whether the reader finds the sample there. If so, `end` is set.
  bool reads_back(std::string_view answer) {
    std::string_view rest = answer.substr(begin);
    const std::optional<ToolCall> call = take_call(rest, syntax, offered_tools(sample_chat::tools()));
    end = answer.size() - rest.size();
    return call && Json::parse(call->arguments) == sample_arguments();
  }
};

std::optional<CallInAnswer> find_bracketed_call(std::string_view answer) {
  const size_t name = place_of(answer, sample_chat::kFunction), key = place_of(answer, kFirstKey);
  for (const size_t inside : {name, answer.rfind('{', key) - 1}) {
    CallInAnswer found{{}, answer.rfind('{', inside)};
    if (found.begin < answer.size() && found.reads_back(answer)) return found;
  }
  const size_t name_end = name + std::string_view(sample_chat::kFunction).size();
  const size_t bracket = answer.find_last_of("{(", key);
  if (bracket < name_end || bracket > key) return std::nullopt;
  for (const Notation notation : {Notation::kJson, Notation::kPython, Notation::kQuoteTokens}) {
    CallInAnswer found{
        {.notation = notation, .middle = std::string(answer.substr(name_end, bracket - name_end))}, name};
    if (notation == Notation::kQuoteTokens) {
      const std::string lead = text_between(answer, kFirstKey, kFirstValue);
      if (lead.size() < 2) break;
      found.syntax.quote = lead.substr(1);
    }
    if (found.reads_back(answer)) return found;
  }
  return std::nullopt;
}

CallInAnswer find_tagged_call(std::string_view answer) {
  const std::string lead = text_between(answer, sample_chat::kFunction, kFirstKey);
  const std::string joint = text_between(answer, kFirstValue, kSecondKey);
  const size_t tag = std::min(joint.rfind('<'), joint.size());
  const size_t cut = tag > 0 && joint[tag - 1] == kTokenBegin ? tag - 1 : tag;
  CallInAnswer found{{.notation = Notation::kTags,
                      .key_open = joint.substr(cut),
                      .key_close = text_between(answer, kFirstKey, kFirstValue),
                      .value_close = joint.substr(0, cut)},
                     place_of(answer, sample_chat::kFunction)};
  CallSyntax& syntax = found.syntax;
  if (syntax.key_open.empty() || !lead.ends_with(syntax.key_open) || trim_blanks(syntax.key_close).empty() ||
      trim_blanks(syntax.value_close).empty())
    fail("the template writes arguments in an unknown way");
  syntax.middle = lead.substr(0, lead.size() - syntax.key_open.size());
  if (!found.reads_back(answer)) fail("the template writes arguments in an unknown way");
  return found;
}

class SyntaxLearner {
 public:
  SyntaxLearner(const TextCodec& codec, bool with_tools)
      : codec_(codec), tools_(with_tools ? sample_chat::tools() : Json()) {}

  AnswerSyntax learn() {
    attempt([&] { find_channels(); });
    if (!syntax_.channels) find_think_tags();
    if (tools_.is_null()) return std::move(syntax_);
    attempt([&] { find_calls(); });
    // Granite 3's template has no place for calls, and asks in words for a list of them after this token.
    if (contains(codec_.chat_template_source(), "<|tool_call|>"))
      syntax_.calls.push_back({.open = in_marks("<|tool_call|>") + "[", .close = "]", .between = ","});
    return std::move(syntax_);
  }

 private:
  static void attempt(const std::function<void()>& step) {
    try {
      step();
    } catch (const Error&) {
      return;  // as far as the template goes
    }
  }

  std::string marked_text(std::span<const int32_t> ids) {
    std::ranges::copy_if(ids, std::inserter(syntax_.tokens, syntax_.tokens.end()),
                         [&](int32_t id) { return codec_.tokenizer().is_special(id); });
    return decode_marked(codec_, ids, syntax_.tokens);
  }

  // The text with the special tokens that it spells.
  std::string in_marks(std::string text) {
    const std::vector<Token> tokens = codec_.tokenizer().find_special(text);
    for (auto token = tokens.rbegin(); token != tokens.rend(); ++token) {
      const ByteRange range = token->range;
      text.replace(range.begin, range.size(), marked(text.substr(range.begin, range.size())));
      syntax_.tokens.insert(token->id);
    }
    return text;
  }

  struct Sample {
    std::string prompt, answer;  // the first spells its tokens; the second is marked, and has no stop token
  };
  Sample sample(const Json& message, bool thinking = false) {
    const Json question = sample_chat::message("user", sample_chat::kQuestion);
    const Example example =
        codec_.encode_conversation(Json::array({question, message}), tools_, {{kEnableThinking, thinking}})
            .at(0);
    const std::span<const int32_t> ids = example.ids;
    const auto begin =
        static_cast<size_t>(std::ranges::find(example.trained, true) - example.trained.begin());
    size_t end = begin;
    while (end < ids.size() && example.trained[end] && !codec_.is_stop(ids[end])) ++end;
    Sample result{codec_.decode(ids.first(begin)), marked_text(ids.subspan(begin, end - begin))};
    const std::string_view id = sample_chat::kCallId;
    for (size_t at = 0; (at = result.answer.find(id, at)) != std::string::npos;)
      result.answer.replace(at, id.size(), 1, kAnyId);
    return result;
  }

  static Json plain_answer() { return sample_chat::message("assistant", sample_chat::kAnswer); }

  void find_channels() {
    const Sample plain = sample(plain_answer());
    if (!plain.prompt.ends_with("<|start|>assistant") || !contains(plain.answer, "<|message|>")) return;
    syntax_.channels = {in_marks("<|message|>"), {in_marks("<|end|>"), in_marks("<|eom|>")}};
    in_marks("<|start|><|channel|><|constrain|>");
  }

  void find_think_tags() {
    std::vector<ThinkTags> tags(known_think_tags().begin(), known_think_tags().end());
    const auto others = std::ranges::stable_partition(
        tags, [&](const ThinkTags& each) { return contains(codec_.chat_template_source(), each.close); });
    syntax_.has_own_tags = others.size() < tags.size();
    if (!syntax_.has_own_tags) {
      attempt([&] {
        tags.insert(tags.begin(), sampled_think_tags());
        syntax_.has_own_tags = true;
      });
    }
    for (const auto& [open, close] : tags) syntax_.think_tags.push_back({in_marks(open), in_marks(close)});
  }

  ThinkTags sampled_think_tags() {
    Json message = plain_answer();
    message[kReasoningKeys[0]] = sample_chat::kReasoning;
    const Sample reasoned = sample(message, true);
    const std::string text = reasoned.prompt + with_tokens_spelled(reasoned.answer);
    const std::string before = text_between(text, sample_chat::kQuestion, sample_chat::kReasoning);
    const std::string after = text_between(text, sample_chat::kReasoning, sample_chat::kAnswer);
    const std::vector<std::string_view> opening = tags_in(before), closing = tags_in(after);
    if (opening.empty() || closing.empty() || !trim_blanks(before).ends_with(opening.back()) ||
        !trim_blanks(after).starts_with(closing.front()))
      fail("the template has no think tags");
    // A tag that every prompt ends in opens nothing, unless plain answers close it.
    const Sample plain = sample(plain_answer(), true);
    if (trim_blanks(plain.prompt).ends_with(opening.back()) && !contains(plain.answer, closing.front()))
      fail("the template has no think tags");
    return {std::string(opening.back()), std::string(closing.front())};
  }

  // Less what starts any answer, such as an empty think block, or a message's header.
  std::string calls_text(const Json& message) {
    std::string text = sample(message).answer;
    if (syntax_.channels) {
      const std::string& tag = syntax_.channels->message;
      return text.substr(place_of(text, tag) + tag.size());
    }
    const std::string plain = sample(plain_answer()).answer;
    const std::string_view lead =
        trim_blanks(std::string_view(plain).substr(0, place_of(plain, sample_chat::kAnswer)));
    return trim_blanks(text).starts_with(lead) ? text.substr(text.find(lead) + lead.size()) : text;
  }

  void find_calls() {
    const std::string one = calls_text(sample_calls(1));
    const std::optional<CallInAnswer> bracketed = find_bracketed_call(one);
    auto [found, begin, end] = bracketed ? *bracketed : find_tagged_call(one);
    found.open = one.substr(0, begin);
    found.close = one.substr(end);
    if ((trim_blanks(found.open).empty() && found.notation != Notation::kObject) ||
        contains(found.close, sample_chat::kFunction))
      return;
    CallSyntax& syntax = syntax_.calls.emplace_back(std::move(found));
    if (syntax_.channels) return;
    const std::string call = one.substr(begin, end - begin);
    attempt([&] { syntax.between = text_between(calls_text(sample_calls(2)), call, call); });
    const std::string spoken = calls_text(sample_calls(1, sample_chat::kAnswer));
    syntax.text_follows = place_of(spoken, sample_chat::kAnswer) > place_of(spoken, call);
  }

  const TextCodec& codec_;
  Json tools_;
  AnswerSyntax syntax_;
};

}  // namespace

std::string marked(std::string_view token) { return kTokenBegin + std::string(token) + kTokenEnd; }

std::string without_tokens(std::string_view marked_text) {
  std::string text;
  for (bool in_token = false; const char c : marked_text) {
    if (c == kTokenBegin || c == kTokenEnd) {
      in_token = c == kTokenBegin;
    } else if (!in_token) {
      text += c;
    }
  }
  return text;
}

std::string with_tokens_spelled(std::string marked_text) {
  std::erase_if(marked_text, [](char c) { return c == kTokenBegin || c == kTokenEnd; });
  return marked_text;
}

std::string decode_marked(const TextCodec& codec, std::span<const int32_t> ids,
                          const std::set<int32_t>& tokens) {
  StreamDecoder decoder(codec, false);
  std::string text;
  for (const int32_t id : ids) text += push_marked(decoder, codec, id, tokens);
  return text + decoder.finish();
}

// Bytes that the decoder holds back come before the token.
std::string push_marked(StreamDecoder& decoder, const TextCodec& codec, int32_t id,
                        const std::set<int32_t>& tokens) {
  return tokens.contains(id) ? decoder.finish() + marked(codec.token_bytes(id)) : decoder.push(id);
}

AnswerSyntax learn_answer_syntax(const TextCodec& codec, bool with_tools) {
  return SyntaxLearner(codec, with_tools).learn();
}

}  // namespace temper
