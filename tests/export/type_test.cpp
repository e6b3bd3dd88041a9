// What an export is made of where no option says: its type, its rounding, its base and its context.

#include "export/exports.h"

#include "backend/devices/devices.h"
#include "checkpoints/merged_tensor.h"
#include "formats/gguf/gguf.h"
#include "jobs/export/export_check.h"
#include "models/language/files/model_source.h"
#include "models/logits.h"
#include "plan/planner.h"
#include "quant/quantize.h"

namespace temper {
namespace {

using ::testing::AnyOf;
using ::testing::Each;
using ::testing::IsEmpty;
using ::testing::Not;

class DefaultExports : public Exports {
 protected:
  void change_weights(const std::function<HostTensor(const std::string&, const HostTensor&)>& change) const {
    TensorMap tensors = read_checkpoint(at("model"));
    for (auto& [name, tensor] : tensors) tensor = change(name, tensor);
    write_safetensors(at("model") / kWeightsFile, tensors);
  }

  void store_as(DType type) const {
    change_weights([&](auto& name, auto& tensor) { return MergedTensor{name, tensor}.as(type, 1); });
  }

  void scale(const std::string& module, float factor) const {
    change_weights([&](auto& name, auto& tensor) {
      if (name != module + ".weight") return tensor;
      return MergedTensor{.name = name, .base = tensor, .factor = factor}.as(DType::kF32, 1);
    });
  }

  Json exported(const std::string& options, const std::string& format = "merged") const {
    return result(fmt::format("export {} --overwrite --format {} -o {}", options, format, format));
  }
};

TEST(StochasticRounding, TakesANeighbourAndKeepsTheMean) {
  struct Case {
    DType type;
    float below, step;
  };
  for (const auto [type, below, step] : {Case{DType::kBF16, 1, 0x1p-7F},
                                         {DType::kBF16, -3, -0x1p-6F},
                                         {DType::kF16, 1, 0x1p-10F},
                                         {DType::kF16, 0x1p-14F - 0x1p-24F, 0x1p-24F},
                                         {DType::kF16, 0, -0x1p-24F},
                                         {DType::kF16, 65472, 32}}) {
    for (const float share : {0.0F, 0.125F, 0.75F}) {
      std::vector<float> values(4000, below + share * step);
      round_stochastically(type, values, Random(1));
      EXPECT_THAT(values, Each(AnyOf(below, below + step)));
      EXPECT_NEAR(std::ranges::count(values, below + step) / 4000.0, share, share == 0 ? 0 : 0.025) << below;
    }
  }
}

TEST_F(DefaultExports, AnUpdateBelowHalfAStepSurvives) {
  reshape({{"hidden_size", 256}, {"intermediate_size", 512}, {"num_hidden_layers", 1}});
  store_as(DType::kBF16);
  result("train model rows.jsonl -o run --steps 2 --lr 5e-5 --rank 64 --alpha 64 --valid rows.jsonl");
  for (const char* format : {"merged", "gguf"}) {
    const Json done = exported("run", format);
    EXPECT_EQ(done.at("type"), "f16");
    EXPECT_NEAR(done.at("gain_kept"), 1, 0.03);
  }
  EXPECT_NEAR(exported("run --type bf16").at("gain_kept"), 1, 0.1);

  // Most weights stay as they were, as nearly all would by rounding to nearest. Those without an update all
  // do.
  const TensorMap base = read_checkpoint(at("model"));
  for (const auto& [name, tensor] : read_checkpoint(at("merged"))) {
    const std::vector<float> before = base.at(name).to_floats(), after = tensor.to_floats();
    int64_t moved = 0;
    for (size_t i = 0; i < before.size(); ++i) moved += before[i] != after[i] ? 1 : 0;
    EXPECT_EQ(moved > 0, name.ends_with("_proj.weight")) << name;
    EXPECT_LT(moved, tensor.count() / 3) << name;
  }
}

TEST_F(DefaultExports, ATypeThatLosesTheTuneGivesWayToAFinerOne) {
  // The logits are small differences of large sums, since every token's row has one large vector added.
  change_weights([](const std::string& name, const HostTensor& tensor) {
    if (name != "lm_head.weight") return tensor;
    return MergedTensor{.name = name, .base = tensor, .addend = 2000}.as(DType::kF32, 1);
  });
  train("--valid rows.jsonl");
  for (const char* format : {"merged", "gguf"}) {
    const Json done = exported("run", format);
    EXPECT_EQ(done.at("type"), "f32");
    EXPECT_EQ(done.at("degraded"), false);
    EXPECT_THAT(messages, HasSubstr("The type is f32: in f16 the export"));
  }
  EXPECT_EQ(json_in("merged/config.json").at("dtype"), "float32");
  EXPECT_EQ(read_gguf_metadata(at("gguf")).whole_number("general.file_type"), 0);
  const Json given = exported("run --type f16");
  EXPECT_EQ(given.at("degraded"), true);
  EXPECT_LT(given.at("same_tokens"), 0.9);
}

TEST_F(DefaultExports, WeightsBeyondF16sRangeGoInBf16) {
  const std::string weights = read("model/model.safetensors");
  for (const auto& [factor, reason] : {std::pair{1e7F, "too large for f16"}, {1e-6F, "too small for f16"}}) {
    folder.write("model/model.safetensors", weights);
    scale("model.layers.1.self_attn.v_proj", factor);
    patch("adapter/adapter_config.json", {{"lora_alpha", 1e-6}});
    for (const char* format : {"merged", "gguf"}) {
      EXPECT_EQ(exported("model --adapter adapter", format).at("type"), "bf16");
      EXPECT_THAT(messages, HasSubstr(reason));
    }
  }
}

TEST_F(DefaultExports, ActivationsBeyondF16sRangeGoInBf16) {
  const std::string tuned = "model --adapter adapter --valid rows.jsonl";
  EXPECT_EQ(exported(tuned).at("type"), "f16");
  for (const char* module : {"up_proj", "down_proj"})
    scale(fmt::format("model.layers.1.mlp.{}", module), 2000);
  EXPECT_EQ(exported(tuned).at("type"), "bf16");
  EXPECT_THAT(messages, HasSubstr("activations reach"));
  EXPECT_EQ(exported(tuned + " --type f16").at("type"), "f16");
  EXPECT_THAT(warnings(), ElementsAre(HasSubstr("activations reach")));
}

TEST_F(DefaultExports, GemmaIsMergedInBf16) {
  reshape({{"model_type", "gemma3_text"},
           {"architectures", {"Gemma3ForCausalLM"}},
           {"rope_parameters", nullptr},
           {"hidden_act", nullptr}});
  EXPECT_EQ(exported("model --adapter adapter").at("type"), "bf16");
  EXPECT_EQ(json_in("merged/config.json").at("dtype"), "bfloat16");

  patch("model/config.json", {{"sliding_window_pattern", 2}});
  const Json done = exported("model --adapter adapter", "gguf");
  EXPECT_EQ(done.at("type"), "f16");
  EXPECT_EQ(done.at("files").size(), 1);
  EXPECT_THAT(messages, HasSubstr("no Modelfile is written"));
}

TEST_F(DefaultExports, AConversionLosesNothing) {
  const auto expect_exact = [&](const std::string& type) {
    EXPECT_EQ(exported("model", "gguf").at("type"), type);
    for (const char* source : {"model", "gguf"}) {
      EXPECT_EQ(exported(source).at("type"), type);
      const TensorMap written = read_checkpoint(at("merged"));
      for (const auto& [name, tensor] : read_checkpoint(at("model")))
        EXPECT_EQ(written.at(name).to_floats(), tensor.to_floats()) << name;
    }
  };
  reshape(Json::object());
  expect_exact("f32");
  store_as(DType::kF16);
  expect_exact("f16");
  store_as(DType::kBF16);
  expect_exact("bf16");
  scale("model.layers.1.mlp.up_proj", 1.001F);
  expect_exact("f32");
}

TEST_F(DefaultExports, TheLikeliestTokensAreThoseOfTheLogitsUnderAnyPlan) {
  const auto backend = open_device({.device = "cpu", .threads = 1});
  const ModelSource source = find_model(at("model"), "", ModelFiles::kAll);
  const auto model = [&] { return open_model(source, source.config()); };
  Decoder decoder(*backend, source.config(), *model().weights);
  decoder.allow_positions(40);
  Random random(3);
  std::vector<Example> rows;
  std::vector<int32_t> wanted;
  for (const int length : {9, 40, 5, 23, 31}) {
    Example& row = rows.emplace_back();
    for (int i = 0; i < length; ++i) {
      row.ids.push_back(static_cast<int32_t>(random.below(source.config().vocabulary)));
      row.trained.push_back(i % 3 != 0);
    }
    const std::vector<float> found = read_logits(decoder, pack({&row}));
    const size_t vocabulary = decoder.config().vocabulary;
    for (size_t first = 0; first < found.size(); first += vocabulary) {
      const auto values = std::span(found).subspan(first, vocabulary);
      wanted.push_back(static_cast<int32_t>(std::ranges::max_element(values) - values.begin()));
    }
  }
  for (const int64_t tokens : {45, 200})
    EXPECT_EQ(measure(*backend, model(), rows_of(rows), {.micro_batch_tokens = tokens}).likeliest, wanted);
}

TEST_F(DefaultExports, AQloraRunGoesIntoTheOriginalsUnlessTheyLoseTheTune) {
  train("--valid rows.jsonl --quantize int8");
  const double on_originals = exported("run --quantize none").at("export_loss");
  Json done = exported("run");
  EXPECT_EQ(done.at("base_quantize"), "none");
  EXPECT_EQ(done.at("export_loss"), on_originals);
  EXPECT_THAT(messages, HasSubstr("the originals are taken"));

  // One large weight in each block makes NF4 round all the others to zero.
  change_weights([](const std::string& name, const HostTensor& tensor) {
    if (!name.ends_with("_proj.weight")) return tensor;
    std::vector<float> values = tensor.to_floats();
    for (size_t i = 0; i < values.size(); i += 64) values[i] = 4;
    return HostTensor::from_floats(values, tensor.shape);
  });
  const double trained = train("--valid rows.jsonl --quantize nf4").at("valid_loss_after");
  done = exported("run");
  EXPECT_EQ(done.at("base_quantize"), "nf4");
  EXPECT_NEAR(done.at("export_loss"), trained, 0.005);
  EXPECT_THAT(messages, HasSubstr("the originals lose the tune"));
}

TEST_F(DefaultExports, AGgufStatesNoContextThatLlamaCppWouldGetWrong) {
  const auto context = [&](const std::string& options) {
    const Json done = exported("model --adapter adapter --valid rows.jsonl " + options, "gguf");
    EXPECT_EQ(done.at("type"), "f16");
    EXPECT_NEAR(done.at("export_loss"), done.at("adapter_loss"), 0.002);
    return read_gguf_metadata(at("gguf")).whole_number("llama.context_length");
  };
  const std::vector<double> factors(6, 1);
  patch("model/config.json", {{"rope_parameters", nullptr}, {"max_position_embeddings", 500}});
  patch("model/config.json", {{"rope_scaling",
                               {{"rope_type", "longrope"},
                                {"short_factor", factors},
                                {"long_factor", std::vector<double>(6, 3)},
                                {"original_max_position_embeddings", 10}}}});
  EXPECT_EQ(context("--max-length 10"), 10);
  EXPECT_EQ(context(""), 500);  // which the longer rows need
  EXPECT_THAT(warnings(), ElementsAre(HasSubstr("long factors even for short texts")));

  patch("model/config.json", {{"rope_scaling", nullptr},
                              {"model_type", "mistral"},
                              {"architectures", {"MistralForCausalLM"}},
                              {"sliding_window", 8}});
  EXPECT_EQ(context(""), 8);
  EXPECT_THAT(warnings(), IsEmpty());
  EXPECT_EQ(context("--context 100"), 100);
  EXPECT_THAT(messages, HasSubstr("warning: with a context beyond 8 tokens"));
  expect_failure("export model -o b --format gguf --context 501", "the model's context is 500");
  EXPECT_EQ(temper("export model -o b --format merged --context 100").status, 2);
}

TEST_F(DefaultExports, ATuneWhoseTextLlamaCppSplitsOtherwiseIsRefused) {
  patch("model/tokenizer.json", {{"normalizer", {{"type", "NFC"}}}});
  const std::string command = "model --adapter adapter --valid rows.jsonl";
  EXPECT_EQ(exported(command, "gguf").at("degraded"), false);
  // An added token that swallows the space after it, which GGUF has no way to say.
  Json tokenizer = json_in("model/tokenizer.json");
  for (Json& token : tokenizer.at("added_tokens")) token["rstrip"] = true;
  folder.write("model/tokenizer.json", tokenizer.dump());
  expect_failure("export " + command + " -o new.gguf --format gguf", "would answer otherwise than the tune");
  EXPECT_FALSE(fs::exists(at("new.gguf")));
  exported(command + " --type f16", "gguf");
  EXPECT_THAT(messages, HasSubstr("warning: the export gives a chat other token ids"));
  exported(command);
  EXPECT_THAT(warnings(), IsEmpty());
}

}  // namespace
}  // namespace temper
