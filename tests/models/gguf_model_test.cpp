#include "models/gguf_model.h"

#include <cmath>

#include "base/json.h"
#include "base/quantize.h"
#include "formats/checkpoint.h"
#include "formats/gguf.h"
#include "models/gguf_mix.h"
#include "models/model_source.h"
#include "support/support.h"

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

  Blueprint opened() const {
    const ModelSource source = find_model(stored(), "", ModelFiles::kAll);
    return open_blueprint(source, source.config());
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
  const Blueprint model = opened();
  for (const auto& [name, tensor] : read_checkpoint(twin)) {
    const HostTensor taken = model.weights->take(name, tensor.shape);
    EXPECT_EQ(taken.to_floats(), tensor.to_floats()) << name;
    EXPECT_EQ(model.weights->type_of(name), taken.type);
  }
  const DecoderConfig wanted = read_decoder_config(twin / "config.json");
  for (const DecoderConfig& config :
       {model.config, parse_decoder_config(gguf_config_json(stored()), "json")}) {
    EXPECT_THAT(rope_frequencies(config.rope, 12),
                Pointwise(FloatNear(1e-7), rope_frequencies(wanted.rope, 12)));
    EXPECT_EQ(config.rope.magnitude, 1);
    EXPECT_EQ(config.norm_epsilon, wanted.norm_epsilon);
    EXPECT_EQ(config.context, wanted.context);
  }
}

TEST_F(GgufModel, Pitfall26Llama3sDivisorsBecomeItsScalingAgain) {
  std::vector<float> divisors = rope_frequencies({.theta = 5e5}, 12);
  const std::vector<float> scaled =
      rope_frequencies({.theta = 5e5, .llama3 = Llama3Scaling{32, 1, 4, 8192}}, 12);
  for (size_t i = 0; i < divisors.size(); ++i) divisors[i] /= scaled[i];
  file.tensors["rope_freqs.weight"] = HostTensor::from_floats(divisors, {6});
  file.metadata.values["llama.rope.freq_base"] = 5e5F;
  const Json scaling = gguf_config_json(stored())["rope_scaling"];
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
  const DecoderConfig config = gguf_decoder_config(stored());
  EXPECT_EQ(config.query_scalar, 16 / 2);
  for (int layer = 0; layer < 62; ++layer) EXPECT_EQ(config.is_windowed(layer), layer % 6 != 5);
  EXPECT_EQ(config.rope.linear_factor, 8);
  EXPECT_EQ(config.window_rope->linear_factor, 1);
  EXPECT_EQ(config.window_rope->theta, 10000);
}

TEST(GgufRope, YarnAndLongRopeHaveTheirMagnitudes) {
  const RopeConfig yarn = gguf_decoder_config(fixture("gguf/bare_qwen2-yarn.gguf")).rope;
  EXPECT_EQ(yarn.yarn->original_context, 64);
  EXPECT_NEAR(yarn.magnitude, 1 + 0.1 * std::log(4), 1e-6);
  const RopeConfig longer = gguf_decoder_config(fixture("gguf/bare_phi3-longrope.gguf")).rope;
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

TEST_F(GgufModel, AKeyThatIsNotAppliedIsNamed) {
  file.metadata.values["llama.attention.sliding_window"] = uint32_t{8};
  file.metadata.values["llama.logit_scale"] = 2.0F;
  ::testing::internal::CaptureStderr();
  EXPECT_EQ(opened().config.window, 0);
  EXPECT_THAT(::testing::internal::GetCapturedStderr(),
              AllOf(HasSubstr("window of 8 tokens"), HasSubstr("llama.logit_scale")));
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
  const auto weights = random_weights(0, config, GgufMix::kQ4KM);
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
