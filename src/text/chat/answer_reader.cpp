#include "text/chat/answer_reader.h"

#include <algorithm>
#include <utility>

#include "base/strings.h"
#include "text/chat/rendering.h"

namespace temper {
namespace {

constexpr size_t kPromptEndTokens = 32;  // enough to spell an opening tag
constexpr size_t kMaxHeaderBytes = 1024;
// Each try at reading calls may take the time of the whole answer.
constexpr int kMaxCallTries = 64;

const AnswerSyntax kNoSyntax;

// Llama 3's calls are bare JSON, of which not every object must wait for the answer's end.
PartMatch match_opening(std::string_view text, const CallSyntax& syntax) {
  return take_part(text, trim_blanks(syntax.open).empty() ? "{\"name\"" : std::string_view(syntax.open));
}

// The first place from `from` on where calls may start, with the white space before them.
size_t next_opening(std::string_view text, size_t from, std::span<const CallSyntax> syntaxes) {
  for (; from < text.size(); from = std::min(text.find_first_not_of(kBlanks, from), text.size() - 1) + 1) {
    const auto may_open = [&](const CallSyntax& syntax) {
      return match_opening(text.substr(from), syntax) != PartMatch::kNo;
    };
    if (std::ranges::any_of(syntaxes, may_open)) break;
  }
  return std::min(from, text.size());
}

// The calls that `text` is, and any text that the syntax lets follow them.
std::optional<AnswerPart> read_calls(std::string_view text, const CallSyntax& syntax,
                                     const OfferedTools& tools) {
  if (take_part(text, syntax.open) != PartMatch::kWhole) return std::nullopt;
  AnswerPart part;
  while (std::optional<ToolCall> call = take_call(text, syntax, tools)) {
    part.calls.push_back(std::move(*call));
    std::string_view rest = text;
    const bool closed = take_part(rest, syntax.close) == PartMatch::kWhole;
    if (closed && trim_blanks(rest).empty()) return part;
    if (syntax.between && take_part(text, *syntax.between) == PartMatch::kWhole) continue;
    if (!closed || !syntax.text_follows) break;
    part.text = rest;
    return part;
  }
  return std::nullopt;
}

// NAME of "to=NAME", which may stand before or after the channel.
std::string_view recipient_in(std::string_view header) {
  const size_t at = header.find("to=");
  if (at == std::string_view::npos) return "";
  header.remove_prefix(at + 3);
  return header.substr(0, header.find_first_of(" \n<\xFF"));
}

}  // namespace

AnswerReader::AnswerReader(const TextCodec& codec, bool continues_text)
    : codec_(&codec), syntax_(&kNoSyntax), decoder_(codec, continues_text) {}

AnswerReader::AnswerReader(const TextCodec& codec, std::span<const int32_t> prompt, const Json& tools)
    : codec_(&codec),
      syntax_(&codec.answer_syntax(!tools.empty())),
      tools_(offered_tools(tools)),
      decoder_(codec, false),
      state_(State::kStart) {
  if (!syntax_->has_own_tags) return;
  const ThinkTags& tags = syntax_->think_tags.front();
  const std::string end =
      decode_marked(codec, prompt.last(std::min(prompt.size(), kPromptEndTokens)), syntax_->tokens);
  if (trim_blanks(end).ends_with(tags.open)) opened_by_prompt_ = &tags;
}

AnswerPart AnswerReader::push(int32_t id) {
  unread_ += push_marked(decoder_, *codec_, id, syntax_->tokens);
  while (step(false)) continue;
  return std::exchange(ready_, {});
}

AnswerPart AnswerReader::finish() {
  unread_ += decoder_.finish();
  while (step(true)) continue;
  state_ == State::kToolMessage ? finish_tool_message() : finish_calls();
  return std::exchange(ready_, {});
}

bool AnswerReader::step(bool last) {
  if (unread_.empty()) return false;
  if (state_ == State::kStart) return read_start(last);
  return state_ == State::kHeader ? read_header(last) : read_body(last);
}

bool AnswerReader::read_start(bool last) {
  const size_t blanks = std::min(unread_.find_first_not_of(kBlanks), unread_.size());
  const std::string_view start = std::string_view(unread_).substr(blanks);
  bool may_open = start.empty();
  const auto opens_with = [&](std::string_view tag) {
    may_open = may_open || tag.starts_with(start);
    return start.starts_with(tag);
  };
  if (syntax_->channels && (starts_with_token(start) || opens_with("to=") || opens_with("<|"))) {
    state_ = State::kHeader;
    return true;
  }
  for (const ThinkTags& tags : syntax_->think_tags) {
    if (!opens_with(tags.open)) continue;
    unread_.erase(0, blanks + tags.open.size());
    open_think_block(tags);
    return true;
  }
  if (may_open && !last) return false;
  opened_by_prompt_ != nullptr ? open_think_block(*opened_by_prompt_) : enter(State::kText);
  return true;
}

bool AnswerReader::read_header(bool last) {
  const std::string& tag = syntax_->channels->message;
  const size_t end = unread_.find(tag);
  if (end == std::string::npos) {
    if (unread_.size() > kMaxHeaderBytes) {
      enter(State::kText);
      return true;
    }
    if (last) unread_.clear();
    return false;
  }
  const std::string header = unread_.substr(0, end);
  unread_.erase(0, end + tag.size());
  recipient_ = recipient_in(header);
  if (recipient_ == "self" || (recipient_.empty() && contains(header, "analysis"))) {
    enter(State::kReasoning);
  } else {
    enter(recipient_.empty() || recipient_ == "user" ? State::kText : State::kToolMessage);
  }
  return true;
}

bool AnswerReader::read_body(bool last) {
  const auto [at, end] = find_tag(unread_, ends_);
  const size_t body_bytes = !end && last ? unread_.size() : at;
  const std::string body = unread_.substr(0, body_bytes);
  unread_.erase(0, body_bytes + (end ? ends_[*end].size() : 0));
  if (state_ == State::kToolMessage) {
    maybe_calls_ += body;
  } else {
    in_reasoning() ? add_reasoning(body) : add_text(body);
  }
  if (!end) return false;

  if (syntax_->channels) {
    if (state_ == State::kToolMessage) finish_tool_message();
    if (has_text_) text_gap_ = "\n\n";
    state_ = State::kStart;
  } else if (in_reasoning()) {
    skips_blanks_ = !has_text_;
    enter(State::kText);
  } else {
    open_think_block(*std::ranges::find(syntax_->think_tags, ends_[*end], &ThinkTags::open));
  }
  return true;
}

void AnswerReader::open_think_block(const ThinkTags& tags) {
  enter(State::kReasoning);
  ends_ = {tags.close};
}

void AnswerReader::enter(State state) {
  state_ = state;
  if (in_reasoning() && has_reasoning_) reasoning_gap_ = "\n\n";
  ends_ = syntax_->channels ? syntax_->channels->ends : std::vector<std::string>();
  // Within the text, only a special token opens a think block: characters there are ones that it speaks of.
  for (const ThinkTags& tags : syntax_->think_tags) {
    if (starts_with_token(tags.open)) ends_.push_back(tags.open);
  }
}

void AnswerReader::add_reasoning(std::string_view marked_text) {
  const std::string text = without_tokens(marked_text);
  const size_t end = text.find_last_not_of(kBlanks) + 1;  // 0 if it is blank
  if (end > 0) {
    const size_t begin = std::exchange(has_reasoning_, true) ? 0 : text.find_first_not_of(kBlanks);
    ready_.reasoning += std::exchange(reasoning_gap_, {}) + text.substr(begin, end - begin);
  }
  if (has_reasoning_) reasoning_gap_ += text.substr(end);
}

void AnswerReader::add_text(std::string_view marked_text) {
  if (syntax_->channels || syntax_->calls.empty()) return release_text(marked_text);
  maybe_calls_ += marked_text;
  const size_t free = next_opening(maybe_calls_, 0, syntax_->calls);
  release_text(std::string_view(maybe_calls_).substr(0, free));
  maybe_calls_.erase(0, free);
}

void AnswerReader::release_text(std::string_view marked_text) {
  std::string text = without_tokens(marked_text);
  if (skips_blanks_) text.erase(0, text.find_first_not_of(kBlanks));
  if (text.empty()) return;
  skips_blanks_ = false;
  has_text_ = true;
  ready_.text += std::exchange(text_gap_, {}) + text;
}

void AnswerReader::finish_tool_message() {
  const std::string body = std::exchange(maybe_calls_, {});
  constexpr std::string_view kNamespace = "functions.";
  const std::string name = recipient_.substr(recipient_.starts_with(kNamespace) ? kNamespace.size() : 0);
  std::string_view rest = body;
  if (auto arguments = take_json_object(rest);
      arguments && trim_blanks(rest).empty() && tools_.contains(name))
    return ready_.calls.push_back({name, std::move(*arguments)});
  const auto calls = syntax_->calls.empty() ? std::nullopt : read_calls(body, syntax_->calls.front(), tools_);
  if (!calls) return release_text(body);
  ready_ += *calls;
}

void AnswerReader::finish_calls() {
  const std::string held = std::exchange(maybe_calls_, {});
  const std::string_view text = held;
  size_t start = next_opening(text, 0, syntax_->calls);
  for (int tries = 0; start < text.size() && tries < kMaxCallTries; ++tries) {
    for (const CallSyntax& syntax : syntax_->calls) {
      std::optional<AnswerPart> part = read_calls(text.substr(start), syntax, tools_);
      if (!part) continue;
      release_text(text.substr(0, start));
      release_text(part->text);
      ready_.calls = std::move(part->calls);
      return;
    }
    const size_t first = std::min(text.find_first_not_of(kBlanks, start), text.size());
    start = next_opening(text, first + 1, syntax_->calls);
  }
  release_text(text);
}

Example reasoning_of(Example example, const TextCodec& codec) {
  const std::span<const int32_t> ids = example.ids;
  for (size_t begin = 1, end = 1; begin < ids.size(); begin = ++end) {
    if (!example.trained[begin]) continue;
    AnswerReader reader(codec, ids.first(begin), nullptr);
    size_t reasoning_end = begin;
    bool has_reasoning = false;
    for (; end < ids.size() && example.trained[end]; ++end) {
      if (reader.in_reasoning()) reasoning_end = end + 1;
      has_reasoning |= !reader.push(ids[end]).reasoning.empty();
    }
    for (size_t i = has_reasoning ? reasoning_end : begin; i < end; ++i) example.trained[i] = false;
  }
  while (example.ids.size() > 1 && !example.trained.back()) {
    example.ids.pop_back();
    example.trained.pop_back();
  }
  return example;
}

}  // namespace temper
