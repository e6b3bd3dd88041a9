#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/non_copyable.h"
#include "infer/text/request.h"

namespace temper {

class Decoder;
class TextCodec;

struct EngineLimits {
  int64_t context = 0;       // the most tokens of one request, prompt and answer together
  int64_t cache_tokens = 0;  // the KV cache that all requests share: `context` at least
  int64_t streams = 1;       // requests that run at one time; the others wait, in their order
  int64_t chunk = 0;         // the most prompt tokens in one pass
  size_t adapters = 0;       // how many the model was given with add_adapter
  bool replay = true;        // decoding steps are recorded as CUDA graphs and replayed
  // Room for this many more sequences' recurrent state and windowed keys, from which later prompts can start.
  int64_t snapshots = 0;

  int64_t slots() const { return streams + snapshots; }
};

// Answers requests side by side, within a fixed KV cache. It allocates and compiles only while it is
// constructed. One thread uses it and its backend; limits() and check() are safe from any.
class Engine : NonCopyable {
 public:
  // The model and the codec must outlive the engine. Without a codec, answers have no text, and only their
  // length ends them.
  Engine(Decoder& model, const TextCodec* codec, const EngineLimits& limits);
  ~Engine();

  const EngineLimits& limits() const;

  // Throws an Error that names a value out of range: kTooLong if the prompt leaves no room for an answer.
  void check(const GenerationRequest& request) const;
  // Checks the request and queues it. Ids are never used again.
  RequestId add(GenerationRequest request);
  // The request does no more work and has no more events. One that has ended is ignored.
  void cancel(RequestId request);

  int64_t running() const;
  int64_t waiting() const;
  bool idle() const { return running() + waiting() == 0; }

  // One pass through the model: a chunk of prompts, or a token for the running answers of one adapter.
  // Unless the engine is idle it always makes progress, but there may be no event.
  std::vector<GenerationEvent> step();

  // Drops what finished requests have left in the KV cache for later prompts.
  void forget_finished();

  // Writes to the whole KV cache of an idle engine. A system may give memory only once it is written to, so
  // without this the process grows for as long as the cache fills.
  void claim_cache();

 private:
  class Parts;
  std::unique_ptr<Parts> parts_;
};

// Adds a later event of the same request to those so far.
void append(GenerationEvent& whole, const GenerationEvent& next);

// Runs one request on an idle engine, and gives its events joined. `on_step` gets each step's, which may be
// empty; returning false cancels the request. Ending::kNotFinite is an Error.
GenerationEvent generate_reply(Engine& engine, GenerationRequest request,
                               const std::function<bool(const GenerationEvent&)>& on_step = nullptr);

}  // namespace temper
