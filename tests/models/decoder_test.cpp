#include "base/json.h"
#include "formats/checkpoint.h"
#include "tiny_llama/tiny_llama.h"

namespace temper {
namespace {

TEST(Decoder, LogitsMatchPeft) {
  const TinyLlama t;
  EXPECT_LT(relative_error(t.logits(pack({t.rows[4]})), t.expected("logits")), t.tolerance(1e-5));
}

TEST(Decoder, EditingOneRowLeavesTheNextOnesLogitsAlone) {
  const TinyLlama t;
  Example edited = *t.rows[1];
  for (int32_t& id : edited.ids) id = (id + 7) % 200;
  const std::vector<float> before = t.logits(pack({t.rows[1], t.rows[4]}));
  const std::vector<float> after = t.logits(pack({&edited, t.rows[4]}));
  const auto second = std::ssize(t.expected("logits"));
  EXPECT_FALSE(std::equal(before.begin(), before.end() - second, after.begin()));
  EXPECT_TRUE(std::equal(before.end() - second, before.end(), after.end() - second));
  EXPECT_LT(relative_error({after.end() - second, after.end()}, t.expected("logits")), t.tolerance(1e-5));
}

TEST(Decoder, RefusesATokenBeyondItsVocabulary) {
  const TinyLlama t;
  TokenBatch batch = pack({t.rows[0]});
  batch.ids[1] = 100000;
  EXPECT_THAT(error_of([&] { t.logits(batch); }), HasSubstr("token 100000"));
}

TEST(Decoder, EveryStoredTensorIsUsedOrNamed) {
  const TinyLlama t;
  const auto error_after = [&](const std::function<void(TensorMap&)>& edit) {
    TensorMap tensors = read_checkpoint(tiny("model"));
    edit(tensors);
    return error_of(
        [&] { const Decoder model(*t.backend, t.model->config(), *stored_weights(tensors, "here")); });
  };
  EXPECT_THAT(error_after([](TensorMap& m) { m.erase("lm_head.weight"); }),
              HasSubstr("lm_head.weight is missing"));
  EXPECT_THAT(
      error_after([](TensorMap& m) { m["model.layers.0.self_attn.q_proj.bias"] = m["model.norm.weight"]; }),
      HasSubstr("q_proj.bias"));
  EXPECT_THAT(error_after([](TensorMap& m) { m["model.norm.weight"].shape = {6, 6}; }),
              AllOf(HasSubstr("[6, 6]"), HasSubstr("[36]")));
}

TEST(Decoder, ATiedHeadIsTheEmbeddingUnlessADifferentOneIsStored) {
  TinyLlama t;
  const TokenBatch batch = pack({t.rows[1]});
  const auto logits_with = [&](bool tied, const TensorMap& tensors) {
    DecoderConfig config = t.source.config();
    config.tied_embeddings = tied;
    const ModelSpec stored = stored_spec(config, tensors, "here");
    t.model = std::make_unique<Decoder>(*t.backend, stored.config, *stored.weights);
    t.model->allow_positions(batch.size());
    return t.logits(batch);
  };
  TensorMap tensors = read_checkpoint(tiny("model"));
  const std::vector<float> separate = logits_with(false, tensors);
  EXPECT_EQ(logits_with(true, tensors), separate);
  tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"];
  const std::vector<float> copied = logits_with(false, tensors);
  EXPECT_NE(copied, separate);
  EXPECT_EQ(logits_with(true, tensors), copied);
  tensors.erase("lm_head.weight");
  EXPECT_EQ(logits_with(true, tensors), copied);
}

TEST(Adapter, SurvivesTheDeviceAndTheDisk) {
  const TinyLlama t;
  const TemporaryFolder folder;
  write_adapter(folder.path(), t.model->adapter().read());
  const Adapter original = read_adapter(tiny("adapter"));
  const Adapter copy = read_adapter(folder.path());
  EXPECT_EQ(copy.scale(), 2);
  ASSERT_EQ(copy.tensors.size(), 28);
  for (const auto& [key, tensor] : original.tensors) {
    EXPECT_EQ(copy.tensors.at(key).shape, tensor.shape);
    EXPECT_EQ(copy.tensors.at(key).to_floats(), tensor.to_floats());
  }
}

TEST(Adapter, AMissingOrUnusedTensorIsNamed) {
  const TinyLlama t;
  const std::string key = adapter_key("model.layers.1.mlp.up_proj", 'B');
  Adapter adapter = read_adapter(tiny("adapter"));
  adapter.tensors[adapter_key("model.layers.2.mlp.up_proj", 'B')] = adapter.tensors[key];
  EXPECT_THAT(error_of([&] { t.model->add_adapter(adapter, false); }), HasSubstr("layers.2.mlp.up_proj"));
  adapter.tensors.erase(key);
  EXPECT_THAT(error_of([&] { t.model->add_adapter(adapter, false); }), HasSubstr(key + " is missing"));
}

TEST(Adapter, TensorsMustBeThoseThatTheSettingsCallFor) {
  const TinyLlama t;
  Adapter adapter = read_adapter(tiny("adapter"));
  adapter.layers = {"0"};
  EXPECT_THAT(error_of([&] { t.model->add_adapter(adapter, false); }), HasSubstr("no place for the tensor"));
  std::erase_if(adapter.tensors,
                [](const auto& entry) { return entry.first.find(".1.") != std::string::npos; });
  t.model->add_adapter(adapter, false);
  EXPECT_EQ(t.model->adapter().read().targets.size(), 7);
  adapter.layers = {};
  EXPECT_THAT(error_of([&] { t.model->add_adapter(adapter, false); }), HasSubstr("is missing"));
}

TEST(Adapter, RegularExpressionsSayWhichTensorsMustBeThere) {
  const TinyLlama t;
  const TemporaryFolder folder;
  TensorMap tensors = read_safetensors(tiny("adapter") / kAdapterWeightsFile);
  for (const char matrix : {'A', 'B'}) tensors.erase(adapter_key("model.layers.1.mlp.up_proj", matrix));
  write_safetensors(folder.path() / kAdapterWeightsFile, tensors);
  const auto attach = [&](const Json& targets, const Json& excluded) {
    Json config = read_json_object(tiny("adapter") / kAdapterConfigFile);
    config["target_modules"] = targets;
    config["exclude_modules"] = excluded;
    folder.write(kAdapterConfigFile, to_text(config));
    t.model->add_adapter(read_adapter(folder.path()), false);
  };
  const auto error_with = [&](const Json& targets, const Json& excluded = {}) {
    return error_of([&] { attach(targets, excluded); });
  };
  const auto missing = HasSubstr("layers.1.mlp.up_proj.lora_A.weight is missing");
  const Json listed = read_json_object(tiny("adapter") / kAdapterConfigFile)["target_modules"];
  EXPECT_THAT(error_with(R"(\bmodel\.layers\.\d+\.\w+\.\w+_proj)"), missing);
  EXPECT_THAT(error_with("all-linear"), missing);
  EXPECT_THAT(error_with(listed, ".*vision.*"), missing);
  EXPECT_THAT(error_with(listed, "up_proj"), missing);  // a pattern must match the whole path
  EXPECT_THAT(error_with(".*self_attn.*"), HasSubstr("no place for the tensor"));
  EXPECT_THAT(error_with("(q_proj"), HasSubstr(R"(adapter_config.json: "target_modules": cannot compile)"));
  attach(listed, R"(.*\.1\.mlp\.up_proj)");
  attach(R"((?!.*\.1\.mlp\.up).*)", {});
  EXPECT_EQ(t.model->adapter().read().tensors.size(), 26);
}

TEST(Adapter, VariantsThatTemperLacksAreRefusedByName) {
  const TemporaryFolder folder;
  const Json variants = Json::parse(R"({"use_dora": true, "rank_pattern": {"q_proj": 8}, "bias": "all",
    "alpha_pattern": {"q_proj": 8},
    "modules_to_save": ["norm"], "init_lora_weights": "pissa", "a_future_variant": 3})");
  for (const auto& [key, value] : variants.items()) {
    Json config = read_json_object(tiny("adapter") / kAdapterConfigFile);
    config[key] = value;
    folder.write(kAdapterConfigFile, to_text(config));
    EXPECT_THAT(error_of([&] { read_adapter(folder.path()); }), HasSubstr(key));
  }
}

}  // namespace
}  // namespace temper
