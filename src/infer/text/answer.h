#pragma once

#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/non_copyable.h"
#include "base/random.h"
#include "infer/text/request.h"
#include "text/chat/answer_reader.h"

namespace temper {

// Passes a text on, up to its first stop string. What may become one is held back.
class StopStrings {
 public:
  // The stop strings must outlive this object, and none is empty.
  explicit StopStrings(std::span<const std::string> stops) : stops_(stops) {}

  // Returns the text that can be shown now, which is valid UTF-8 if the stop strings and the chunks are.
  std::string push(std::string_view chunk);
  bool found() const { return found_; }
  // What was held back.
  std::string finish() { return std::exchange(held_, {}); }

 private:
  std::span<const std::string> stops_;
  std::string held_;
  bool found_ = false;
};

// One request's tokens, and the events that they make. It knows nothing of other requests.
class Answer : NonCopyable {
 public:
  // The request has passed check_request. The codec may be null.
  Answer(RequestId id, GenerationRequest request, const TextCodec* codec, int64_t context);

  RequestId id() const { return id_; }
  const GenerationRequest& request() const { return request_; }
  std::span<const int32_t> tokens() const { return tokens_; }  // the prompt's, and then the answer's
  int64_t longest() const { return longest_; }                 // the most that tokens() may hold

  // Counts the prompt's first tokens as found in the cache.
  void note_reuse(int64_t tokens);
  // The random number that picks the next token.
  float draw() { return random_.uniform(); }
  // Takes what Sampler::choose gave and, if the request wants logprobs, the logits before any penalty.
  GenerationEvent push(int32_t token, std::span<const float> logits);

 private:
  RequestId id_;
  GenerationRequest request_;
  const TextCodec* codec_;
  std::vector<int32_t> tokens_;
  int64_t longest_;
  Random random_;
  std::optional<AnswerReader> reader_;
  StopStrings stops_;
  std::optional<int64_t> reused_;
};

// Throws as Engine::check says.
void check_request(const GenerationRequest& request, int64_t vocabulary, int64_t context, size_t adapters);

}  // namespace temper
