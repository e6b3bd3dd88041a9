#include "infer/text/reply.h"

namespace temper {

void append(GenerationEvent& whole, const GenerationEvent& next) {
  whole.text += next.text;
  whole.ids.insert(whole.ids.end(), next.ids.begin(), next.ids.end());
  whole.logprobs.insert(whole.logprobs.end(), next.logprobs.begin(), next.logprobs.end());
  whole.ending = next.ending;
  whole.counts = next.counts;
}

GenerationEvent generate_reply(Engine& engine, GenerationRequest request,
                               const std::function<bool(const std::string&)>& on_text) {
  TEMPER_ASSERT(engine.idle());
  GenerationEvent reply{.request = engine.add(std::move(request))};
  while (!reply.ending) {
    const size_t shown = reply.text.size();
    for (const GenerationEvent& event : engine.step()) append(reply, event);
    if (on_text && !on_text(reply.text.substr(shown)) && !reply.ending) {
      engine.cancel(reply.request);
      reply.ending = Ending::kCancelled;
    }
  }
  if (reply.ending == Ending::kNotFinite) throw Error(ErrorCode::kNotFinite, kNotFiniteMessage);
  return reply;
}

}  // namespace temper
