// --precision fp8 in training. tests/verify/test_fp8.py compares it with PyTorch's rounding.

#include "backend/cpu/cpu_backend.h"
#include "train/small_model.h"

namespace temper {
namespace {

struct Fp8Run {
  Plan plan;
  double held_out = 0, loss = 0;
  std::vector<float> gradients;
};

Fp8Run run_with(Backend& backend, const PlanOptions& options, const std::function<void(Plan&)>& change = {}) {
  const std::vector<Example> examples = random_examples({30, 9, 21});
  const Rows rows = rows_of(examples);
  const ModelSpec spec = random_spec(small_config(2));
  Fp8Run run{plan_sft(backend, spec, workload_of(rows, Task::kTrain), options)};
  if (change) change(run.plan);
  const auto model = load_model(backend, spec, run.plan, Task::kTrain);
  const SftTrainer trainer(*model, run.plan);
  run.held_out = trainer.evaluate(rows).mean();
  run.loss = trainer.add_gradients(rows).mean();
  for (const auto& [key, gradient] : model->adapter().read(&nn::Parameter::grad).tensors)
    std::ranges::copy(gradient.to_floats(), std::back_inserter(run.gradients));
  return run;
}

TEST(Fp8, ChangesGradientsALittleAndEvaluationNotAtAll) {
  const auto backend = open_test_device();
  if (!backend->has_fp8()) GTEST_SKIP() << "this GPU has no FP8";
  const Fp8Run full = run_with(*backend, {}), rounded = run_with(*backend, {.precision = "fp8"});
  EXPECT_EQ(rounded.plan.placement.fp8_copies, 2);
  EXPECT_EQ(rounded.held_out, full.held_out);
  EXPECT_NEAR(rounded.loss / full.loss, 1, 0.01);
  EXPECT_GT(relative_error(rounded.gradients, full.gradients), 0.005);
  EXPECT_LT(relative_error(rounded.gradients, full.gradients), 0.15);
}

// Sums in another order would move some values to their next code, so each change leaves the order alone.
TEST(Fp8, GivesTheSameUnderEveryPlan) {
  const auto cpu = open_cpu(1);
  const Fp8Run wanted = run_with(*cpu, {.precision = "fp8"});
  for (const int64_t copies : {0, 1, 2}) {
    const Fp8Run found = run_with(*cpu, {.precision = "fp8"}, [&](Plan& plan) {
      plan.placement.fp8_copies = copies;
      plan.recomputed_layers = copies;
    });
    EXPECT_LT(relative_error(found.gradients, wanted.gradients), 1e-5) << copies;
  }
}

TEST(Fp8, IsRefusedByNameWhereAGpuLacksIt) {
  struct Older : PretendGpu {
    bool has_fp8() const override { return false; }
  } gpu;
  EXPECT_THAT(error_of([&] { run_with(gpu, {.precision = "fp8"}); }),
              HasSubstr("--precision fp8 needs a GPU with FP8 matrix units"));
}

TEST(Fp8, IsRefusedWhereNoLayerCouldUseIt) {
  DecoderConfig config = small_config(1);
  config.width = 72;
  EXPECT_THAT(error_of([&] {
                plan_sft(*open_cpu(1), random_spec(config), {Task::kTrain, 8, 8, 1, 8}, {.precision = "fp8"});
              }),
              HasSubstr("sizes are multiples of 16"));
}

}  // namespace
}  // namespace temper
