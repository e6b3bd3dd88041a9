#pragma once

#include <functional>
#include <string>
#include <vector>

#include "infer/session.h"
#include "text/codec.h"

namespace temper {

enum class Ending { kStopToken, kLength, kCancelled };

struct Reply {
  std::string text;
  std::vector<int32_t> ids;  // without the stop token
  Ending ending = Ending::kLength;
};

struct ReplyOptions {
  int64_t max_tokens = 0;
  bool continues_text = false;  // as in StreamDecoder
  // Gets the text as it comes, in chunks of valid UTF-8 that may be empty. Returning false cancels the reply.
  std::function<bool(const std::string&)> on_text;
};

Reply generate_reply(Session& session, const TextCodec& codec, std::vector<int32_t> prompt, Sampler& sampler,
                     const ReplyOptions& options);

}  // namespace temper
