#include "infer/text/answer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/utf8.h"
#include "text/chat/rendering.h"

namespace temper {
namespace {

void check_between(std::string_view name, double value, double least, double most) {
  if (!(value >= least && value <= most)) fail("{} must be from {} to {}, not {}", name, least, most, value);
}

void check_token(std::string_view where, int32_t id, int64_t vocabulary) {
  if (id < 0 || id >= vocabulary)
    fail("{} has token {}, but the model's vocab_size is {}", where, id, vocabulary);
}

void check_sampling(const SamplingOptions& options, int64_t vocabulary) {
  check_between("temperature", options.temperature, 0, 100);
  if (options.top_k < 0) fail("top_k must be 0 or more, not {}", options.top_k);
  check_between("top_p", options.top_p, 0, 1);
  check_between("min_p", options.min_p, 0, 1);
  check_between("repetition_penalty", options.repetition_penalty, 0.01, 100);
  check_between("presence_penalty", options.presence_penalty, -100, 100);
  check_between("frequency_penalty", options.frequency_penalty, -100, 100);
  if (std::ssize(options.logit_bias) > kMaxLogitBiases)
    fail("logit_bias may name {} tokens, not {}", kMaxLogitBiases, options.logit_bias.size());
  for (const auto& [id, bias] : options.logit_bias) {
    check_token("logit_bias", id, vocabulary);
    check_between("a logit_bias", bias, -100, 100);
  }
}

// The logarithm of the softmax, for one token and for the `top` likeliest.
TokenLogprobs logprobs_of(std::span<const float> logits, int32_t chosen, int64_t top) {
  const float largest = *std::max_element(logits.begin(), logits.end());
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - largest);
  const auto of = [&, log_sum = std::log(sum)](int32_t id) {
    return TokenLogprob{id, static_cast<float>(logits[id] - largest - log_sum)};
  };
  std::vector<int32_t> ids(top > 0 ? logits.size() : 0);
  std::iota(ids.begin(), ids.end(), 0);
  const auto end = ids.begin() + std::min<int64_t>(top, std::ssize(ids));
  std::partial_sort(ids.begin(), end, ids.end(), [&](int32_t a, int32_t b) {
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  });
  TokenLogprobs result{of(chosen)};
  std::transform(ids.begin(), end, std::back_inserter(result.top), of);
  return result;
}

}  // namespace

void check_request(const GenerationRequest& request, int64_t vocabulary, int64_t context, size_t adapters) {
  if (request.prompt.empty()) fail("the prompt has no tokens");
  if (std::ssize(request.prompt) >= context) {
    fail(ErrorCode::kTooLong, "the prompt has {} tokens, but the context holds {} with the answer",
         request.prompt.size(), context);
  }
  for (const int32_t id : request.prompt) check_token("the prompt", id, vocabulary);
  if (request.adapter && *request.adapter >= adapters)
    fail("there is no adapter {} among the {} that are loaded", *request.adapter, adapters);
  if (request.max_tokens.value_or(1) < 1) fail("max_tokens must be 1 or more, not {}", *request.max_tokens);
  if (request.logprobs.value_or(0) < 0) fail("logprobs must be 0 or more, not {}", *request.logprobs);
  for (const std::string& stop : request.stop) {
    if (stop.empty() || !utf8::is_valid(stop)) fail("a stop string must be UTF-8, and not empty");
  }
  check_sampling(request.sampling, vocabulary);
}

std::string StopStrings::push(std::string_view chunk) {
  if (found_) return "";
  std::string text = finish().append(chunk);
  const auto [cut, stop] = find_tag(text, stops_);
  found_ = stop.has_value();
  if (!found_) held_ = text.substr(cut);
  text.resize(cut);
  return text;
}

Answer::Answer(RequestId id, GenerationRequest request, const TextCodec* codec, int64_t context)
    : id_(id),
      request_(std::move(request)),
      codec_(request_.codec != nullptr ? request_.codec : codec),
      tokens_(request_.prompt),
      longest_(
          std::min(context, std::ssize(tokens_) + std::min(context, request_.max_tokens.value_or(context)))),
      random_(request_.sampling.seed),
      stops_(request_.stop) {
  TEMPER_ASSERT(codec_ != nullptr || request_.stop.empty());
  if (codec_ == nullptr) return;
  if (request_.is_chat) {
    reader_.emplace(*codec_, request_.prompt, request_.tools ? *request_.tools : Json());
  } else {
    reader_.emplace(*codec_, request_.continues_text);
  }
}

// After preemption a request finds keys that it computed itself, which do not count as reused.
void Answer::note_reuse(int64_t tokens) { reused_ = reused_.value_or(tokens); }

GenerationEvent Answer::push(int32_t token, std::span<const float> logits) {
  GenerationEvent event{.request = id_};
  if (token >= 0) tokens_.push_back(token);
  const int64_t prompt = std::ssize(request_.prompt);
  event.counts = {prompt, reused_.value_or(0), std::ssize(tokens_) - prompt};
  AnswerPart said;
  if (token < 0) {
    event.ending = Ending::kNotFinite;
  } else if (codec_ != nullptr && codec_->is_stop(token)) {
    event.ending = Ending::kStopToken;
  } else {
    event.ids = {token};
    if (request_.logprobs) event.logprobs = {logprobs_of(logits, token, *request_.logprobs)};
    if (reader_) said = reader_->push(token);
    if (std::ssize(tokens_) == longest_) event.ending = Ending::kLength;
  }
  if (event.ending && reader_) said += reader_->finish();
  event.reasoning = std::move(said.reasoning);
  event.text = stops_.push(said.text);
  if (event.ending) event.text += stops_.finish();
  if (stops_.found() && token >= 0) event.ending = Ending::kStopString;
  event.calls = std::move(said.calls);
  return event;
}

}  // namespace temper
