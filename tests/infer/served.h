#pragma once

#include <numeric>

#include "infer/predict.h"
#include "infer/prompts.h"
#include "tiny_llama/tiny_llama.h"

namespace temper {

// The tiny model with its adapter as number 0, and as number 1 at another strength.
struct Served {
  explicit Served(std::unique_ptr<Backend> device = open_test_device(),
                  std::optional<LongScaling> long_rope = {})
      : backend(std::move(device)) {
    spec.config.rope.long_rope = std::move(long_rope);
    model = std::make_unique<Decoder>(*backend, spec.config, *spec.weights);
    model->add_adapter(*spec.adapter);
    spec.adapter->alpha *= -0.5;
    model->add_adapter(*spec.adapter);
  }

  Engine engine(EngineLimits limits, const TextCodec* codec = nullptr) const {
    limits.adapters = 2;
    return {*model, codec, limits};
  }

  bool is_exact() const { return backend->info().is_cpu; }
  double tolerance() const { return is_exact() ? 1e-5 : 0.06; }

  // By training's pass, which knows no cache.
  std::vector<float> plain_logits(std::span<const int32_t> tokens, std::optional<size_t> adapter) const {
    model->allow_positions(std::ssize(tokens));
    model->use_adapter(adapter);
    TokenBatch batch;
    batch.add_sequence(tokens);
    batch.outputs = {static_cast<int32_t>(tokens.size() - 1)};
    return read_logits(*model, batch);
  }

  std::unique_ptr<Backend> backend;
  ModelSource source = find_model(tiny("model"), tiny("adapter"), ModelFiles::kAll);
  ModelSpec spec = open_model(source, source.config());
  std::unique_ptr<Decoder> model;
};

inline std::vector<float> centred(std::vector<float> values) {
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
  for (float& value : values) value -= static_cast<float>(mean);
  return values;
}

inline GenerationRequest greedy(Ids prompt, std::optional<int64_t> max_tokens,
                                std::optional<size_t> adapter = {}) {
  return {std::move(prompt), adapter, max_tokens, {.temperature = 0}};
}

}  // namespace temper
