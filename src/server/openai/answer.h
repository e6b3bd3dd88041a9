#pragma once

#include <string>
#include <vector>

#include "server/request.h"
#include "text/chat/codec.h"

namespace temper::server {

// Turns the engine's events into OpenAI's objects: chunks() for a stream, or else gather() and whole().
class ApiAnswer {
 public:
  // The request and the codec must outlive the answer.
  ApiAnswer(const ApiRequest& request, const TextCodec& codec);

  std::vector<Json> chunks(size_t index, GenerationEvent event);
  Json usage_chunk() const;

  void gather(size_t index, GenerationEvent event);
  Json whole();  // once only

 private:
  // Part or all of a choice.
  struct Piece {
    AnswerPart said;
    std::vector<TokenLogprobs> logprobs;
    const char* finish_reason = nullptr;
  };
  struct Choice {
    Piece gathered;
    TokenCounts counts;
    int64_t text_offset = 0;  // characters of the prompt, and of the tokens whose logprobs have been written
    bool begun = false;
    size_t calls = 0;  // so far
  };

  bool is_chat() const { return request_.endpoint == Endpoint::kChat; }
  static Piece advance(Choice& choice, GenerationEvent event);
  Json envelope(Json choices) const;
  Json choice_object(size_t index, const Piece& piece, Json said);
  Json chat_logprobs(const Piece& piece) const;
  Json completion_logprobs(const Piece& piece, int64_t& text_offset) const;
  Json usage() const;

  const ApiRequest& request_;
  const TextCodec& codec_;
  std::string id_;
  int64_t created_;
  std::vector<Choice> choices_;  // n for the first prompt, then n for the next
};

// The body of a request to /v1/chat/completions or /v1/completions. Whatever is wrong, unknown or
// unsupported is an HttpError of status 400 that names the parameter.
ApiRequest parse_request(Endpoint endpoint, std::string_view body);

}  // namespace temper::server
