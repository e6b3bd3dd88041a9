#include "infer/session.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"

namespace temper {
namespace {

Plan plan_generation(Backend& backend, const Blueprint& model, const Workload& workload,
                     const PlanOptions& options) {
  Plan plan = make_plan(backend, model, workload, options, [](Decoder& decoder, const Plan& each) {
    const Session session(decoder, each.longest_row, each.micro_batch_tokens);
  });
  if (plan.placement.embedding_on_host || plan.placement.streamed_layers > 0)
    inform("Plan: {}", describe(plan, model.config));
  return plan;
}

}  // namespace

Generator::Generator(Backend& backend, const Blueprint& blueprint, int64_t context,
                     const PlanOptions& options, std::string context_option)
    : plan(plan_generation(backend, blueprint,
                           {Task::kGenerate, context, context, 1, context, std::move(context_option)},
                           options)),
      model(load_model(backend, blueprint, plan, Task::kGenerate)),
      session(*model, context, plan.micro_batch_tokens) {}

Session::Session(Decoder& model, int64_t context, int64_t chunk)
    : model_(model), cache_(model.make_cache(context)), chunk_(std::min(context, chunk)) {
  model.backend().prepare([&] {
    for (const int64_t tokens : {chunk_, int64_t{1}}) run(std::vector<int32_t>(tokens), context - tokens);
  });
}

std::vector<float> Session::run(std::span<const int32_t> tokens, int64_t cached) {
  TokenBatch batch;
  batch.add_sequence(tokens, cached);
  batch.outputs = {static_cast<int32_t>(tokens.size() - 1)};
  nn::Tape tape = model_.make_tape(chunk_, false);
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
