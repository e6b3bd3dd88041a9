#include "base/json.h"
#include "base/random.h"
#include "checkpoints/quantization_config.h"
#include "checkpoints/weights.h"
#include "formats/checkpoint.h"
#include "formats/mlx.h"
#include "models/language/gguf/gguf_writing.h"
#include "quant/affine.h"
#include "support/support.h"

namespace temper {
namespace {

// A weight of a fixture: its parts, and the values that the format's own library decodes.
struct StoredExample {
  StoredExample(const TensorMap& tensors, const std::string& module, std::string weight)
      : name(std::move(weight)), wanted(tensors.at(module + ".values")) {
    for (const auto& [key, tensor] : tensors) {
      if (key.starts_with(module) && !key.ends_with(".values")) parts[key] = tensor;
    }
  }

  HostTensor take(const TensorMap& from) const {
    const auto weights = stored_weights(from, "folder");
    const DType promised = weights->type_of(name);
    HostTensor matrix = weights->take(name, wanted.shape);
    EXPECT_EQ(matrix.type, promised);
    weights->finish();
    return matrix;
  }

  void expect_exact(DType type) const {
    SCOPED_TRACE(name);
    const HostTensor matrix = take(parts);
    EXPECT_EQ(name_of(matrix.type), name_of(type));
    EXPECT_EQ(matrix.shape,
              is_float(type) ? wanted.shape : std::vector({wanted.rows(), wanted.shape.back()}));
    EXPECT_TRUE(decoded(matrix).to_floats() == wanted.to_floats());
  }

  std::string refusal(const TensorMap& from) const {
    std::string message = error_of([&] { take(from); });
    EXPECT_THAT(message, ::testing::StartsWith("folder: "));
    return message;
  }

  // Each part in turn is left out, or given another shape or type.
  void expect_damage_named() const {
    for (const auto& [key, part] : parts) {
      SCOPED_TRACE(key);
      TensorMap damaged = parts;
      damaged.at(key).shape.back() += 7;
      EXPECT_THAT(refusal(damaged), HasSubstr(key));
      damaged.at(key) = {DType::kI32, part.shape, part.data};
      EXPECT_THAT(refusal(damaged), HasSubstr(key));
      damaged.erase(key);
      EXPECT_THAT(refusal(damaged), HasSubstr(key + " is missing"));
    }
  }

  // Parts get other types and shapes at random, over bytes that are all theirs to read.
  void expect_no_crash() const {
    Random random(1);
    for (int trial = 0; trial < 300; ++trial) {
      TensorMap damaged = parts;
      for (auto& [key, part] : damaged) {
        if (random.below(2) == 0) continue;
        using enum DType;
        if (random.below(4) == 0)
          part.type = std::array{kF32, kF16, kBF16, kU8, kU32, kE4M3}[random.below(6)];
        if (random.below(3) == 0) part.shape.resize(random.below(5), 1);
        if (!part.shape.empty() && random.below(2) == 0)
          part.shape[random.below(std::ssize(part.shape))] = random.below(10);
        std::generate_n(part.allocate(), part.bytes(), [&] { return static_cast<char>(random.next()); });
      }
      try {
        EXPECT_EQ(decoded(take(damaged)).count(), wanted.count());
      } catch (const Error& error) {
        EXPECT_THAT(error.what(), AllOf(::testing::StartsWith("folder: "), HasSubstr("tensor")));
      }
    }
  }

  TensorMap filled(const std::string& key, char byte) const {
    TensorMap changed = parts;
    std::fill_n(changed.at(key).allocate(), parts.at(key).bytes(), byte);
    return changed;
  }

  std::string name;
  HostTensor wanted;
  TensorMap parts;
};

TEST(Mxfp4Checkpoint, ExpertsAreOneMatrixWithTransformersValues) {
  const StoredExample experts(read_safetensors(fixture("quantized/mxfp4.safetensors")), "w", "w");
  experts.expect_exact(DType::kMxfp4);
  experts.expect_damage_named();
  experts.expect_no_crash();
  EXPECT_THAT(experts.refusal(experts.filled("w_scales", '\xff')), HasSubstr("w_scales should hold finite"));

  EXPECT_TRUE(has_repacked_weights(experts.parts));
  EXPECT_FALSE(has_repacked_weights({{"w", experts.wanted}}));
  const auto weights = stored_weights(experts.parts, "folder");
  EXPECT_TRUE(weights->has("w"));
  EXPECT_FALSE(weights->has("v"));
  EXPECT_THAT(error_of([&] { weights->take("w", {2, 3, 72}); }), HasSubstr("rows of 72 values"));
  weights->take("w", {2, 3, 64});
  EXPECT_TRUE(weights->has("w"));
}

TEST(Fp8Checkpoint, ScalesOfEachKindGiveTransformersValues) {
  const TensorMap tensors = read_safetensors(fixture("quantized/fp8.safetensors"));
  for (const std::string module : {"rows", "whole", "strips", "stack"}) {
    const StoredExample example(tensors, module, module == "stack" ? module : module + ".weight");
    example.expect_exact(DType::kFp8);
    example.expect_no_crash();
  }
  StoredExample strips(tensors, "strips", "strips.weight");
  strips.expect_damage_named();
  for (const char byte : {'\x7f', '\xff'})
    EXPECT_THAT(strips.refusal(strips.filled("strips.weight", byte)), HasSubstr("NaN in row 0"));
  EXPECT_THAT(strips.refusal(strips.filled("strips.weight_scale_inv", '\xff')),
              HasSubstr("should hold finite"));
  strips.parts["strips.activation_scale"] = strips.parts["strips.input_scale"] =
      tensors.at("whole.weight_scale_inv");
  strips.expect_exact(DType::kFp8);
  strips.parts["strips.weight_zero_point"] = tensors.at("whole.weight_scale_inv");
  EXPECT_THAT(strips.refusal(strips.parts), HasSubstr("weight_zero_point"));
}

TEST(MlxCheckpoint, EachPackingHasTheValuesThatMlxDecodes) {
  using enum DType;
  const TensorMap tensors = read_checkpoint(fixture("quantized/mlx"));
  const auto affine = [](int bits, int group, DType scales) {
    return mlx_type_for({bits, group, scales}).value();
  };
  const std::map<std::string, DType> types{{"usual", affine(4, 64, kBF16)},
                                           {kEmbeddingModule, affine(4, 64, kF16)},
                                           {"two", affine(2, 32, kF16)},
                                           {"three", affine(3, 128, kBF16)},
                                           {"five", affine(5, 64, kF16)},
                                           {"six", affine(6, 128, kF16)},
                                           {"eight", affine(8, 32, kBF16)},
                                           {"experts", affine(3, 64, kBF16)},
                                           {"wide", kF32},
                                           {"mx", kMxfp4}};
  for (const auto& [module, type] : types) {
    const StoredExample example(tensors, module, module + ".weight");
    example.expect_exact(type);
    if (type != kF32) example.expect_no_crash();
  }
  const StoredExample usual(tensors, "usual", "usual.weight");
  EXPECT_EQ(name_of(types.at("usual")), "mlx4_g64_bf16");
  EXPECT_EQ(usual.take(usual.parts).bytes(), 2 * 128 * 9 / 16);
  EXPECT_TRUE(has_repacked_weights(usual.parts));
  usual.expect_damage_named();
  EXPECT_THAT(usual.refusal(usual.filled("usual.biases", '\xff')),
              HasSubstr("usual.biases should hold finite"));
}

TEST(MlxCheckpoint, IsKnownByItsFilesAndMustAgreeWithItsConfiguration) {
  EXPECT_TRUE(is_mlx_checkpoint(fixture("quantized/mlx")));
  EXPECT_FALSE(is_mlx_checkpoint(fixture("tiny_llama/model")));
  const TemporaryFolder folder;
  folder.write(kWeightsFile, read_file(fixture("quantized/mlx") / kWeightsFile, kMiB));
  const auto refusal = [&](const char* config) {
    folder.write("config.json", config);
    return error_of([&] { read_checkpoint(folder.path()); });
  };
  EXPECT_THAT(refusal(R"({"quantization": {"bits": 4, "group_size": 32}})"),
              AllOf(HasSubstr("eight.weight"), HasSubstr("not of 4 bits in groups of 32")));
  EXPECT_THAT(refusal("{}"), HasSubstr("config.json: \"quantization\" is missing"));
  EXPECT_TRUE(is_mlx_checkpoint(folder.path()));
}

TEST(QuantizationConfig, WhatIsNotReadIsRefusedByName) {
  const auto check = [](const std::string& keys) {
    const Json json = Json::parse("{" + keys + "}");
    check_quantization_config(JsonFields(json, "config.json"));
  };
  const auto method = [](const std::string& rest) {
    return R"("quantization_config": {"quant_method": )" + rest + "}";
  };
  const auto compressed = [&](const std::string& weights, const std::string& more = "") {
    return method(
        R"("compressed-tensors", "format": "float-quantized", "config_groups": {"g": {"weights": {)" +
        weights + "}}}" + more);
  };
  const std::string fp8 = R"("type": "float", "num_bits": 8, "strategy": "channel")";
  for (const std::string& keys :
       {method(R"("mxfp4")"), method(R"("fp8", "fmt": "e4m3", "weight_block_size": [128, 128])"),
        method(R"("fp8", "activation_scheme": "static", "weight_block_size": null)"),
        compressed(fp8, R"(, "sparsity_config": {})"),
        std::string(R"("quantization": {"bits": 3, "lm_head": false}, "quantization_config": {"bits": 3})")})
    EXPECT_NO_THROW(check(keys)) << keys;
  const std::vector<std::pair<std::string, std::string>> refused{
      {method(R"("modelopt", "quant_algo": "NVFP4")"), "\"modelopt\" (NVFP4)"},
      {R"("text_config": {)" + method(R"("awq")") + "}", "\"awq\""},
      {method(R"("fp8", "weight_block_size": [64, 64])"), "weight_block_size"},
      {method(R"("fp8", "fmt": "e5m2")"), "e5m2"},
      {method(R"("compressed-tensors", "format": "nvfp4-pack-quantized")"), "nvfp4"},
      {compressed(R"("type": "int", "num_bits": 8)"), "weights.type"},
      {compressed(fp8 + R"(, "symmetric": false)"), "symmetric"},
      {compressed(fp8, R"(, "transform_config": {"config_groups": 1})"), "transform_config"},
      {R"("quantization": {"mode": "nvfp4", "bits": 4, "group_size": 16})", "nvfp4"},
      {R"("quantization": {"bits": 4, "lm_head": {"bits": 7}})", "quantization.lm_head.bits"},
      {R"("quantization": {"group_size": 48})", "group_size"}};
  for (const auto& each : refused)
    EXPECT_THAT(error_of([&] { check(each.first); }),
                AllOf(HasSubstr("config.json"), HasSubstr(each.second)));
}

TEST(GgufMixes, Mxfp4IsForExpertsAlone) {
  const auto type_of = [](const char* name, int64_t width) {
    return gguf_type_for(DType::kMxfp4, {},
                         {.gguf_name = name, .kind = ModuleKind::kProjection, .out = 8, .in = width});
  };
  EXPECT_EQ(type_of("blk.0.ffn_down_exps", 96), DType::kMxfp4);
  EXPECT_EQ(type_of("blk.0.ffn_down", 96), DType::kQ80);
  EXPECT_EQ(type_of("blk.0.ffn_down_exps", 40), DType::kF16);
}

TEST(RandomWeights, AQuantisedStackIsOneMatrix) {
  const auto weights = random_weights(0, {{"experts", DType::kMxfp4}});
  EXPECT_THAT(weights->take("experts", {2, 3, 64}).shape, ElementsAre(6, 64));
  EXPECT_THAT(weights->take("others", {2, 3, 64}).shape, ElementsAre(2, 3, 64));
}

}  // namespace
}  // namespace temper
