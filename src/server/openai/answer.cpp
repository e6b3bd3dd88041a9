#include "server/openai/answer.h"

#include <algorithm>
#include <ctime>
#include <random>
#include <utility>

#include "base/utf8.h"

namespace temper::server {
namespace {

constexpr float kLeastLogprob = -9999;  // OpenAI's stand-in for minus infinity, which JSON lacks
constexpr size_t kCallIdLength = 9;     // the only one that Mistral's template takes back

std::string random_name(size_t length) {
  constexpr std::string_view kLetters = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
  std::random_device random;
  std::string name(length, ' ');
  for (char& letter : name) letter = kLetters[random() % kLetters.size()];
  return name;
}

// A token that holds part of a character is written as OpenAI does: bytes:\xe2\x80
std::string token_name(const std::string& bytes) {
  if (utf8::is_valid(bytes)) return bytes;
  std::string name = "bytes:";
  for (const char byte : bytes) name += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
  return name;
}

float finite_logprob(const TokenLogprob& token) { return std::max(token.logprob, kLeastLogprob); }

// In a stream, calls are numbered from `first_index`.
Json calls_array(const std::vector<ToolCall>& calls, std::optional<size_t> first_index) {
  Json array = Json::array();
  for (const ToolCall& call : calls) {
    Json object = {{"id", random_name(kCallIdLength)},
                   {"type", "function"},
                   {"function", {{"name", call.name}, {"arguments", call.arguments}}}};
    if (first_index) object["index"] = *first_index + array.size();
    array.push_back(std::move(object));
  }
  return array;
}

}  // namespace

ApiAnswer::ApiAnswer(const ApiRequest& request, const TextCodec& codec)
    : request_(request),
      codec_(codec),
      id_((is_chat() ? "chatcmpl-" : "cmpl-") + random_name(24)),
      created_(std::time(nullptr)) {
  if (is_chat()) choices_.resize(request.n);
  for (const Prompt& prompt : request.prompts) {
    const auto* text = std::get_if<std::string>(&prompt);
    const int64_t length =
        utf8::count_characters(text != nullptr ? *text : codec.decode(std::get<1>(prompt)));
    choices_.insert(choices_.end(), request.n, {.text_offset = length});
  }
}

ApiAnswer::Piece ApiAnswer::advance(Choice& choice, GenerationEvent event) {
  choice.counts = event.counts;
  choice.calls += event.calls.size();
  Piece piece{{std::move(event.reasoning), std::move(event.text), std::move(event.calls)},
              std::move(event.logprobs)};
  if (event.ending)
    piece.finish_reason = event.ending == Ending::kLength ? "length"
                          : choice.calls == 0             ? "stop"
                                                          : "tool_calls";
  return piece;
}

void ApiAnswer::gather(size_t index, GenerationEvent event) {
  Choice& choice = choices_.at(index);
  Piece piece = advance(choice, std::move(event));
  choice.gathered.said += piece.said;
  std::ranges::move(piece.logprobs, std::back_inserter(choice.gathered.logprobs));
  choice.gathered.finish_reason = piece.finish_reason;
}

std::vector<Json> ApiAnswer::chunks(size_t index, GenerationEvent event) {
  std::vector<Json> chunks;
  const auto add = [&](const Piece& piece, Json said) {
    chunks.push_back(envelope(Json::array({choice_object(index, piece, std::move(said))})));
  };
  Choice& choice = choices_.at(index);
  Piece piece = advance(choice, std::move(event));
  const char* finish_reason = std::exchange(piece.finish_reason, nullptr);
  if (is_chat() && !std::exchange(choice.begun, true)) add({}, {{"role", "assistant"}, {"content", ""}});
  const auto& [reasoning, text, calls] = piece.said;
  if (!reasoning.empty() || !text.empty() || !piece.logprobs.empty()) {
    Json delta = reasoning.empty() ? Json::object() : Json{{"reasoning_content", reasoning}};
    if (reasoning.empty() || !text.empty()) delta["content"] = text;
    add(piece, is_chat() ? std::move(delta) : Json(text));
  }
  if (!calls.empty()) add({}, {{"tool_calls", calls_array(calls, choice.calls - calls.size())}});
  if (finish_reason != nullptr) add({.finish_reason = finish_reason}, is_chat() ? Json::object() : Json(""));
  return chunks;
}

Json ApiAnswer::usage_chunk() const {
  Json chunk = envelope(Json::array());
  chunk["usage"] = usage();
  return chunk;
}

Json ApiAnswer::whole() {
  Json choices = Json::array();
  for (const Choice& choice : choices_) {
    const Piece& piece = choice.gathered;
    const auto& [reasoning, text, calls] = piece.said;
    Json message = {{"role", "assistant"}, {"content", text}, {"refusal", nullptr}};
    if (!reasoning.empty()) message["reasoning_content"] = reasoning;
    if (!calls.empty()) {
      if (text.empty()) message["content"] = nullptr;
      message["tool_calls"] = calls_array(calls, std::nullopt);
    }
    choices.push_back(choice_object(choices.size(), piece, is_chat() ? std::move(message) : Json(text)));
  }
  Json answer = envelope(std::move(choices));
  answer["usage"] = usage();
  return answer;
}

Json ApiAnswer::envelope(Json choices) const {
  const char* kind = !is_chat()        ? "text_completion"
                     : request_.stream ? "chat.completion.chunk"
                                       : "chat.completion";
  Json object = {{"id", id_}, {"object", kind}, {"created", created_}, {"model", *request_.model}};
  if (request_.include_usage || !request_.stream) object["usage"] = nullptr;
  object["choices"] = std::move(choices);
  return object;
}

Json ApiAnswer::choice_object(size_t index, const Piece& piece, Json said) {
  Json object = {{"index", index}, {"logprobs", nullptr}, {"finish_reason", nullptr}};
  if (piece.finish_reason != nullptr) object["finish_reason"] = piece.finish_reason;
  object[!is_chat() ? "text" : request_.stream ? "delta" : "message"] = std::move(said);
  if (request_.generation.logprobs && (!request_.stream || !piece.logprobs.empty()))
    object["logprobs"] =
        is_chat() ? chat_logprobs(piece) : completion_logprobs(piece, choices_[index].text_offset);
  return object;
}

Json ApiAnswer::chat_logprobs(const Piece& piece) const {
  const auto describe = [&](const TokenLogprob& token) {
    const std::string bytes = codec_.token_bytes(token.id);
    return Json{{"token", token_name(bytes)},
                {"logprob", finite_logprob(token)},
                {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
  };
  Json content = Json::array();
  for (const TokenLogprobs& token : piece.logprobs) {
    Json entry = describe(token.chosen);
    Json& top = entry["top_logprobs"] = Json::array();
    for (const TokenLogprob& other : token.top) top.push_back(describe(other));
    content.push_back(std::move(entry));
  }
  return {{"content", std::move(content)}, {"refusal", nullptr}};
}

Json ApiAnswer::completion_logprobs(const Piece& piece, int64_t& text_offset) const {
  Json::array_t names, logprobs, tops, offsets;
  for (const TokenLogprobs& token : piece.logprobs) {
    const std::string bytes = codec_.token_bytes(token.chosen.id);
    names.emplace_back(token_name(bytes));
    logprobs.emplace_back(finite_logprob(token.chosen));
    offsets.emplace_back(text_offset);
    text_offset += utf8::count_characters(bytes);
    Json& top = tops.emplace_back(Json::object());
    for (const TokenLogprob& other : token.top)
      top.emplace(token_name(codec_.token_bytes(other.id)), finite_logprob(other));
    top.emplace(token_name(bytes), finite_logprob(token.chosen));
  }
  return {{"tokens", std::move(names)},
          {"token_logprobs", std::move(logprobs)},
          {"top_logprobs", std::move(tops)},
          {"text_offset", std::move(offsets)}};
}

// A prompt counts once, however many choices it has.
Json ApiAnswer::usage() const {
  TokenCounts total;
  for (size_t index = 0; index < choices_.size(); ++index) {
    const TokenCounts& counts = choices_[index].counts;
    total.generated += counts.generated;
    if (index % request_.n != 0) continue;
    total.prompt += counts.prompt;
    total.reused += counts.reused;
  }
  return {{"prompt_tokens", total.prompt},
          {"completion_tokens", total.generated},
          {"total_tokens", total.prompt + total.generated},
          {"prompt_tokens_details", {{"cached_tokens", total.reused}}}};
}

}  // namespace temper::server
