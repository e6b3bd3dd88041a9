#include "infer/session.h"

#include <algorithm>

#include "base/error.h"

namespace temper {
namespace {

// Prompts go through the model in pieces of this many tokens, which bounds the workspace.
constexpr int64_t kPromptChunk = 1024;

}  // namespace

Session::Session(Decoder& model, int64_t context)
    : model_(model), cache_(model.make_cache(context)), chunk_(std::min(context, kPromptChunk)) {
  model.backend().prepare([&] {
    for (const int64_t tokens : {chunk_, int64_t{1}}) run(std::vector<int32_t>(tokens), context - tokens);
  });
}

std::vector<float> Session::run(std::span<const int32_t> tokens, int64_t cached) {
  TokenBatch batch;
  batch.add_sequence(tokens, cached);
  batch.outputs = {static_cast<int32_t>(tokens.size() - 1)};
  nn::Tape tape(model_.backend(), chunk_, false);
  return model_.backend().read_floats(model_.logits(tape, batch, {.cache = &cache_}));
}

std::vector<float> Session::predict(std::span<const int32_t> tokens) {
  TEMPER_ASSERT(!tokens.empty() && std::ssize(tokens) <= context());
  // The last token always runs, since logits are not kept.
  cached_.erase(std::mismatch(cached_.begin(), cached_.end(), tokens.begin(), tokens.end() - 1).first,
                cached_.end());
  std::vector<float> logits;
  while (cached_.size() < tokens.size()) {
    const auto piece =
        tokens.subspan(cached_.size(), std::min<size_t>(chunk_, tokens.size() - cached_.size()));
    logits = run(piece, std::ssize(cached_));
    cached_.insert(cached_.end(), piece.begin(), piece.end());
  }
  return logits;
}

void Session::generate(std::vector<int32_t> prompt, int64_t limit, Sampler& sampler,
                       const std::function<bool(int32_t)>& accept) {
  for (; limit > 0 && std::ssize(prompt) <= context(); --limit) {
    prompt.push_back(sampler.choose(predict(prompt)));
    if (!accept(prompt.back())) return;
  }
}

}  // namespace temper
