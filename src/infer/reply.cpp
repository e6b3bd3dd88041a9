#include "infer/reply.h"

#include "text/stream_decoder.h"

namespace temper {

Reply generate_reply(Session& session, const TextCodec& codec, std::vector<int32_t> prompt, Sampler& sampler,
                     const ReplyOptions& options) {
  Reply reply;
  StreamDecoder decoder(codec, options.continues_text);
  const auto emit = [&](const std::string& chunk) {
    reply.text += chunk;
    return !options.on_text || options.on_text(chunk);
  };
  session.generate(std::move(prompt), options.max_tokens, sampler, [&](int32_t id) {
    if (codec.is_stop(id)) {
      reply.ending = Ending::kStopToken;
    } else {
      reply.ids.push_back(id);
      if (!emit(decoder.push(id))) reply.ending = Ending::kCancelled;
    }
    return reply.ending == Ending::kLength;
  });
  emit(decoder.finish());
  return reply;
}

}  // namespace temper
