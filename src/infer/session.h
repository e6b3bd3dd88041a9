#pragma once

#include <functional>
#include <span>
#include <vector>

#include "infer/sampler.h"
#include "models/decoder.h"

namespace temper {

// One sequence at a time through a model, with a KV cache of `context` tokens.
class Session {
 public:
  Session(Decoder& model, int64_t context);

  int64_t context() const { return cache_.keys.front().rows; }

  // The logits of the token after `tokens`. What they share with the last call's is not computed again.
  std::vector<float> predict(std::span<const int32_t> tokens);

  // Samples up to `limit` tokens after the prompt, for as long as `accept` returns true and the context has
  // room.
  void generate(std::vector<int32_t> prompt, int64_t limit, Sampler& sampler,
                const std::function<bool(int32_t)>& accept);

 private:
  std::vector<float> run(std::span<const int32_t> tokens, int64_t cached);

  Decoder& model_;
  KvCache cache_;
  int64_t chunk_;
  std::vector<int32_t> cached_;
};

}  // namespace temper
