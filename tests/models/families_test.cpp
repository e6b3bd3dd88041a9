#include "models/stored_family.h"
#include "tiny_llama/tiny_llama.h"
#include "train/trainer.h"

// Each of tests/fixtures/families against what Transformers + PEFT computed, on $TEMPER_DEVICE.
namespace temper {
namespace {

class Families : public ::testing::TestWithParam<const char*> {
 protected:
  Families() {
    for (const float id : expected("ids")) row.ids.push_back(static_cast<int32_t>(id));
    row.trained.resize(prompt_length(), false);
    row.trained.resize(row.ids.size(), true);
  }

  std::vector<float> expected(const std::string& name) const { return reference.at(name).to_floats(); }
  int64_t prompt_length() const { return std::ssize(row.ids) - reference.at("logits").shape[0]; }
  // Each of a few dozen roundings to bf16 adds up to 2^-9, and the backward pass has as many again.
  double tolerance(int passes) const {
    return backend->activation_type() == DType::kF32 ? 2e-5 : 0.04 * passes;
  }

  std::unique_ptr<Backend> backend = open_test_device();
  ModelSpec spec = stored_family(GetParam());
  Decoder model{*backend, spec.config, *spec.weights, {.lora_rank = spec.adapter->rank}};
  TensorMap reference = read_safetensors(fixture("families") / GetParam() / "expected.safetensors");
  Example row;
};

INSTANTIATE_TEST_SUITE_P(, Families,
                         ::testing::Values("gemma3-capped", "qwen2-window", "phi4", "gpt_oss", "granitemoe",
                                           "qwen3_5_moe", "lfm2", "gemma4-shared", "gemma4-experts"),
                         family_test_name);

TEST_P(Families, LossAndGradientsMatchPeft) {
  model.add_adapter(*spec.adapter, true);
  const Workload workload = workload_of({&row}, Task::kTrain);
  const SftTrainer trainer(model, plain_plan(*backend, model.config(), workload, workload.most_tokens));
  const Loss loss = trainer.add_gradients({&row});
  EXPECT_NEAR(loss.mean() / expected("loss")[0], 1, tolerance(1) / 4);
  const TensorMap gradients = model.adapter().read(&nn::Parameter::grad).tensors;
  EXPECT_EQ(gradients.size() + 3, reference.size());  // which also holds the ids, the logits and the loss
  // In bf16, PEFT's own gradients for this model are off by up to 0.123.
  const double bound = tolerance(GetParam() == std::string_view("gemma4-shared") ? 4 : 3);
  for (const auto& [key, gradient] : gradients)
    EXPECT_LT(relative_error(gradient.to_floats(), expected(key)), bound) << key;
}

// The prompt at once, and then a token at a time.
TEST_P(Families, LogitsThroughTheCacheMatchPeft) {
  model.add_adapter(*spec.adapter, false);
  model.allow_positions(std::ssize(row.ids));
  const SequenceCache cache = model.make_cache(std::ssize(row.ids));
  std::vector<float> logits;
  for (int64_t cached = 0, end = prompt_length(); end < std::ssize(row.ids); cached = end++) {
    TokenBatch batch;
    batch.add_cached(std::span(row.ids).subspan(cached, end - cached), 0, cached, end);
    batch.outputs = {static_cast<int32_t>(batch.size() - 1)};
    std::vector<float> next;
    const auto compute = [&] {
      next = backend->read_floats(model.next_logits(model.upload(batch, batch.size()), batch.size(), cache));
    };
    backend->prepare(compute);
    compute();
    logits.insert(logits.end(), next.begin(), next.end());
  }
  EXPECT_LT(relative_error(logits, expected("logits")), tolerance(1));
}

}  // namespace
}  // namespace temper
