// What an adapter trains, and how: its targets, dropout, and the embeddings and head.

#include <numeric>

#include "backend/cpu/cpu_backend.h"
#include "base/json.h"
#include "jobs/train/train_data.h"
#include "jobs/train/train_job.h"
#include "train/small_model.h"

namespace temper {
namespace {

struct Gradients {
  double loss = 0;
  TensorMap of;
};

struct Variant {
  double dropout = 0;
  bool tied = false;
  bool tables = false;
  int64_t micro_batch_tokens = 64;
  int64_t recomputed_layers = 0;
  uint64_t dropout_seed = 5;
  std::string nudged;  // the key of a matrix that is moved by `nudge`
  std::vector<float> nudge;
};

Gradients gradients_of(const Variant& variant, const std::unique_ptr<Backend>& backend = open_cpu(1)) {
  DecoderConfig config = small_config(2);
  config.tied_embeddings = variant.tied;
  config.embedding_scale = 8;
  ModelSpec model = random_spec(config);
  model.adapter->dropout = variant.dropout;
  if (variant.tables) add_tables_to_adapter(model, false);
  if (!variant.nudged.empty()) {
    HostTensor& matrix = model.adapter->tensors.at(variant.nudged);
    std::vector<float> values = matrix.to_floats();
    std::transform(values.begin(), values.end(), variant.nudge.begin(), values.begin(), std::plus());
    matrix = HostTensor::from_floats(values, matrix.shape);
  }
  const std::vector<Example> examples = random_examples({9, 21, 14});
  const Rows rows = rows_of(examples);
  Plan plan = plain_plan(*backend, config, workload_of(rows, Task::kTrain), variant.micro_batch_tokens);
  plan.placement.lora_rank = model.adapter->rank;
  plan.recomputed_layers = variant.recomputed_layers;
  const auto decoder = load_model(*backend, model, plan, Task::kTrain);
  const double loss = SftTrainer(*decoder, plan).add_gradients(rows, variant.dropout_seed).mean();
  return {loss, decoder->adapter().read(&nn::Parameter::grad).tensors};
}

// The loss's slope along a matrix's gradient, by central differences, is that gradient's length.
void expect_true_gradient(Variant variant, const std::string& key) {
  constexpr double kStep = 4e-3;
  const std::vector<float> gradient = gradients_of(variant).of.at(key).to_floats();
  const double length =
      std::sqrt(std::inner_product(gradient.begin(), gradient.end(), gradient.begin(), 0.0));
  const auto loss_at = [&](double step) {
    variant.nudged = key;
    variant.nudge = gradient;
    for (float& value : variant.nudge) value *= static_cast<float>(step / length);
    return gradients_of(variant).loss;
  };
  EXPECT_NEAR((loss_at(kStep) - loss_at(-kStep)) / (2 * kStep) / length, 1, 0.01) << key;
}

void expect_close(const Gradients& found, const Gradients& wanted, double tolerance) {
  for (const auto& [key, gradient] : wanted.of)
    EXPECT_LT(relative_error(found.of.at(key).to_floats(), gradient.to_floats()), tolerance) << key;
}

TEST(Dropout, GradientsAreThoseOfTheLossWithTheSameValuesDropped) {
  for (const char* module :
       {"model.layers.0.self_attn.v_proj", "model.layers.0.mlp.up_proj", "model.layers.1.mlp.down_proj"}) {
    for (const char matrix : {'A', 'B'}) expect_true_gradient({.dropout = 0.4}, adapter_key(module, matrix));
  }
}

TEST(Dropout, DependsOnTheSeedAndNotOnThePlan) {
  const Gradients plain = gradients_of({.dropout = 0.4});
  EXPECT_NE(plain.loss, gradients_of({}).loss);
  EXPECT_NE(plain.loss, gradients_of({.dropout = 0.4, .dropout_seed = 6}).loss);
  expect_close(gradients_of({.dropout = 0.4, .micro_batch_tokens = 24, .recomputed_layers = 2}), plain, 1e-5);
}

TEST(Tables, GradientsAreThoseOfTheLoss) {
  expect_true_gradient({.tables = true}, whole_module_key(kHeadModule));
  expect_true_gradient({.tables = true, .recomputed_layers = 1}, whole_module_key(kEmbeddingModule));
  expect_true_gradient({.tied = true, .tables = true}, whole_module_key(kEmbeddingModule));
}

TEST(Tables, TheDeviceGivesTheCpusGradientsWithDropout) {
  const Variant variant{.dropout = 0.4, .tied = true, .tables = true};
  expect_close(gradients_of(variant, open_test_device()), gradients_of(variant), 0.06);
}

class AdapterOptions : public ::testing::Test {
 protected:
  AdapterOptions() {
    options.model = (folder.path() / "base").string();
    std::filesystem::copy(tiny("model"), options.model);
    options.data = folder
                       .write("chat.jsonl", R"({"messages": [{"role": "user", "content": "Hi"}, )"
                                            R"({"role": "assistant", "content": "Good day."}]})")
                       .string();
    options.output = (folder.path() / "run").string();
    options.overwrite = true;
    options.steps = 1;
  }

  // Gives these tokens' rows of a table the same value throughout.
  void fill_rows(const std::string& module, std::initializer_list<int> ids, float value) const {
    const Path file = Path(options.model) / "model.safetensors";
    TensorMap tensors = read_safetensors(file);
    HostTensor& table = tensors.at(module + ".weight");
    std::vector<float> values = table.to_floats();
    for (const int id : ids) std::fill_n(values.begin() + id * table.shape[1], table.shape[1], value);
    table = HostTensor::from_floats(values, table.shape);
    write_safetensors(file, tensors);
  }

  TrainResult run() const {
    return train(options, [](const DeviceOptions&) { return open_cpu(1); });
  }

  std::string said() const {
    ::testing::internal::CaptureStderr();
    run();
    return ::testing::internal::GetCapturedStderr();
  }

  TemporaryFolder folder;
  TrainOptions options;
};

TEST_F(AdapterOptions, ChatTokensThatTheBaseNeverTrainedAreRefusedByNameOrTrained) {
  EXPECT_THAT(said(), ::testing::Not(HasSubstr("never trained")));
  fill_rows(kEmbeddingModule, {1, 420}, 1e-20F);
  fill_rows(kHeadModule, {2, 421}, 0.05F);
  EXPECT_THAT(error_of([&] { run(); }),
              AllOf(HasSubstr(R"("<|im_start|>", "<|im_end|>",)"), HasSubstr("--train-embeddings")));
  options.allow_untrained_tokens = true;
  EXPECT_THAT(said(), HasSubstr("<|im_end|>"));

  // With its twin's row, the closing token can never have more than half of the probability.
  options.steps = 60;
  options.learning_rate = 2e-2;
  const TextCodec codec(options.model);
  const Example row = load_dataset(options.data, codec, {}).examples.at(0);
  const double floor = std::log(2.0) / static_cast<double>(targets_of(row));
  EXPECT_GE(run().loss, floor);
  options.allow_untrained_tokens = false;
  options.train_embeddings = true;
  EXPECT_LT(run().loss, floor / 4);
  const ModelSource tuned = find_model(options.output, "", ModelFiles::kAll);
  EXPECT_LT(evaluate(*open_cpu(1), open_model(tuned, tuned.config()), {&row}, {}).mean(), floor / 4);
}

TEST_F(AdapterOptions, AnUntrainedEosAloneIsOnlyNamed) {
  fill_rows(kHeadModule, {2, 421}, 0.05F);
  EXPECT_THAT(said(), HasSubstr(R"("<|im_end|>", which this model never trained)"));
}

TEST_F(AdapterOptions, ARowOfZerosThatNoOtherTokenHasIsOnlyNamed) {
  fill_rows(kEmbeddingModule, {1}, 0);
  EXPECT_THAT(said(), HasSubstr(R"(uses "<|im_start|>", which this model never trained)"));
}

TEST_F(AdapterOptions, OnlyTheTargetsAreAdaptedAndOneThatMatchesNothingIsNamed) {
  options.target_modules = {"v_proj", "layers.1.mlp.up_proj"};
  options.rslora = true;
  run();
  const Adapter adapter = read_adapter(options.output);
  EXPECT_THAT(adapter.targets, ElementsAre("model.layers.1.mlp.up_proj", "v_proj"));
  EXPECT_EQ(adapter.tensors.size(), 6);
  EXPECT_EQ(adapter.scale(), 4);

  options.target_modules = {"v_proj", "qkv_proj"};
  EXPECT_THAT(error_of([&] { run(); }), AllOf(HasSubstr("'qkv_proj'"), HasSubstr("k_proj, o_proj")));
  options.target_modules = {"v_proj"};
  options.adapter = options.output;
  EXPECT_THAT(error_of([&] { run(); }), HasSubstr("cannot change"));
}

}  // namespace
}  // namespace temper
