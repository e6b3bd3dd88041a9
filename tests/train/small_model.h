#pragma once

#include "backend/reference_backend.h"
#include "base/random.h"
#include "tiny_llama/tiny_llama.h"
#include "train/trainer.h"

// A random model with enough layers to stream, whose widths let its projections be joined.
namespace temper {

inline DecoderConfig small_config(int64_t layers = 5) {
  return {.vocabulary = 200,
          .width = 64,
          .mlp_width = 128,
          .layers = layers,
          .heads = 4,
          .kv_heads = 2,
          .head_size = 16,
          .context = 64,
          .norm_epsilon = 1e-5F};
}

// B is not zero, so that every term of LoRA counts from the first step.
inline Adapter with_random_values(Adapter adapter) {
  Random random(2);
  for (auto& [key, tensor] : adapter.tensors) {
    std::vector<float> values(tensor.count());
    for (float& value : values) value = random.symmetric(0.1F);
    tensor = HostTensor::from_floats(values, tensor.shape);
  }
  return adapter;
}

inline ModelSpec random_spec(const DecoderConfig& config, int64_t rank = 8) {
  return {config, random_weights(1),
          with_random_values(new_adapter(config, rank, 2.0 * static_cast<double>(rank), 1))};
}

inline std::vector<Example> random_examples(std::initializer_list<int> lengths) {
  Random random(3);
  std::vector<Example> examples;
  for (const int length : lengths) {
    Example& example = examples.emplace_back();
    for (int i = 0; i < length; ++i) {
      example.ids.push_back(static_cast<int32_t>(random.below(200)));
      example.trained.push_back(i > length / 3);
    }
  }
  return examples;
}

// A GPU of any kind, as the model and the planner see it.
class PretendGpu : public ReferenceBackend {
 public:
  DeviceInfo device{"gpu", "pretend"};
  int64_t memory = 1024 * kGiB;
  bool library = false;
  bool replays = false;

  using ReferenceBackend::ReferenceBackend;
  const DeviceInfo& info() const override { return device; }
  int64_t available_bytes() const override { return memory; }
  bool has_matmul_library() const override { return library; }
  bool can_replay() const override { return replays; }
};

}  // namespace temper
