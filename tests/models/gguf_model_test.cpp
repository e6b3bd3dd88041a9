#include "models/language/gguf/gguf_model.h"

#include <cmath>

#include "base/json.h"
#include "formats/checkpoint.h"
#include "formats/gguf/gguf.h"
#include "models/language/config_reader.h"
#include "models/language/files/model_source.h"
#include "models/language/gguf/gguf_writing.h"
#include "quant/quantize.h"
#include "support/support.h"
#include "text/chat/codec.h"
#include "text/tokenizer/tokenizer.h"

namespace temper {
namespace {

using ::testing::FloatNear;
using ::testing::Pointwise;

// tiny_llama.gguf, to be changed and stored again.
class GgufModel : public ::testing::Test {
 protected:
  Path stored(const char* name = "model.gguf") const {
    std::vector<GgufTensorInfo> infos;
    for (const auto& [key, tensor] : file.tensors) infos.push_back({key, tensor.type, tensor.shape});
    GgufWriter writer(folder.path() / name, file.metadata, infos);
    for (const auto& [key, tensor] : file.tensors) writer.write(tensor);
    writer.commit();
    return folder.path() / name;
  }

  ModelSpec opened() const {
    const ModelSource source = find_model(stored(), "", ModelFiles::kAll);
    return open_model(source, source.config());
  }

  std::string refusal_with(const char* key, const GgufValue& value) {
    const GgufMetadata before = file.metadata;
    file.metadata.values[key] = value;
    const std::string message = error_of([&] { opened(); });
    file.metadata = before;
    EXPECT_THAT(message, HasSubstr("model.gguf: "));
    return message;
  }

  TemporaryFolder folder;
  GgufFile file = read_gguf(fixture("gguf/tiny_llama.gguf"));
};

TEST_F(GgufModel, GivesTheTensorsAndFrequenciesOfItsTwin) {
  const Path twin = fixture("tiny_llama/model");
  const ModelSpec model = opened();
  for (const auto& [name, tensor] : read_checkpoint(twin)) {
    const HostTensor taken = model.weights->take(name, tensor.shape);
    EXPECT_EQ(taken.to_floats(), tensor.to_floats()) << name;
    EXPECT_EQ(model.weights->type_of(name), taken.type);
  }
  const DecoderConfig wanted = read_decoder_config(twin / "config.json");
  for (const DecoderConfig& config :
       {model.config, parse_decoder_config(read_gguf_config(stored()).json, "json")}) {
    EXPECT_THAT(rope_frequencies(config.rope, 12),
                Pointwise(FloatNear(1e-7), rope_frequencies(wanted.rope, 12)));
    EXPECT_EQ(config.rope.magnitude, 1);
    EXPECT_EQ(config.norm_epsilon, wanted.norm_epsilon);
    EXPECT_EQ(config.context, wanted.context);
  }
}

TEST_F(GgufModel, Llama3sDivisorsBecomeItsScalingAgain) {
  std::vector<float> divisors = rope_frequencies({.theta = 5e5}, 12);
  const std::vector<float> scaled =
      rope_frequencies({.theta = 5e5, .llama3 = Llama3Scaling{32, 1, 4, 8192}}, 12);
  for (size_t i = 0; i < divisors.size(); ++i) divisors[i] /= scaled[i];
  file.tensors["rope_freqs.weight"] = HostTensor::from_floats(divisors, {6});
  file.metadata.values["llama.rope.freq_base"] = 5e5F;
  const Json scaling = read_gguf_config(stored()).json["rope_scaling"];
  EXPECT_EQ(scaling["rope_type"], "llama3");
  EXPECT_EQ(scaling["factor"], 32);
}

TEST_F(GgufModel, Gemma3GetsWhatLlamaCppAssumes) {
  file = read_gguf(fixture("gguf/bare_gemma3.gguf"));
  const float stored_norm = file.tensors.at("output_norm.weight").to_floats()[0];
  EXPECT_EQ(opened().weights->take("model.norm.weight", {16}).to_floats()[0], stored_norm - 1);
  file.metadata.values.erase("gemma3.rope.freq_base_swa");
  file.metadata.values["gemma3.block_count"] = uint32_t{62};
  file.metadata.values["gemma3.attention.head_count"] = uint32_t{2};
  const DecoderConfig config = read_gguf_config(stored()).decoder;
  EXPECT_EQ(config.query_scalar, 16 / 2);
  for (int layer = 0; layer < 62; ++layer) EXPECT_EQ(config.is_windowed(layer), layer % 6 != 5);
  EXPECT_EQ(config.rope.linear_factor, 8);
  EXPECT_EQ(config.window_rope->linear_factor, 1);
  EXPECT_EQ(config.window_rope->theta, 10000);
}

TEST(GgufRope, YarnAndLongRopeHaveTheirMagnitudes) {
  const RopeConfig yarn = read_gguf_config(fixture("gguf/bare_qwen2-yarn.gguf")).decoder.rope;
  EXPECT_EQ(yarn.yarn->original_context, 64);
  EXPECT_NEAR(yarn.magnitude, 1 + 0.1 * std::log(4), 1e-6);
  const RopeConfig longer = read_gguf_config(fixture("gguf/bare_phi3-longrope.gguf")).decoder.rope;
  EXPECT_EQ(longer.divisors.back(), 1.5);
  EXPECT_EQ(longer.long_rope->divisors.back(), 7);
  EXPECT_NEAR(longer.magnitude, std::sqrt(std::log(256) / std::log(24)), 1e-6);
}

TEST_F(GgufModel, OtherMathematicsIsRefusedByName) {
  EXPECT_THAT(refusal_with("general.architecture", std::string("mamba")),
              HasSubstr("unknown architecture \"mamba\""));
  EXPECT_THAT(refusal_with("general.type", std::string("adapter")), HasSubstr("\"adapter\""));
  EXPECT_THAT(refusal_with("llama.expert_count", uint32_t{8}), HasSubstr("llama.expert_count"));
  EXPECT_THAT(refusal_with("llama.attention.causal", false), HasSubstr("causal"));
  EXPECT_THAT(refusal_with("llama.rope.scaling.type", std::string("dynamic")), HasSubstr("\"dynamic\""));
  EXPECT_THAT(refusal_with("llama.rope.scaling.factor", 2.0F), HasSubstr("one kind of RoPE scaling"));
  EXPECT_THAT(refusal_with("llama.rope.dimension_count", uint32_t{6}), HasSubstr("dimension_count"));
  EXPECT_THAT(refusal_with("llama.attention.head_count", uint32_t{0}), HasSubstr("head_count"));
  EXPECT_THAT(refusal_with("llama.feed_forward_length", uint32_t{64}),
              HasSubstr("blk.0.ffn_gate.weight has the shape"));
  EXPECT_THAT(refusal_with("llama.block_count", uint32_t{3}), HasSubstr("blk.2.attn_norm.weight is missing"));
  EXPECT_THAT(refusal_with("llama.block_count", uint32_t{1}), HasSubstr("no place for the tensor \"blk.1."));
}

TEST_F(GgufModel, AnUnknownKeyIsRefusedUnlessItIsOff) {
  EXPECT_THAT(refusal_with("llama.logit_scale", 2.0F), HasSubstr("llama.logit_scale"));
  file.metadata.values["llama.use_parallel_residual"] = false;
  file.metadata.values["llama.tensor_data_layout"] = std::string("Meta AI original pth");
  EXPECT_EQ(opened().config.width, 36);
}

TEST_F(GgufModel, AStatedWindowIsAppliedOrBoundsTheContext) {
  const std::string fingerprint = gguf_fingerprint(stored());
  file.metadata.values["llama.attention.sliding_window"] = uint32_t{8};
  EXPECT_EQ(opened().config.window, 8);
  EXPECT_EQ(gguf_fingerprint(stored()), fingerprint);
  file = read_gguf(fixture("gguf/bare_phi3-longrope.gguf"));
  file.metadata.values["phi3.attention.sliding_window"] = uint32_t{8};
  EXPECT_EQ(opened().config.window, 8);
  file = read_gguf(fixture("gguf/bare_qwen2-yarn.gguf"));
  file.metadata.values["qwen2.attention.sliding_window"] = uint32_t{8};
  EXPECT_EQ(opened().config.context, 8);
}

// bare_gemma3.gguf, as Ollama's converter of 2025 wrote such a model.
class OllamasGemma3 : public GgufModel {
 protected:
  OllamasGemma3() {
    file = read_gguf(fixture("gguf/bare_gemma3.gguf"));
    std::erase_if(values, [](const auto& entry) { return entry.first.starts_with("gemma3.rope."); });
    values.erase("gemma3.attention.sliding_window_pattern");
  }

  std::map<std::string, GgufValue>& values = file.metadata.values;
};

TEST_F(OllamasGemma3, The1BHasItsBasesAndNoCap) {
  values["gemma3.rope.global.freq_base"] = 2e6F;
  values["gemma3.rope.local.freq_base"] = 2e4F;
  values["gemma3.block_count"] = uint32_t{26};
  values["gemma3.context_length"] = uint32_t{32768};
  values["gemma3.final_logit_softcapping"] = 30.0F;
  const DecoderConfig config = read_gguf_config(stored()).decoder;
  EXPECT_EQ(config.rope.theta, 2e6);
  EXPECT_EQ(config.window_rope->theta, 2e4);
  EXPECT_EQ(config.rope.linear_factor, 1);
  EXPECT_EQ(config.logit_cap, 0);
}

TEST_F(OllamasGemma3, ALargerOneLosesItsVisionAndGainsWhatItLacks) {
  values.erase("gemma3.attention.layer_norm_rms_epsilon");
  values["gemma3.mm.tokens_per_image"] = uint32_t{256};
  values["gemma3.vision.block_count"] = uint32_t{27};
  values["gemma3.context_length"] = uint32_t{131072};
  for (const char* name : {"v.blk.0.attn_q.weight", "mm.mm_input_projection.weight"})
    file.tensors[name] = HostTensor::from_floats({1, 2}, {2});
  const DecoderConfig config = opened().config;
  EXPECT_EQ(config.rope.theta, 1e6);
  EXPECT_EQ(config.rope.linear_factor, 8);
  EXPECT_EQ(config.norm_epsilon, 1e-6F);
  values["gemma3.context_length"] = uint32_t{8192};
  values["gemma3.block_count"] = uint32_t{34};
  EXPECT_EQ(read_gguf_config(stored()).decoder.rope.linear_factor, 8);
  EXPECT_EQ(read_gguf_config(stored()).decoder.window_rope->linear_factor, 1);
}

TEST_F(OllamasGemma3, ItsTextHasNoLeadingSpaceAndGemmasTurns) {
  values.merge(read_gguf_metadata(fixture("gguf/sentencepiece_tokens.gguf")).values);
  values["tokenizer.ggml.add_space_prefix"] = false;
  values.erase("tokenizer.chat_template");
  const size_t count = file.metadata.at<std::vector<std::string>>("tokenizer.ggml.tokens").size();
  const std::vector<int32_t> wanted = TextCodec(stored()).encode("the ferry");

  values.erase("tokenizer.ggml.add_space_prefix");
  values["tokenizer.ggml.add_padding_token"] = false;
  std::get<std::vector<std::string>>(values["tokenizer.ggml.tokens"]).emplace_back("<image_soft_token>");
  std::get<std::vector<float>>(values["tokenizer.ggml.scores"]).push_back(0);
  std::get<std::vector<int32_t>>(values["tokenizer.ggml.token_type"]).push_back(4);
  file.tensors["token_embd.weight"] =
      HostTensor::from_floats(std::vector<float>(count), {static_cast<int64_t>(count), 1});
  const TextCodec codec(stored());
  EXPECT_EQ(codec.encode("the ferry"), wanted);
  EXPECT_FALSE(codec.tokenizer().find("<image_soft_token>"));
  const Json chat = Json::parse(R"([{"role": "system", "content": "S"}, {"role": "user", "content": "U "},
                                    {"role": "assistant", "content": "A"}, {"role": "user", "content": "V"}])");
  EXPECT_THAT(
      codec.decode(codec.encode_chat_prompt(chat)),
      ::testing::EndsWith("<start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
                          "<start_of_turn>user\nV<end_of_turn>\n<start_of_turn>model\n"));
}

TEST_F(GgufModel, AFolderStandsForItsOneModel) {
  const Path model = stored();
  stored("mmproj-f16.gguf");
  const ModelSource source = find_model(folder.path(), "", ModelFiles::kAll);
  EXPECT_EQ(source.folder, model);
  EXPECT_EQ(source.name, std::filesystem::canonical(model));
  EXPECT_EQ(source.stated_context(), 256);
  file.tensors["output.weight"].type = DType::kF16;
  EXPECT_NE(gguf_fingerprint(stored("other.gguf")), source.fingerprint());
  EXPECT_THAT(error_of([&] { find_model(folder.path(), "", ModelFiles::kAll); }),
              HasSubstr("holds 2 GGUF models"));
}

TEST(GgufMix, RandomWeightsHaveItsTypesAndTheUsualSize) {
  const DecoderConfig config{.vocabulary = 64,
                             .width = 256,
                             .mlp_width = 96,
                             .layers = 8,
                             .heads = 2,
                             .kv_heads = 1,
                             .head_size = 20};
  const auto weights = random_weights(0, gguf_types_for(DType::kQ4K, config));
  using enum DType;
  const std::map<std::string, DType> wanted{{"token_embd", kQ4K},     {"output", kQ6K},
                                            {"blk.0.attn_v", kQ6K},   {"blk.1.attn_v", kQ4K},
                                            {"blk.3.attn_v", kQ6K},   {"blk.1.ffn_down", kQ50},
                                            {"blk.7.ffn_down", kQ80}, {"blk.0.attn_output", kF16}};
  size_t seen = 0;
  for (const Module& module : all_modules(config)) {
    if (!wanted.contains(module.gguf_name)) continue;
    ++seen;
    const HostTensor matrix = weights->take(module.name + ".weight", module.shape());
    ASSERT_EQ(matrix.type, wanted.at(module.gguf_name)) << module.gguf_name;
    std::vector<float> values =
        is_float(matrix.type) ? matrix.to_floats() : std::vector<float>(matrix.count());
    if (is_quantized(matrix.type))
      dequantize(matrix.type, matrix.data, module.out, module.in, 0, module.out, values.data());
    EXPECT_NEAR(
        std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / matrix.count()),
        0.02, 0.001);
  }
  EXPECT_EQ(seen, wanted.size());
}

}  // namespace
}  // namespace temper
