#include "base/json.h"
#include "models/language/config_reader.h"
#include "tiny_llama/tiny_llama.h"

namespace temper {
namespace {

const char* const kSmallest = R"({"model_type": "llama", "vocab_size": 100, "hidden_size": 5120,
  "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 32})";

DecoderConfig config_with(const std::string& keys) {
  Json json = Json::parse(kSmallest);
  json.update(Json::parse("{" + keys + "}"));
  const TemporaryFolder folder;
  return read_decoder_config(folder.write("config.json", to_text(json)));
}

std::string error_with(const std::string& keys) {
  return error_of([&] { config_with(keys); });
}

TEST(Config, Llama3FrequenciesMatchTransformers) {
  const TensorMap reference = read_safetensors(tiny("expected.safetensors"));
  for (const auto& [factor, head_size] : {std::pair(8, 128), std::pair(32, 64)}) {
    const DecoderConfig config = config_with(R"("rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3",
      "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192, "factor": )" +
                                             std::to_string(factor) + "}");
    const std::vector<float> wanted = reference.at("frequencies_" + std::to_string(factor)).to_floats();
    const std::vector<float> frequencies = rope_frequencies(config.rope, head_size);
    ASSERT_EQ(frequencies.size(), wanted.size());
    for (size_t i = 0; i < wanted.size(); ++i) EXPECT_NEAR(frequencies[i] / wanted[i], 1, 1e-6) << i;
  }
}

TEST(Config, AnUnknownRopeTypeIsRefusedByName) {
  EXPECT_THAT(error_with(R"("rope_scaling": {"type": "dynamic", "factor": 2})"),
              AllOf(HasSubstr("config.json"), HasSubstr("dynamic")));
  EXPECT_THAT(error_with(R"("rope_parameters": {"rope_type": "mrope"})"), HasSubstr("mrope"));
  EXPECT_THAT(error_with(R"("rope_scaling": {"factor": 2})"), HasSubstr("rope_type"));
  EXPECT_THAT(error_with(R"("rope_scaling": {"rope_type": "llama3", "factor": 8})"),
              HasSubstr("low_freq_factor"));
}

TEST(Config, ThetaIsFoundWhereverTransformersPutsIt) {
  EXPECT_EQ(config_with(R"("rope_scaling": null)").rope.theta, 10000);
  EXPECT_EQ(config_with(R"("rope_theta": 500000.0)").rope.theta, 500000);
  EXPECT_EQ(config_with(R"("rope_parameters": {"rope_theta": 100000, "rope_type": "default"})").rope.theta,
            100000);
  EXPECT_EQ(config_with(R"("layer_types": ["full_attention", "full_attention"], "rope_parameters": {
    "sliding_attention": {"rope_theta": 10}, "full_attention": {"rope_theta": 1e6, "rope_type": "default"}})")
                .rope.theta,
            1e6);
}

TEST(Config, AScalingThatIsAddedByHandCannotHideTheta) {
  const std::string both =
      R"("rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"type": "yarn", "factor": 4})";
  EXPECT_THAT(error_with(both), HasSubstr("hides the rope_theta of 1000000"));
  EXPECT_EQ(config_with(both + R"(, "rope_theta": 1e6)").rope.theta, 1e6);
}

TEST(Config, AStatedHeadSizeWins) {
  EXPECT_EQ(config_with("").head_size, 160);
  EXPECT_EQ(config_with(R"("head_dim": 128)").head_size, 128);
  EXPECT_EQ(config_with(R"("hidden_size": 1024, "num_attention_heads": 16, "head_dim": 128)").head_size, 128);
}

TEST(Config, EachFamilyPlacesItsWindowsAsTransformersDoes) {
  const auto windowed = [](const std::string& keys) {
    return config_with(R"("num_hidden_layers": 4, )" + keys).windowed;
  };
  EXPECT_THAT(windowed(R"("model_type": "mistral")"), ElementsAre(true, true, true, true));
  EXPECT_THAT(windowed(R"("model_type": "mistral", "sliding_window": null)"), ElementsAre());
  EXPECT_THAT(windowed(R"("model_type": "qwen2", "sliding_window": 9, "max_window_layers": 3)"),
              ElementsAre());
  EXPECT_THAT(windowed(R"("model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 3)"),
              ElementsAre(false, false, false, true));
  EXPECT_THAT(windowed(R"("model_type": "gemma2")"), ElementsAre(true, false, true, false));
  EXPECT_THAT(windowed(R"("model_type": "gemma3_text", "sliding_window_pattern": 3)"),
              ElementsAre(true, true, false, true));
}

TEST(Config, ALanguageModelInsideAMultimodalOneTakesItsFamilysDefaults) {
  const DecoderConfig config = parse_decoder_config(Json::parse(R"({"model_type": "gemma3",
    "architectures": ["Gemma3ForConditionalGeneration"], "text_config": {"hidden_size": 2560, "intermediate_size": 10240,
    "num_hidden_layers": 34, "rope_scaling": {"factor": 8, "rope_type": "linear"}, "sliding_window": 1024}})"),
                                                    "config.json");
  EXPECT_TRUE(config.multimodal && config.tied_embeddings);
  EXPECT_EQ(std::tuple(config.vocabulary, config.heads, config.kv_heads, config.head_size),
            std::tuple(262208, 8, 4, 256));
  EXPECT_EQ(std::pair(config.rope.theta, config.rope.linear_factor), std::pair(1e6, 8.0));
  const RopeConfig local = config.window_rope.value_or(config.rope);
  EXPECT_EQ(std::pair(local.theta, local.linear_factor), std::pair(1e4, 1.0));
}

TEST(Config, QuantisationThatIsNotReadIsRefusedByName) {
  for (const std::string keys :
       {R"("quant_method": "bitsandbytes", "load_in_4bit": true)", R"("load_in_8bit": true)"})
    EXPECT_EQ(config_with(R"("quantization_config": {)" + keys + "}").layers, 2);
  for (const std::string method : {"gptq", "awq"}) {
    EXPECT_THAT(error_with(R"("quantization_config": {"quant_method": ")" + method + "\"}"),
                AllOf(HasSubstr("config.json"), HasSubstr(method)));
  }
}

TEST(Config, RefusesExpertsThatCannotBeRouted) {
  const auto with_experts = [](int count, int used, int width) {
    return fmt::format(
        R"("model_type": "qwen3_moe", "num_experts": {}, "num_experts_per_tok": {}, "moe_intermediate_size": {})",
        count, used, width);
  };
  EXPECT_EQ(config_with(with_experts(4, 4, 16)).experts.used, 4);
  EXPECT_THAT(error_with(with_experts(1, 1, 16)), HasSubstr(R"("num_experts")"));
  EXPECT_THAT(error_with(with_experts(100000, 2, 16)), HasSubstr(R"("num_experts")"));
  EXPECT_THAT(error_with(with_experts(4, 5, 16)), HasSubstr("num_experts_per_tok"));
  EXPECT_THAT(error_with(with_experts(4, 2, 12)), HasSubstr("moe_intermediate_size"));
}

TEST(Config, RefusesWhatWouldChangeTheMathematics) {
  for (const std::string keys :
       {R"("hidden_act": "relu2")", R"("attn_logit_softcapping": 50)", R"("no_rope_layers": [1, 0])",
        R"("sliding_window": 4096)", R"("quantization_config": {"bits": 4})",
        R"("partial_rotary_factor": 0.5)", R"("layer_types": ["sliding_attention"])",
        R"("num_key_value_heads": 5)", R"("hidden_size": "64")", R"("vocab_size": -1)",
        R"("rms_norm_eps": 0)", R"("num_hidden_layers": 1000000)"}) {
    EXPECT_THAT(error_with(keys), AllOf(HasSubstr("config.json"), HasSubstr(keys.substr(0, keys.find(':')))));
  }
  for (const std::string size : {"264", "528"})
    EXPECT_THAT(error_with(R"("head_dim": )" + size), HasSubstr("head size is " + size));
  EXPECT_THAT(error_with(R"("model_type": "gpt2")"), HasSubstr("gpt2"));
  EXPECT_THAT(error_with(R"("architectures": ["LlamaForSequenceClassification"])"),
              HasSubstr("LlamaForSequenceClassification"));
}

#if __has_include(<rapidcheck.h>)
TEST(Config, AnyValueOfAnyKeyLoadsOrGivesOneLine) {
  const std::vector<std::string> keys{"model_type",
                                      "architectures",
                                      "vocab_size",
                                      "hidden_size",
                                      "num_attention_heads",
                                      "num_key_value_heads",
                                      "head_dim",
                                      "rope_theta",
                                      "rope_scaling",
                                      "rope_parameters",
                                      "layer_types",
                                      "tie_word_embeddings",
                                      "attention_dropout",
                                      "hidden_act",
                                      "sliding_window",
                                      "max_window_layers",
                                      "use_sliding_window",
                                      "no_rope_layers",
                                      "sliding_window_pattern",
                                      "partial_rotary_factor",
                                      "text_config"};
  const std::vector<std::string> values{"null",
                                        "true",
                                        "0",
                                        "-3",
                                        "7",
                                        "2.5",
                                        "1e300",
                                        "18446744073709551615",
                                        R"("a\nb")",
                                        "[]",
                                        "[[1]]",
                                        "{}",
                                        R"({"rope_type": 3})",
                                        R"({"full_attention": 1})",
                                        R"({"rope_type": "yarn"})",
                                        R"({"type": "su", "short_factor": [0]})"};
  EXPECT_TRUE(rc::check([&] {
    try {
      const std::string type(families()[*rc::gen::inRange<size_t>(0, families().size())].model_type);
      const DecoderConfig config =
          config_with(R"("model_type": ")" + type + "\", \"" + *rc::gen::elementOf(keys) +
                      "\": " + *rc::gen::elementOf(values));
      RC_ASSERT(config.vocabulary > 0 && config.head_size > 0 && config.heads % config.kv_heads == 0);
    } catch (const std::runtime_error& error) {
      const std::string message = error.what();
      RC_ASSERT(message.find("config.json") != std::string::npos && message.find('\n') == std::string::npos);
    }
  }));
}
#endif

}  // namespace
}  // namespace temper
