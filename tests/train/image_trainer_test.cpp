// tests/verify/test_images.py compares the CPU with diffusers. These compare all else with the CPU.

#include "train/objectives/flow_matching.h"

#include "backend/cpu/cpu_backend.h"
#include "train/small_model.h"

namespace temper {
namespace {

constexpr TokenLayout kWide{{9, 8}, 5};
constexpr TokenLayout kSmall{{2, 3}, 33};

ImageModelSpec small_denoiser(const ImageFamily* family) {
  const DenoiserConfig config{.family = family,
                              .width = 64,
                              .head_size = 32,
                              .mlp_width = 64,
                              .paired_layers = 1,
                              .joint_layers = 3,
                              .patch_width = 16,
                              .text_width = 24,
                              .pooled_width = 8,
                              .guided = true,
                              .axes = {8, 12, 12}};
  return {config, random_weights(1), with_random_values(new_adapter(adaptable_modules(config), 8, 16, 1))};
}

ImageExample noise_example(const DenoiserConfig& config, const TokenLayout& layout) {
  Random random(layout.text);
  const auto matrix = [&](int64_t rows, int64_t cols) {
    return HostTensor::from_floats(gaussian_noise(random, rows * cols), {rows, cols});
  };
  return {matrix(layout.grid.area(), config.patch_width),
          layout.grid,
          {matrix(layout.text, config.text_width), matrix(1, config.pooled_width)},
          {0.4, 1.2}};
}

class ImageTraining : public ::testing::TestWithParam<const ImageFamily*> {
 protected:
  Plan plan_for(Backend& backend, const PlanOptions& options = {}) const {
    const ImageModelSpec model = small_denoiser(GetParam());
    return plan_images(backend, model, Task::kTrain, count_tokens(model.config, kWide), options,
                       [](Denoiser& loaded, const Plan& plan) {
                         FlowMatchingObjective objective(loaded, plan, {kWide, kSmall});
                         const Trainer trainer(loaded.first_adapter().trainables(), objective, plan);
                       });
  }

  // Of a step with two images.
  static std::vector<float> gradients(Backend& backend, const Plan& plan) {
    const ImageModelSpec spec = small_denoiser(GetParam());
    const auto model = load_denoiser(backend, spec, plan, Task::kTrain);
    FlowMatchingObjective objective(*model, plan, {kWide, kSmall});
    const Trainer trainer(model->first_adapter().trainables(), objective, plan);
    const int64_t allocations = backend.allocation_count();
    const std::vector examples{noise_example(spec.config, kSmall), noise_example(spec.config, kWide)};
    const Loss loss = run_batch(objective.batch_of(examples, Task::kTrain));
    EXPECT_NEAR(run_batch(objective.batch_of(examples, Task::kEvaluate)).mean(), loss.mean(), 1e-5);
    EXPECT_EQ(backend.allocation_count(), allocations);
    return backend.read_floats(model->first_adapter().trainables().groups.front().all().grad);
  }

  std::unique_ptr<Backend> cpu = open_cpu(1);
};

TEST_P(ImageTraining, ADeviceGivesTheCpusGradients) {
  const auto device = open_test_device();
  const double bound = device->activation_type() == DType::kF32 ? 1e-5 : 0.03;
  for (const auto quantize : {std::optional<DType>(), std::optional(DType::kNF4)}) {
    const PlanOptions options{.recompute = quantize.has_value(), .quantize = quantize};
    EXPECT_LT(relative_error(gradients(*device, plan_for(*device, options)),
                             gradients(*cpu, plan_for(*cpu, options))),
              bound);
  }
}

TEST_P(ImageTraining, SavingMemoryChangesNoGradient) {
  const std::vector<float> wanted = gradients(*cpu, plan_for(*cpu));
  PretendGpu gpu;
  gpu.library = true;
  Plan plan = plan_for(gpu);
  EXPECT_LT(relative_error(gradients(gpu, plan), wanted), 1e-5);
  while (plan.placement.streamed_layers == 0) {
    const int64_t limit = plan.memory.on_device() - 1;
    plan = plan_for(gpu, {.memory_limit = limit});
    EXPECT_LE(plan.memory.on_device(), limit);
  }
  EXPECT_TRUE(plan.offload_inputs);
  PretendGpu small;
  small.library = true;
  EXPECT_LT(relative_error(gradients(small, plan), wanted), 1e-5);
}

INSTANTIATE_TEST_SUITE_P(, ImageTraining, ::testing::Values(&z_image_family(), &flux_family()));

}  // namespace
}  // namespace temper
