#pragma once

#include <cmath>

#include "backend/devices/devices.h"
#include "data/text/dataset.h"
#include "data/text/packing.h"
#include "models/language/files/model_source.h"
#include "models/logits.h"
#include "support/support.h"
#include "train/objectives/sft.h"
#include "train/trainer.h"

namespace temper {

inline Path tiny(std::string_view name) { return fixture("tiny_llama") / name; }

// The device that $TEMPER_DEVICE names, real or emulated, or else the CPU. No fallback hides a wrong kernel.
inline std::unique_ptr<Backend> open_test_device() {
  return open_device({.device = environment("TEMPER_DEVICE").value_or("cpu"), .self_check = false});
}

// |values - wanted| / |wanted|
inline double relative_error(const std::vector<float>& values, const std::vector<float>& wanted) {
  EXPECT_EQ(values.size(), wanted.size());
  double difference = 0;
  double size = 0;
  for (size_t i = 0; i < std::min(values.size(), wanted.size()); ++i) {
    difference += std::pow(double{values[i]} - wanted[i], 2);
    size += std::pow(double{wanted[i]}, 2);
  }
  return std::sqrt(difference / size);
}

// They are read once, so what reading says of them does not mix with what a test listens for.
inline Rows tiny_rows() {
  static const Dataset data = load_dataset(tiny("rows.jsonl"), TextCodec(tiny("model")), {});
  return rows_of(data.examples);
}

// Supervised training on any rows.
struct SftTrainer {
  SftTrainer(Decoder& model, const Plan& plan, const OptimizerOptions& options = {},
             Ranks& ranks = Ranks::alone())
      : ranks(ranks),
        objective(model, plan),
        trainer(model.adapter().trainables(), objective, plan, options, ranks) {}

  StepResult step(const Rows& rows, double rate) {
    return trainer.step(objective.batch_of(rows, Task::kTrain), rate);
  }
  Loss add_gradients(const Rows& rows, uint64_t dropout_seed = 0) const {
    return run_batch(objective.batch_of(rows, Task::kTrain, dropout_seed), ranks);
  }
  Loss evaluate(const Rows& rows) const {
    return run_batch(objective.batch_of(rows, Task::kEvaluate), ranks);
  }

  Ranks& ranks;
  SftObjective objective;
  Trainer trainer;
};

// tests/fixtures/tiny_llama with its adapter, ready to train.
struct TinyLlama {
  explicit TinyLlama(std::unique_ptr<Backend> device = open_test_device()) : backend(std::move(device)) {
    model->add_adapter(*spec.adapter, true);
    model->allow_positions(model->config().context);
  }

  // The allowed relative error: `exact` in f32. Each of a few dozen roundings to bf16 adds up to 2^-9.
  double tolerance(double exact) const { return backend->activation_type() == DType::kF32 ? exact : 0.06; }

  // Micro-batches of this size, or else one for all the rows.
  Plan plan(std::optional<int64_t> tokens = {}) const {
    return plan_for(workload_of(rows, Task::kTrain), tokens);
  }
  Plan plan_for(const Workload& workload, std::optional<int64_t> tokens = {}) const {
    return plain_plan(*backend, model->config(), workload, tokens.value_or(workload.most_tokens));
  }

  std::vector<float> expected(const std::string& name) const { return reference.at(name).to_floats(); }

  std::vector<float> logits(const TokenBatch& batch) const { return read_logits(*model, batch); }

  std::unique_ptr<Backend> backend;
  ModelSource source = find_model(tiny("model"), tiny("adapter"), ModelFiles::kAll);
  ModelSpec spec = open_model(source, source.config());
  std::unique_ptr<Decoder> model = std::make_unique<Decoder>(*backend, spec.config, *spec.weights,
                                                             Placement{.lora_rank = spec.adapter->rank});
  TextCodec codec{source.folder};
  Rows rows = tiny_rows();
  TensorMap reference = read_safetensors(tiny("expected.safetensors"));
};

}  // namespace temper
