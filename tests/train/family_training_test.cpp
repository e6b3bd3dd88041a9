// Models with experts, with shared keys and values, and with inputs for each layer, under every kind of plan.

#include "infer/mixed_model.h"
#include "models/stored_family.h"

namespace temper {
namespace {

void expect_same_tensors(const TensorMap& found, const TensorMap& wanted, double tolerance) {
  ASSERT_EQ(found.size(), wanted.size());
  for (const auto& [key, gradient] : found)
    EXPECT_LT(relative_error(gradient.to_floats(), wanted.at(key).to_floats()), tolerance) << key;
}

class FamilyTraining : public ::testing::TestWithParam<const char*> {
 protected:
  // Whether each token takes only some of the experts, a choice that rounding to 16 bits can change.
  enum class Routing { kAll, kSome };

  FamilyTraining() {
    for (std::vector<Example>& step : steps) {
      for (Example& row : step) {
        for (int32_t& id : row.ids) id %= 99;  // the fixtures' vocabulary
      }
    }
  }

  TensorMap gradients(Backend& on, Routing routing, const std::function<void(Plan&)>& change,
                      const std::function<void(const Trainables&, int64_t)>& after_layer = nullptr) const {
    ModelSpec spec = stored_family(GetParam());
    if (routing == Routing::kSome && spec.config.experts.count > 0) spec.config.experts.used = 2;
    Plan plan = plain_plan(on, spec.config, workload_of(rows_of(steps[0]), Task::kTrain), 32);
    plan.placement.lora_rank = spec.adapter->rank;
    plan.replay = false;
    plan.token_step = plan.target_step = 0;
    change(plan);
    const auto model = load_model(on, spec, plan, Task::kTrain);
    const SftTrainer trainer(*model, plan);
    const int64_t allocations = on.allocation_count();
    const Trainables& trainables = model->adapter().trainables();
    if (after_layer) trainables.after_layer = [&](int64_t layer) { after_layer(trainables, layer); };
    for (const auto& step : steps) trainer.add_gradients(rows_of(step));
    EXPECT_EQ(on.allocation_count(), allocations);
    return model->adapter().read(&nn::Parameter::grad).tensors;
  }

  static void as_it_is(Plan& /*plan*/) {}

  static void all_on_the_host(Plan& plan) {
    plan.recomputed_layers = plan.placement.streamed_layers = plan.layers;
    plan.offload_inputs = true;
  }

  // They have the same size, so the last can be replayed.
  std::array<std::vector<Example>, 3> steps{random_examples({3, 17, 9}), random_examples({14, 3, 12}),
                                            random_examples({17, 8, 4})};
  std::unique_ptr<Backend> backend = open_test_device();
  bool exact = backend->activation_type() == DType::kF32;
};

INSTANTIATE_TEST_SUITE_P(, FamilyTraining,
                         ::testing::Values("gpt_oss", "qwen3_5_moe", "gemma4-shared", "gemma4-experts"),
                         family_test_name);

// Shared keys then cross from recomputed layers to kept ones, at each place.
TEST_P(FamilyTraining, RecomputingAnyNumberOfLayersChangesNoGradient) {
  if (!exact) GTEST_SKIP() << "the same on every device";
  const TensorMap wanted = gradients(*backend, Routing::kSome, as_it_is);
  for (int64_t layers = 1; layers <= stored_family(GetParam()).config.layers; ++layers) {
    SCOPED_TRACE(layers);
    expect_same_tensors(
        gradients(*backend, Routing::kSome, [&](Plan& plan) { plan.recomputed_layers = layers; }), wanted,
        1e-5);
  }
}

// Ranks sum a layer's gradients from then on. Here they are cleared, so whatever came later would remain.
TEST_P(FamilyTraining, ALayersGradientsAreCompleteWhenItReports) {
  if (!exact) GTEST_SKIP() << "the same on every device";
  const auto clear = [](const Trainables& trainables, int64_t layer) {
    const int64_t begin = layer > 0 ? trainables.layer_ends[layer - 1] : 0;
    const Tensor own =
        trainables.groups.front().all().grad.slice_cols(begin, trainables.layer_ends[layer] - begin);
    const std::vector<float> zeros(own.cols);
    EXPECT_NE(trainables.backend.read_floats(own), zeros) << layer;
    trainables.backend.write(own, zeros);
  };
  for (const auto change : {as_it_is, all_on_the_host}) {
    PretendGpu gpu;
    for (const auto& [key, left] : gradients(gpu, Routing::kSome, change, clear))
      EXPECT_EQ(left.to_floats(), std::vector<float>(left.count())) << key;
  }
}

// With a vendor's library, activations have spare columns.
TEST_P(FamilyTraining, EveryLayoutOfTheProductsGivesTheCpusGradients) {
  if (!exact) GTEST_SKIP() << "the same on every device";
  const TensorMap wanted = gradients(*backend, Routing::kSome, as_it_is);
  for (const bool library : {false, true}) {
    SCOPED_TRACE(library);
    PretendGpu gpu;
    gpu.library = library;
    expect_same_tensors(gradients(gpu, Routing::kSome, as_it_is), wanted, 2e-5);
    expect_same_tensors(gradients(gpu, Routing::kSome, all_on_the_host), wanted, 2e-5);
  }
}

TEST_P(FamilyTraining, PackedRowsOnStreamedLayersGiveTheGradientsOfRowsByThemselves) {
  const Routing routing = exact ? Routing::kSome : Routing::kAll;
  const TensorMap wanted = gradients(*backend, routing, [](Plan& plan) {
    plan.micro_batch_rows = 1;
    plan.micro_batch_tokens = plan.longest_row;
  });
  expect_same_tensors(gradients(*backend, routing, all_on_the_host), wanted, exact ? 2e-5 : 0.12);
}

// A replayed step must take its routes, and its inputs for each layer, from its own tokens.
TEST_P(FamilyTraining, PaddingAndReplayChangeNoGradient) {
  const auto padded = [](bool replay) {
    return [replay](Plan& plan) {
      plan.replay = replay;
      plan.token_step = plan.target_step = 32;
    };
  };
  const TensorMap replayed = gradients(*backend, Routing::kSome, padded(true));
  expect_same_tensors(replayed,
                      exact ? gradients(*backend, Routing::kSome, as_it_is)
                            : gradients(*backend, Routing::kSome, padded(false)),
                      1e-5);
}

// Without inputs for each layer, and until a layer of each kind has given its keys, some streams are empty.
TEST(SharedKeys, MayLeaveGapsAmongTheStreamsOfRecomputedLayers) {
  const std::vector<Example> examples = random_examples({20, 9});
  const Rows rows = rows_of(examples);
  const auto gradients = [&](int64_t recomputed) {
    MixedModel mixed(Mixer::kSharedKeys, std::make_unique<PretendGpu>(), {}, /*trained=*/true);
    Plan plan = plain_plan(*mixed.backend, mixed.config, workload_of(rows, Task::kTrain), 32);
    plan.recomputed_layers = recomputed;
    plan.offload_inputs = recomputed == plan.layers;
    SftTrainer(*mixed.model, plan).add_gradients(rows);
    return mixed.model->adapter().read(&nn::Parameter::grad).tensors;
  };
  const TensorMap wanted = gradients(0);
  for (const int64_t recomputed : {1, 2, 3, 4}) expect_same_tensors(gradients(recomputed), wanted, 1e-5);
}

// The backend counts what it really allocates.
TEST(FamilyPlans, AreWhatRunsTake) {
  if (open_test_device()->info().is_cpu) GTEST_SKIP() << "the CPU's peak is that of the whole process";
  const std::vector<Example> examples = random_examples({20, 9});
  const Rows rows = rows_of(examples);
  const auto run = [&](const DecoderConfig& config, const PlanOptions& options) {
    const auto backend = open_test_device();
    const ModelSpec spec = random_spec(config);
    const Plan plan = plan_sft(*backend, spec, workload_of(rows, Task::kTrain), options);
    const auto model = load_model(*backend, spec, plan, Task::kTrain);
    EXPECT_TRUE(std::isfinite(SftTrainer(*model, plan).step(rows, 1e-3).grad_norm));
    EXPECT_NEAR(static_cast<double>(backend->peak_bytes()) / static_cast<double>(plan.memory.on_device()), 1,
                0.01);
    return plan;
  };
  const DecoderConfig config = sparse_config();
  const Plan qlora = run(config, {.recompute = true, .quantize = DType::kNF4});
  const int64_t of_experts = config.layers * config.experts.count * 3 * config.experts.width * config.width;
  EXPECT_LT(qlora.memory.of(MemoryUse::kWeights), of_experts);

  DecoderConfig gemma = stored_family("gemma4-shared").config;
  gemma.vocabulary = gemma.per_layer_vocabulary = 200;
  run(gemma, {.recompute = true});
}

}  // namespace
}  // namespace temper
