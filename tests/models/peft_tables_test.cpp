#include "base/json.h"
#include "tiny_llama/tiny_llama.h"

// The adapters of tests/fixtures/peft against what PEFT computed with them.
namespace temper {
namespace {

Path peft_fixture(const std::string& name) { return fixture("peft") / name; }

struct PeftTune {
  PeftTune(const std::string& name, const Path& adapter)
      : source(find_model(peft_fixture(base_of_adapter(peft_fixture(name))), adapter, ModelFiles::kAll)) {}

  std::unique_ptr<Backend> backend = open_test_device();
  ModelSource source;
  ModelSpec spec = open_model(source, source.config());
  Decoder model{*backend, spec.config, *spec.weights, {.lora_rank = 2}};
};

class PeftTables : public ::testing::TestWithParam<std::string> {
 protected:
  std::vector<float> expected(const char* what) const { return reference.at(GetParam() + what).to_floats(); }

  void expect_pefts_logits(const Path& adapter) const {
    PeftTune tune(GetParam(), adapter);
    tune.model.add_adapter(*tune.spec.adapter, false);
    const std::vector<float> stored = expected(".ids");
    const std::vector<int32_t> ids(stored.begin(), stored.end());
    tune.model.allow_positions(std::ssize(ids));
    const SequenceCache cache = tune.model.make_cache(std::ssize(ids));
    TokenBatch batch;
    batch.add_cached(ids, 0, 0, std::ssize(ids));
    batch.outputs = {0, 1, 2, 3};
    std::vector<float> logits;
    const auto compute = [&] {
      logits = tune.backend->read_floats(
          tune.model.next_logits(tune.model.upload(batch, batch.size()), batch.size(), cache));
    };
    tune.backend->prepare(compute);
    compute();
    ASSERT_EQ(logits.size(), expected(".logits").size());
    // Rows for single tokens are rounded to the base's bf16, as in a model of that type.
    const bool exact = tune.backend->activation_type() == DType::kF32 && !GetParam().starts_with("rows_tied");
    EXPECT_LT(relative_error(logits, expected(".logits")), exact ? 2e-5 : 0.03);
  }

  TensorMap reference = read_safetensors(peft_fixture("expected.safetensors"));
};

INSTANTIATE_TEST_SUITE_P(, PeftTables,
                         ::testing::Values("grown", "grown_tied", "shrunk_tied", "grown_trained",
                                           "grown_trained_head", "rows_tied", "rows_grown", "rows_grown_tied",
                                           "pickled", "vision"),
                         [](const auto& each) { return each.param; });

TEST_P(PeftTables, GivesPeftsLogits) { expect_pefts_logits(peft_fixture(GetParam())); }

TEST_P(PeftTables, TrainsWhatPeftTrainsAndKeepsTheRest) {
  PeftTune tune(GetParam(), peft_fixture(GetParam()));
  if (GetParam().starts_with("rows")) {
    EXPECT_THAT(error_of([&] { tune.model.add_adapter(*tune.spec.adapter, true); }),
                AllOf(HasSubstr("trainable_token_indices"), HasSubstr("--train-embeddings")));
    return;
  }
  tune.model.add_adapter(*tune.spec.adapter, true);
  int64_t parameters = 0;
  for (const auto& [key, matrix] : tune.model.adapter().trainables().groups.at(0).named())
    parameters += matrix.value.rows * matrix.value.cols;
  EXPECT_EQ(parameters, expected(".parameters")[0]);
  const TemporaryFolder folder;
  write_adapter(folder.path(), tune.model.adapter().read());
  expect_pefts_logits(folder.path());
}

TEST(PeftRefusals, WhatCannotBeHadIsNamed) {
  const auto refusal = [](const std::string& name, const std::function<void(TensorMap&, Json&)>& change) {
    TensorMap tensors = read_safetensors(peft_fixture(name) / kAdapterWeightsFile);
    Json config = read_json_object(peft_fixture(name) / kAdapterConfigFile);
    change(tensors, config);
    const TemporaryFolder folder;
    write_safetensors(folder.path() / kAdapterWeightsFile, tensors);
    folder.write(kAdapterConfigFile, config.dump());
    return error_of([&] { const PeftTune tune(name, folder.path()); });
  };
  EXPECT_THAT(refusal("grown", [](TensorMap& tensors, Json&) { tensors.erase(whole_module_key("lm_head")); }),
              AllOf(HasSubstr("27 tokens and its base 24"), HasSubstr("rows of lm_head")));
  EXPECT_THAT(
      refusal("rows_tied", [](TensorMap&, Json& config) { config["trainable_token_indices"] = {2, 24}; }),
      HasSubstr("has the token 24"));
  EXPECT_THAT(
      refusal("rows_tied", [](TensorMap&, Json& config) { config["trainable_token_indices"] = {2, -1}; }),
      HasSubstr("a list of token ids"));
  EXPECT_THAT(refusal("grown",
                      [](TensorMap& tensors, Json&) {
                        tensors[adapter_key("lm_head", 'A')] =
                            HostTensor::from_floats(std::vector<float>(32), {2, 16});
                      }),
              HasSubstr("a LoRA on lm_head"));

  PeftTune other("pickled", peft_fixture("pickled"));
  for (const char* name : {"grown", "rows_tied"})
    EXPECT_THAT(error_of([&] { other.model.add_adapter(read_adapter(peft_fixture(name))); }),
                HasSubstr("only"));
}

}  // namespace
}  // namespace temper
