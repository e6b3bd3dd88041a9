#pragma once

#include <string>
#include <vector>

#include "infer/text/engine.h"
#include "server/request.h"
#include "server/tool_calls.h"

namespace temper::server {

// Turns the engine's events into OpenAI's objects: chunks() for a stream, or else gather() and whole().
class ApiAnswer {
 public:
  // The request and the codec must outlive the answer. Without a syntax, calls stay text.
  ApiAnswer(const ApiRequest& request, const TextCodec& codec, const std::optional<CallSyntax>& syntax);

  std::vector<Json> chunks(size_t index, GenerationEvent event);
  Json usage_chunk() const;

  void gather(size_t index, const GenerationEvent& event) { append(choices_.at(index).gathered, event); }
  Json whole();  // once only

 private:
  // Part or all of a choice.
  struct Piece {
    std::string text;
    std::vector<TokenLogprobs> logprobs;
    std::vector<ToolCall> calls;
    const char* finish_reason = nullptr;
  };
  struct Choice {
    std::optional<CallReader> call_reader;
    GenerationEvent gathered;
    TokenCounts counts;
    int64_t text_offset = 0;  // characters of the prompt, and of the tokens whose logprobs have been written
    bool begun = false;
  };

  bool is_chat() const { return request_.endpoint == Endpoint::kChat; }
  Piece advance(Choice& choice, GenerationEvent event) const;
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
