#pragma once

#include <functional>
#include <span>
#include <vector>

#include "infer/sampler.h"
#include "plan/planner.h"

namespace temper {

// One sequence at a time through a model, with a KV cache of `context` tokens.
class Session {
 public:
  // Prompts go through the model in pieces of `chunk` tokens, which bounds the workspace.
  Session(Decoder& model, int64_t context, int64_t chunk);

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

// A model that has been planned and loaded for generation, with its session.
struct Generator {
  // `context_option` is the one that a refusal tells the user to lower.
  Generator(Backend& backend, const Blueprint& blueprint, int64_t context, const PlanOptions& options,
            std::string context_option);

  Plan plan;
  std::unique_ptr<Decoder> model;
  Session session;
};

}  // namespace temper
