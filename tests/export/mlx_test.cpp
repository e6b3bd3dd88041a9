#include "formats/mlx.h"
#include "checkpoints/mlx_adapter.h"
#include "checkpoints/mlx_weights.h"
#include "checkpoints/module_weights.h"
#include "export/exports.h"
#include "jobs/export/merged_model.h"
#include "models/language/config_reader.h"
#include "models/language/mlx_config.h"
#include "models/stored_family.h"
#include "quant/affine.h"
#include "quant/type_choices.h"

// tests/verify/test_mlx.py gives the same exports to mlx-lm.
namespace temper {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

HostTensor mlx_noise(const std::vector<int64_t>& shape, Random& random) {
  std::vector<float> values(HostTensor{.shape = shape}.count());
  for (float& value : values) value = random.symmetric(0.2F);
  return HostTensor::from_floats(values, shape);
}

TEST(MlxCodes, StartAtTheLargestValueAndHoldZero) {
  // The range over 15 is 11/15, which would put zero 10.9 steps from 8.
  std::vector<float> values(64);
  values[0] = 8;
  values[1] = -3;
  values[2] = 4.4F;
  const HostTensor matrix =
      quantize(HostTensor::from_floats(values, {1, 64}), mlx_type_for({4, 64, DType::kF16}).value());
  const TensorMap parts = mlx_parts("m.weight", matrix);
  EXPECT_EQ(value_at<uint32_t>(parts.at("m.weight").data), 0xbbbbb5f0U);
  EXPECT_THAT(parts.at("m.biases").to_floats(), ElementsAre(8));
  EXPECT_NEAR(parts.at("m.scales").to_floats().at(0), -8.0 / 11, 3e-4);
}

TEST(MlxCodes, AreReadAsTheyWereWrittenInEveryType) {
  Random random(1);
  const HostTensor values = mlx_noise({6, 256}, random);
  for (const DType type :
       types_where([](DType each) { return each >= DType::kFirstMlx || each == DType::kMxfp4; })) {
    const HostTensor matrix = quantize(values, type);
    TensorMap parts = mlx_parts("m.weight", reshaped(matrix, {2, 3, 256}));
    parts.at("m.weight").shape = {2, 3, 8, mlx_quantization_of(type).at("bits")};
    EXPECT_TRUE(are_equal(take_mlx(parts, "m.weight", {2, 3, 256}), matrix)) << name_of(type);
    EXPECT_THAT(parts, IsEmpty());
    if (type == DType::kMxfp4) continue;
    // A step and, at the far end, what rounding the scale adds.
    const float bound = 0.4F / static_cast<float>((1 << affine_format(type).value().bits) - 1) + 0.002F;
    EXPECT_THAT(decoded(matrix).to_floats(),
                ::testing::Pointwise(::testing::FloatNear(bound), values.to_floats()))
        << name_of(type);
  }
}

class MlxExports : public Exports {
 protected:
  void widen() const { reshape({{"hidden_size", 64}, {"head_dim", 16}}); }
  Json exported(const std::string& arguments) const { return result("export " + arguments + " --overwrite"); }
};

TEST_F(MlxExports, AFolderIsMeasuredAndLoads) {
  widen();
  train();
  const Json fine = exported("run -o q8 --format mlx --type q8");
  EXPECT_THAT(messages, HasSubstr("2 matrices are f16, as their rows are not whole groups of 64"));
  EXPECT_NEAR(fine["export_loss"], fine["adapter_loss"], 0.02);
  EXPECT_NEAR(loss_of("q8"), loss_of("run"), 0.02);
  EXPECT_EQ(json_in("q8/config.json")["quantization"],
            Json({{"group_size", 64}, {"bits", 8}, {"mode", "affine"}}));
  EXPECT_EQ(read_safetensors_note(at("q8") / kWeightsFile, "format"), "mlx");

  EXPECT_EQ(exported("run -o q2 --format mlx --type q2")["degraded"], true);
  EXPECT_THAT(warnings(), Contains(HasSubstr("try --type q8,")));
  EXPECT_EQ(exported("run -o plain --format mlx")["type"], "f16");
  EXPECT_FALSE(json_in("plain/config.json").contains("quantization"));
}

TEST_F(MlxExports, AQuantisedBaseKeepsItsCodesAndTheTypeOfItsScales) {
  widen();
  exported("model -o half --format mlx --type f16");
  exported("half -o first --format mlx --type q4");
  exported("first -o second --format mlx --type q4");
  EXPECT_EQ(read_safetensors(at("first") / kWeightsFile).at("lm_head.scales").type, DType::kF16);
  EXPECT_TRUE(read("first/model.safetensors") == read("second/model.safetensors"));
}

TEST_F(MlxExports, ScalesAreF16ForATuneThatFitsAndOtherwiseBf16) {
  widen();
  train();
  const auto scales_of = [&](const std::string& model) {
    exported(model + " -o out --format mlx --type q4 --no-check");
    return read_safetensors(at("out") / kWeightsFile).at("lm_head.scales").type;
  };
  EXPECT_EQ(scales_of("run"), DType::kF16);
  EXPECT_EQ(scales_of("model"), DType::kBF16);
  TensorMap tensors = read_safetensors(at("model") / kWeightsFile);
  tensors["model.norm.weight"] = HostTensor::from_floats(std::vector<float>(64, 1e5F), {64});
  write_safetensors(at("model") / kWeightsFile, tensors);
  EXPECT_EQ(scales_of("model --adapter run"), DType::kBF16);
  EXPECT_THAT(messages, HasSubstr("The scales are bf16: model.norm.weight"));
}

TEST_F(MlxExports, RopeIsUnderTheKeysThatMlxLmReads) {
  exported("model -o out --format mlx");
  const Json config = json_in("out/config.json");
  EXPECT_EQ(config["rope_theta"], 100);
  EXPECT_EQ(config["rope_scaling"]["rope_type"], "llama3");
  EXPECT_FALSE(config.contains("rope_parameters"));
  exported("model --adapter adapter -o lora --format mlx-lora --valid rows.jsonl");
  EXPECT_THAT(warnings(), ElementsAre(HasSubstr("may refuse or misread the base's own files")));
  exported("out --adapter adapter -o lora --format mlx-lora --valid rows.jsonl");
  EXPECT_THAT(warnings(), IsEmpty());
}

TEST_F(MlxExports, LongRopeGetsTheFactorsForTheContext) {
  const Json shorter(6, 1.5), longer(6, 4.0);
  patch("model/config.json", {{"rope_parameters",
                               {{"rope_type", "longrope"},
                                {"factor", nullptr},
                                {"short_factor", shorter},
                                {"long_factor", longer}}}});
  exported("model -o out --format mlx --no-check");
  EXPECT_THAT(messages, HasSubstr("right for texts of up to 16 tokens"));
  EXPECT_EQ(json_in("out/config.json")["rope_scaling"]["long_factor"], shorter);
  for (const std::string option : {"--no-check --context 17", "--valid rows.jsonl"}) {
    exported("model -o out --format mlx " + option);
    EXPECT_THAT(warnings(), ElementsAre(HasSubstr("long factors even for texts of up to 16 tokens")));
    EXPECT_EQ(json_in("out/config.json")["rope_scaling"]["long_factor"], longer);
  }
  patch("model/config.json", {{"rope_parameters", {{"attention_factor", 3}}}});
  expect_failure("export model -o other --format mlx",
                 "with RoPE's attention_factor of 3; use --format merged");
  EXPECT_FALSE(fs::exists(at("other")));
}

TEST_F(MlxExports, AWindowThatMlxLmLacksGetsAWarning) {
  patch("model/config.json", {{"model_type", "mistral"}, {"architectures", nullptr}, {"sliding_window", 9}});
  exported("model -o out --format mlx --no-check");
  EXPECT_THAT(warnings(), ElementsAre(HasSubstr("beyond 9 tokens")));
  patch("model/config.json", {{"layer_types", {"sliding_attention", "full_attention"}}});
  exported("model -o out --format mlx --no-check");
  EXPECT_THAT(warnings(), IsEmpty());
}

TEST(MlxSettings, RefuseWhatMlxLmWouldComputeOtherwise) {
  const std::vector<std::tuple<const char*, Json, const char*>> cases{
      {"qwen2-window", {{"hidden_act", "gelu"}}, "this activation"},
      {"qwen2-window", {{"head_dim", 32}}, "a head size other than the width over the heads"},
      {"lfm2", {{"tie_word_embeddings", false}}, "a head that differs from the embeddings"},
      {"lfm2", {{"rope_parameters", {{"rope_type", "linear"}, {"factor", 2}}}}, "scaled RoPE"},
      {"gemma3-capped", Json::object(), "a soft cap on the logits"},
      {"gemma4-shared", {{"attention_bias", true}}, "biases in its attention"},
      {"gemma4-shared", {{"vocab_size_per_layer_input", 8}}, "tokens that have no per-layer inputs"},
      {"gpt_oss", {{"tie_word_embeddings", true}}, "a head that is tied to the embeddings"},
      {"gpt_oss",
       {{"rope_scaling", nullptr}, {"rope_parameters", {{"sliding_attention", {{"rope_theta", 7}}}}}},
       "these settings for each layer"},
      {"qwen3_5_moe", {{"layer_types", Json(8, "full_attention")}}, "this order of layers"}};
  for (const auto& [family, changes, obstacle] : cases) {
    Json settings =
        text_config_of(read_json_object(fixture("families") / family / "model/config.json"), family);
    settings.merge_patch(changes);
    EXPECT_EQ(error_of([&] { mlx_settings(settings, false); }),
              std::string("mlx-lm cannot compute this model with ") + obstacle);
  }
}

TEST_F(MlxExports, AnAdapterWorksWhereverOneOfPeftDoes) {
  train("--system Brief.");
  const Json done = exported("run -o lora --format mlx-lora");
  EXPECT_EQ(done["export_loss"], done["adapter_loss"]);
  EXPECT_THAT(warnings(), Contains(HasSubstr("--chat-template lora/chat_template.jinja")));
  EXPECT_THAT(read("lora/chat_template.jinja"), HasSubstr("Brief."));
  const double loss = loss_of("run");
  EXPECT_NEAR(loss_of("lora"), loss, 1e-6);
  EXPECT_NEAR(loss_of("model --adapter lora"), loss, 1e-6);
  exported("lora -o merged --format merged --type f32");
  EXPECT_NEAR(loss_of("merged"), loss, 1e-4);
  result("train lora rows.jsonl -o more --steps 4 --lr 0.003 --valid 0");
  EXPECT_LT(loss_of("more"), loss);
  EXPECT_EQ(json_in("more/adapter_config.json")["peft_type"], "LORA");
}

TEST_F(MlxExports, AnAdapterReplacesOnlyAnEarlierExport) {
  const std::string command = "export model --adapter adapter --format mlx-lora -o ";
  result(command + "lora");
  expect_failure(command + "lora", "this holds an adapter already");
  expect_failure(command + "rows.jsonl --overwrite", "mlx-lm's adapter is a folder");
  expect_failure("export lora --format mlx-lora -o lora --overwrite", "this is the adapter");
  expect_failure("export lora --format mlx-lora -o adapter --overwrite",
                 "adapter_model.safetensors\", which is no part");
  expect_failure("export model --format mlx-lora -o none", "has no adapter");
  train("--train-embeddings");
  expect_failure("export run --format mlx-lora -o none",
                 "which mlx-lm's adapter cannot do; use --format mlx");
}

// An adapter as mlx-lm saves one: of rank 2 and scale 20, on these modules of the last layer.
class MlxAdapters : public ::testing::Test {
 protected:
  void make(const std::vector<std::string>& keys) {
    Random random(1);
    tensors.clear();
    for (const Module& module : base.modules) {
      for (const auto& [path, part, rows] : base.names.parts_of(module)) {
        const auto names_it = [&](const std::string& key) {
          return path.ends_with(fmt::format(".{}.{}", config.layers - 1, key));
        };
        if (std::ranges::none_of(keys, names_it)) continue;
        using Shape = std::vector<int64_t>;
        const int64_t experts = part.experts;
        tensors[path + ".lora_a"] =
            mlx_noise(experts > 0 ? Shape{experts, 2, part.in} : Shape{part.in, 2}, random);
        tensors[path + ".lora_b"] =
            mlx_noise(experts > 0 ? Shape{experts, part.out, 2} : Shape{2, part.out}, random);
      }
    }
    settings = {{"fine_tune_type", "lora"},
                {"num_layers", 1},
                {"lora_parameters", {{"rank", 2}, {"scale", 20.0}, {"dropout", 0.0}, {"keys", keys}}}};
  }

  Adapter read(const Json& changes = Json::object()) const {
    Json changed = settings;
    changed.merge_patch(changes);
    folder.write(kAdapterConfigFile, changed.dump());
    write_safetensors(folder.path() / kMlxAdapterWeightsFile, tensors);
    return read_adapter(folder.path(), config);
  }

  // By module: scale * B A.
  std::map<std::string, std::vector<float>> updates_of(const Adapter& adapter) const {
    std::map<std::string, std::vector<float>> updates;
    for (const auto& [module, pair] : lora_pairs(adapter, config)) {
      const std::vector shape{pair.b.shape[0], pair.a.shape[1]};
      const HostTensor zeros = HostTensor::from_floats(std::vector<float>(shape[0] * shape[1]), shape);
      updates[module] = MergedTensor{module, zeros, pair, adapter.scale()}.as(DType::kF32, 1).to_floats();
    }
    return updates;
  }

  TemporaryFolder folder;
  const DecoderConfig config = stored_family("gpt_oss").config;
  const MlxBase base = mlx_base(config);
  TensorMap tensors;
  Json settings;
};

TEST_F(MlxAdapters, TheUpdateIsTheScaleTimesTheProduct) {
  make({"self_attn.q_proj", "mlp.experts.up_proj"});
  const std::string layer = fmt::format("model.layers.{}.", config.layers - 1);
  const auto updates = updates_of(read());
  ASSERT_EQ(updates.size(), 2U);
  const auto value = [&](const char* key, int64_t at) { return tensors.at(layer + key).to_floats().at(at); };
  const int64_t in = config.width, out = config.heads * config.head_size, width = config.experts.width;
  float projection = 0, expert = 0;
  for (int64_t j = 0; j < 2; ++j) {
    projection += value("self_attn.q_proj.lora_a", 3 * 2 + j) * value("self_attn.q_proj.lora_b", j * out + 5);
    expert += value("mlp.experts.up_proj.lora_a", (2 + j) * in + 3) *
              value("mlp.experts.up_proj.lora_b", (width + 5) * 2 + j);
  }
  EXPECT_NEAR(updates.at(layer + "self_attn.q_proj")[5 * in + 3], 20 * projection, 1e-6);
  const std::vector<float>& gate_up = updates.at(layer + "mlp.experts.gate_up_proj");
  EXPECT_NEAR(gate_up[(3 * width + 5) * in + 3], 20 * expert, 1e-6);
  EXPECT_EQ(gate_up[(2 * width + 5) * in + 3], 0);
}

TEST_F(MlxAdapters, OtherFormsOfTheSettingsMeanTheSame) {
  make({"self_attn.q_proj"});
  const auto wanted = updates_of(read());
  const std::string whole_path = fmt::format("model.layers.{}.self_attn.q_proj", config.layers - 1);
  for (const Json& changes : {Json{{"num_layers", -1}}, Json{{"num_layers", 99}},
                              Json{{"num_layers", nullptr}, {"lora_layers", 1}, {"fine_tune_type", nullptr}},
                              Json{{"lora_parameters", {{"keys", nullptr}, {"alpha", 16}}}},
                              Json{{"lora_parameters", {{"keys", {whole_path}}}}}})
    EXPECT_EQ(updates_of(read(changes)), wanted) << changes;
}

TEST_F(MlxAdapters, WhatWouldChangeTheResultIsRefusedByName) {
  make({"self_attn.q_proj"});
  const auto refusal = [&](const Json& changes = Json::object()) { return error_of([&] { read(changes); }); };
  const auto lora = [](const char* key, const Json& value) {
    return Json{{"lora_parameters", {{key, value}}}};
  };
  EXPECT_THAT(refusal({{"fine_tune_type", "dora"}}), HasSubstr("adapter_config.json: this is DoRA"));
  EXPECT_THAT(refusal({{"use_dora", true}}), HasSubstr("this is DoRA"));
  EXPECT_THAT(refusal({{"fine_tune_type", "full"}, {"lora_parameters", nullptr}}),
              HasSubstr("full fine-tuning"));
  EXPECT_THAT(refusal({{"num_layers", nullptr}}), HasSubstr("num_layers"));
  EXPECT_THAT(refusal(lora("scale", nullptr)), HasSubstr("lora_parameters.scale"));
  EXPECT_THAT(refusal(lora("scale", 1e300)), HasSubstr("lora_parameters.scale"));
  EXPECT_THAT(refusal(lora("rank", 3)), HasSubstr("q_proj.lora_a is f32"));
  EXPECT_THAT(refusal(lora("keys", {"mlp.router"})), HasSubstr("q_proj, which num_layers and keys"));

  const TensorMap sound = tensors;
  const auto with = [&](const char* key) {
    tensors = sound;
    tensors[key] = sound.begin()->second;
    return refusal();
  };
  EXPECT_THAT(with("model.layers.0.self_attn.q_proj.lora_a"), HasSubstr("which num_layers and keys"));
  EXPECT_THAT(with("lm_head.lora_a"), HasSubstr("a LoRA on lm_head"));
  EXPECT_THAT(with("model.norm.weight"), HasSubstr("no place for the tensor \"model.norm.weight\""));
  tensors = {*sound.begin()};
  EXPECT_THAT(refusal(), HasSubstr("q_proj.lora_b is missing"));
  tensors.clear();
  EXPECT_THAT(refusal(), HasSubstr("adapters.safetensors: the adapter has no tensors"));
}

#if __has_include(<rapidcheck.h>)
const std::vector<std::string> kMlxKeys{"self_attn.q_proj", "mlp.router", "mlp.experts.gate_proj",
                                        "mlp.experts.up_proj", "mlp.experts.down_proj"};

TEST_F(MlxAdapters, AnyModulesSurviveWritingAndReading) {
  EXPECT_TRUE(rc::check([&] {
    make(*rc::gen::nonEmpty(rc::gen::container<std::vector<std::string>>(rc::gen::elementOf(kMlxKeys))));
    const Adapter first = read();
    const TemporaryFolder other;
    write_mlx_adapter(other.path(), first, base, DType::kF32);
    RC_ASSERT(updates_of(read_adapter(other.path(), config)) == updates_of(first));
  }));
}

TEST_F(MlxAdapters, ADamagedOneIsRefusedInOneLineOrFitsTheModel) {
  const std::vector<std::string> places{"/num_layers",
                                        "/lora_layers",
                                        "/model",
                                        "/use_dora",
                                        "/fine_tune_type",
                                        "/lora_parameters",
                                        "/lora_parameters/rank",
                                        "/lora_parameters/scale",
                                        "/lora_parameters/dropout",
                                        "/lora_parameters/keys",
                                        "/lora_parameters/keys/0"};
  const std::vector<Json> values =
      Json::parse(R"([null, true, 0, -1, 1, 2, 0.5, 1e40, 9223372036854775807, "",
                                                   "a\nb", "lora", "model.layers.", [], [1], {}])");
  EXPECT_TRUE(rc::check([&] {
    make(kMlxKeys);
    if (*rc::gen::arbitrary<bool>()) {
      settings[Json::json_pointer(*rc::gen::elementOf(places))] = *rc::gen::elementOf(values);
    } else {
      auto entry =
          tensors.extract(std::next(tensors.begin(), *rc::gen::resize(100, rc::gen::inRange(0, 10))));
      if (*rc::gen::arbitrary<bool>()) std::ranges::reverse(entry.mapped().shape);
      entry.key().erase(*rc::gen::resize(100, rc::gen::inRange<size_t>(0, entry.key().size())),
                        *rc::gen::inRange(0, 3));
      tensors.insert(std::move(entry));
    }
    std::optional<Adapter> adapter;
    try {
      adapter = read();
    } catch (const Error& error) {
      const std::string message = error.what();
      RC_ASSERT(message.starts_with(folder.path().string()) && message.find('\n') == std::string::npos);
    }
    if (adapter) RC_ASSERT(updates_of(*adapter).size() == 4U);
  }));
}
#endif

}  // namespace
}  // namespace temper
