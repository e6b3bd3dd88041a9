#include "infer/mixed_model.h"

namespace temper {
namespace {

// The steps have the same size, so the last is replayed, and must read the rows' bounds on the device.
TEST(RecurrentTraining, PackedAndPaddedRowsGiveTheGradientsOfRowsByThemselves) {
  const std::array steps{random_examples({9, 41, 3, 20}), random_examples({30, 3, 33, 7}),
                         random_examples({41, 25, 4, 3})};
  const Workload workload = workload_of(rows_of(steps[0]), Task::kTrain);

  MixedModel alone(Mixer::kRecurrent, open_device({.device = "cpu", .self_check = false}), {},
                   /*trained=*/true);
  Plan one_row = plain_plan(*alone.backend, alone.config, workload, workload.longest_row);
  one_row.micro_batch_rows = 1;
  const SftTrainer unpacked(*alone.model, one_row);
  for (const auto& step : steps) unpacked.add_gradients(rows_of(step));
  const TensorMap wanted = alone.model->adapter().read(&nn::Parameter::grad).tensors;
  for (const char* name : {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"})
    EXPECT_TRUE(wanted.contains(fmt::format("base_model.model.model.layers.1.mixer.{}.lora_A.weight", name)))
        << name;

  for (const int64_t recomputed : {0, 3}) {
    MixedModel packed(Mixer::kRecurrent, open_test_device(), {}, /*trained=*/true);
    Plan plan = plain_plan(*packed.backend, packed.config, workload, 96);
    plan.recomputed_layers = recomputed;
    const SftTrainer trainer(*packed.model, plan);
    const int64_t allocations = packed.backend->allocation_count();
    for (const auto& step : steps) trainer.add_gradients(rows_of(step));
    EXPECT_EQ(packed.backend->allocation_count(), allocations);
    for (const auto& [key, gradient] : packed.model->adapter().read(&nn::Parameter::grad).tensors) {
      EXPECT_LT(relative_error(gradient.to_floats(), wanted.at(key).to_floats()),
                packed.backend->info().is_cpu ? 1e-5 : 0.06)
          << key;
    }
  }
}

}  // namespace
}  // namespace temper
