#include "base/json.h"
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

TEST(Config, Pitfall26Llama3FrequenciesMatchTransformers) {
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

TEST(Config, Pitfall26AnUnknownRopeTypeIsRefusedByName) {
  EXPECT_THAT(error_with(R"("rope_scaling": {"type": "dynamic", "factor": 2})"),
              AllOf(HasSubstr("config.json"), HasSubstr("dynamic")));
  EXPECT_THAT(error_with(R"("rope_parameters": {"rope_type": "yarn"})"), HasSubstr("yarn"));
  EXPECT_THAT(error_with(R"("rope_scaling": {"factor": 2})"), HasSubstr("rope_type"));
  EXPECT_THAT(error_with(R"("rope_scaling": {"rope_type": "llama3", "factor": 8})"),
              HasSubstr("low_freq_factor"));
}

TEST(Config, Pitfall27ThetaIsFoundWhereverTransformersPutsIt) {
  EXPECT_EQ(config_with(R"("rope_scaling": null)").rope.theta, 10000);
  EXPECT_EQ(config_with(R"("rope_theta": 500000.0)").rope.theta, 500000);
  EXPECT_EQ(config_with(R"("rope_parameters": {"rope_theta": 100000, "rope_type": "default"})").rope.theta,
            100000);
  EXPECT_EQ(config_with(R"("layer_types": ["full_attention", "full_attention"], "rope_parameters": {
    "sliding_attention": {"rope_theta": 10}, "full_attention": {"rope_theta": 1e6, "rope_type": "default"}})")
                .rope.theta,
            1e6);
}

TEST(Config, Pitfall28AStatedHeadSizeWins) {
  EXPECT_EQ(config_with("").head_size, 160);
  EXPECT_EQ(config_with(R"("head_dim": 128)").head_size, 128);
  EXPECT_EQ(config_with(R"("hidden_size": 1024, "num_attention_heads": 16, "head_dim": 128)").head_size, 128);
}

TEST(Config, OnlyBitsandbytesQuantisationIsKnown) {
  for (const std::string keys :
       {R"("quant_method": "bitsandbytes", "load_in_4bit": true)", R"("load_in_8bit": true)"})
    EXPECT_EQ(config_with(R"("quantization_config": {)" + keys + "}").layers, 2);
  for (const std::string method : {"gptq", "awq", "fp8"}) {
    EXPECT_THAT(error_with(R"("quantization_config": {"quant_method": ")" + method + "\"}"),
                AllOf(HasSubstr("config.json"), HasSubstr(method)));
  }
}

TEST(Config, RefusesWhatWouldChangeTheMathematics) {
  for (const std::string keys :
       {R"("hidden_act": "gelu")", R"("attention_bias": true)", R"("mlp_bias": true)",
        R"("sliding_window": 4096)", R"("quantization_config": {"bits": 4})",
        R"("partial_rotary_factor": 0.5)", R"("layer_types": ["sliding_attention"])",
        R"("num_key_value_heads": 5)", R"("hidden_size": "64")", R"("vocab_size": -1)",
        R"("rms_norm_eps": 0)", R"("num_hidden_layers": 1000000)"}) {
    EXPECT_THAT(error_with(keys), AllOf(HasSubstr("config.json"), HasSubstr(keys.substr(0, keys.find(':')))));
  }
  EXPECT_THAT(error_with(R"("head_dim": 512)"), HasSubstr("512"));
  EXPECT_THAT(error_with(R"("model_type": "gpt2")"), HasSubstr("gpt2"));
  EXPECT_THAT(error_with(R"("architectures": ["LlamaForSequenceClassification"])"),
              HasSubstr("LlamaForSequenceClassification"));
}

#if __has_include(<rapidcheck.h>)
TEST(Config, AnyValueOfAnyKeyLoadsOrGivesOneLine) {
  const std::vector<std::string> keys{"model_type",        "architectures",       "vocab_size",
                                      "hidden_size",       "num_attention_heads", "num_key_value_heads",
                                      "head_dim",          "rope_theta",          "rope_scaling",
                                      "rope_parameters",   "layer_types",         "tie_word_embeddings",
                                      "attention_dropout", "hidden_act"};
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
                                        R"({"full_attention": 1})"};
  EXPECT_TRUE(rc::check([&] {
    try {
      const DecoderConfig config =
          config_with("\"" + *rc::gen::elementOf(keys) + "\": " + *rc::gen::elementOf(values));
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
