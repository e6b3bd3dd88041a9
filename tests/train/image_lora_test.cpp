#include <cmath>
#include <numeric>

#include "base/error.h"
#include "models/image/lora_file.h"
#include "models/image/noise.h"
#include "train/small_model.h"

namespace temper {
namespace {

const DenoiserConfig kNarrowFlux{.family = &flux_family(),
                                 .width = 8,
                                 .head_size = 8,
                                 .mlp_width = 32,
                                 .paired_layers = 1,
                                 .joint_layers = 1,
                                 .patch_width = 16,
                                 .text_width = 8,
                                 .pooled_width = 8};

HostTensor counting(int64_t rows, int64_t cols) {
  std::vector<float> values(rows * cols);
  std::iota(values.begin(), values.end(), 1);
  return HostTensor::from_floats(values, {rows, cols});
}

class LoraFile : public ::testing::Test {
 protected:
  LoraUpdates read(const TensorMap& tensors, const DenoiserConfig& config = kNarrowFlux,
                   const TextLoras& text = {}) const {
    write_safetensors(file, tensors);
    return read_lora(file, config, text);
  }

  // "module: scale times B's first value"
  static std::vector<std::string> outline(const LoraUpdates& updates) {
    std::vector<std::string> lines;
    for (const auto& [module, update] : updates)
      lines.push_back(fmt::format("{}: {}", module, update.scale * update.pair.b.to_floats()[0]));
    return lines;
  }

  static TensorMap pair_of(const std::string& name, int64_t out, int64_t in = 8,
                           const char* a = ".lora_down.weight", const char* b = ".lora_up.weight") {
    return {{name + a, counting(2, in)}, {name + b, counting(out, 2)}};
  }

  TemporaryFolder folder;
  Path file = folder.path() / "lora.safetensors";
};

TEST_F(LoraFile, AFusedMatrixIsSharedOutAndItsAlphaIsKept) {
  const std::string name = "lora_unet_single_blocks_0_linear1";
  const Adapter adapter = adapter_of(read({{name + ".lora_down.weight", counting(2, 8)},
                                           {name + ".lora_up.weight", counting(56, 2)},
                                           {name + ".alpha", HostTensor::from_floats({1}, {})}}));
  EXPECT_EQ(adapter.scale(), 1);
  EXPECT_EQ(adapter.tensors.size(), 8);
  for (const auto& [module, first] :
       {std::pair{"attn.to_q", 1}, {"attn.to_k", 17}, {"attn.to_v", 33}, {"proj_mlp", 49}}) {
    const std::string path = std::string("single_transformer_blocks.0.") + module;
    EXPECT_EQ(adapter.tensors.at(adapter_key(path, 'A')).to_floats(), counting(2, 8).to_floats());
    EXPECT_EQ(adapter.tensors.at(adapter_key(path, 'B')).to_floats()[0], first / 2.0);
  }
}

TEST_F(LoraFile, AnUpdateThatIsThereFusedAndSplitIsAppliedOnce) {
  DenoiserConfig z_image = kNarrowFlux;
  z_image.family = &z_image_family();
  const std::string attention = "diffusion_model.layers.0.attention.";
  TensorMap tensors{{attention + "out.alpha", counting(1, 1)}};
  for (const auto& [name, out] :
       {std::pair{"qkv", 24}, {"out", 8}, {"to.q", 8}, {"to.k", 8}, {"to.v", 8}, {"to_out.0", 8}})
    tensors.merge(pair_of(attention + name, out, 8, ".lora.down.weight", ".lora.up.weight"));
  tensors.merge(pair_of("lora_unet__noise_refiner_0_attention_qkv", 24));
  EXPECT_THAT(outline(read(tensors, z_image)),
              ElementsAre("layers.0.attention.to_k: 1", "layers.0.attention.to_out.0: 0.5",
                          "layers.0.attention.to_q: 1", "layers.0.attention.to_v: 1",
                          "noise_refiner.0.attention.to_k: 17", "noise_refiner.0.attention.to_q: 1",
                          "noise_refiner.0.attention.to_v: 33"));

  tensors = pair_of("lora_unet_double_blocks_0_img_attn_proj", 8);
  tensors.merge(
      pair_of("transformer.transformer_blocks.0.attn.to_out.0", 8, 8, ".lora_A.weight", ".lora_B.weight"));
  tensors.merge(pair_of("lora_transformer_transformer_blocks_0_attn_to_out_0", 8));
  EXPECT_THAT(outline(read(tensors)), ElementsAre("transformer_blocks.0.attn.to_out.0: 1"));
}

TEST_F(LoraFile, EachTrainersNamesAreKnown) {
  for (const TensorMap& tensors :
       {pair_of("lycoris_transformer_blocks_0_attn_to_add_out", 8),
        pair_of("lora_unet__double_blocks_0_txt_attn_proj", 8),
        pair_of("double_blocks.0.processor.proj_lora2", 8, 8, ".down.weight", ".up.weight"),
        pair_of("unet.transformer_blocks.0.attn.to_add_out", 8, 8, "_lora.down.weight", "_lora.up.weight"),
        pair_of("base_model.model.double_blocks.0.txt_attn.proj", 8, 8, ".lora_A", ".lora_B")})
    EXPECT_THAT(outline(read(tensors)), ElementsAre("transformer_blocks.0.attn.to_add_out: 1"))
        << tensors.begin()->first;
  EXPECT_THAT(
      outline(read(pair_of("double_blocks.0.processor.qkv_lora1", 24, 8, ".down.weight", ".up.weight"))),
      ElementsAre("transformer_blocks.0.attn.to_k: 17", "transformer_blocks.0.attn.to_q: 1",
                  "transformer_blocks.0.attn.to_v: 33"));
  for (const TensorMap& tensors :
       {pair_of("diffusion_model.single_blocks.0.linear1_qkv", 24),
        pair_of("single_blocks.0.processor.qkv_lora", 24, 8, ".down.weight", ".up.weight")}) {
    EXPECT_THAT(outline(read(tensors)), ElementsAre("single_transformer_blocks.0.attn.to_k: 17",
                                                    "single_transformer_blocks.0.attn.to_q: 1",
                                                    "single_transformer_blocks.0.attn.to_v: 33"));
  }
  EXPECT_THAT(
      outline(read(pair_of("single_blocks.0.processor.proj_lora", 8, 40, ".down.weight", ".up.weight"))),
      ElementsAre("single_transformer_blocks.0.proj_out: 1"));
}

// The values are those of PyTorch's float8_e4m3fn and float8_e5m2.
TEST_F(LoraFile, EightBitFloatsAndAWholeAlphaAreRead) {
  const std::string header = R"({"txt_in.alpha":{"dtype":"I64","shape":[],"data_offsets":[0,8]},
      "txt_in.lora_down.weight":{"dtype":"F8_E4M3","shape":[1,8],"data_offsets":[8,16]},
      "txt_in.lora_up.weight":{"dtype":"F8_E5M2","shape":[8,1],"data_offsets":[16,24]}})";
  const auto as_u64 = [](uint64_t number) { return std::string(reinterpret_cast<const char*>(&number), 8); };
  const auto read_with = [&](const std::string& a) {
    write_file(file, as_u64(header.size()) + header + as_u64(3) + a + "\x3C\xC0\x7B\x01\x04\x3D\x80\x38");
    return read_lora(file, kNarrowFlux).begin()->second;
  };
  const LoraUpdate update = read_with("\x38\xC0\x7E\x01\x08\x39\x80\x07");
  EXPECT_EQ(update.scale, 3);
  EXPECT_THAT(update.pair.a.to_floats(), ElementsAre(1, -2, 448, 0x1p-9, 0x1p-6, 1.125, 0, 7 * 0x1p-9));
  EXPECT_THAT(update.pair.b.to_floats(), ElementsAre(1, -2, 57344, 0x1p-16, 0x1p-14, 1.25, 0, 0.5));
  EXPECT_THAT(error_of([&] { read_with("\x38\xC0\x7F\x01\x08\x39\x80\x07"); }), HasSubstr("not finite"));
}

TEST_F(LoraFile, ATextEncodersPartIsTakenRefusedOrSkipped) {
  TensorMap tensors = pair_of("lora_unet_txt_in", 8);
  tensors["diffusion_model.txt_in.diff_b"] = HostTensor::from_floats({0, 0}, {2});
  tensors.merge(pair_of("lora_te1_text_model_encoder_layers_0_mlp_fc1", 4));
  LoraUpdates clip;
  EXPECT_EQ(read(tensors, kNarrowFlux, {.clip = &clip}).size(), 1);
  EXPECT_THAT(outline(clip), ElementsAre("encoder_layers_0_mlp_fc1: 1"));
  EXPECT_THAT(error_of([&] { read(tensors); }), HasSubstr("--skip-text-lora"));

  const std::string t5 = "lora_te3_encoder_block_0_layer_0_SelfAttention_q";
  tensors.merge(pair_of(t5, 1));
  EXPECT_THAT(error_of([&] { read(tensors, kNarrowFlux, {.clip = &clip}); }), HasSubstr(t5));
  EXPECT_EQ(read(tensors, kNarrowFlux, {.skip = true}).size(), 1);
  tensors[t5 + ".lora_up.weight"] = HostTensor::from_floats({0, 0}, {1, 2});
  EXPECT_EQ(read(tensors, kNarrowFlux, {.clip = &clip}).size(), 1);
}

TEST_F(LoraFile, WhatIsWrittenIsReadBackWithItsScaleInB) {
  const Adapter adapter = with_random_values(new_adapter(all_projections(kNarrowFlux), 3, 12, 0));
  write_lora(file, adapter, kNarrowFlux);
  const Adapter back = adapter_of(read_lora(file, kNarrowFlux));
  ASSERT_EQ(back.tensors.size(), adapter.tensors.size());
  for (const auto& [key, tensor] : adapter_of(updates_of(adapter, kNarrowFlux)).tensors)
    EXPECT_LT(relative_error(back.tensors.at(key).to_floats(), tensor.to_floats()), 1e-3) << key;
  const std::string key = adapter_key("proj_out", 'B');
  EXPECT_NEAR(back.tensors.at(key).to_floats()[0], 4 * adapter.tensors.at(key).to_floats()[0], 1e-3);
}

TEST_F(LoraFile, WhatWouldNotBeAppliedIsRefused) {
  const std::string module = "transformer.transformer_blocks.0.attn.to_q";
  const TensorMap pair{{module + ".lora_A.weight", counting(2, 8)},
                       {module + ".lora_B.weight", counting(8, 2)}};
  const auto error_with = [&](const std::string& key, const HostTensor& tensor) {
    TensorMap tensors = pair;
    tensors[key] = tensor;
    return error_of([&] { read(tensors); });
  };
  EXPECT_THAT(error_with(module + ".dora_scale", counting(8, 1)),
              AllOf(HasSubstr(file.string()), HasSubstr("DoRA")));
  for (const auto& [ending, reason] : {std::pair{".hada_w1_a", "LoHa"},
                                       {".lokr_w1", "LoKr"},
                                       {".diff_b", "changes a bias"},
                                       {".lora_B.bias", "changes a bias"},
                                       {".diff", "whole weight"},
                                       {".scale_weight", "quantised"},
                                       {".weight", "no matrix A or B"}})
    EXPECT_THAT(error_with(module + ending, counting(8, 1)), HasSubstr(reason));
  EXPECT_THAT(error_with(module + ".lora_down.weight", counting(3, 8)), HasSubstr("two names"));
  EXPECT_THAT(error_with(module + ".lora_B.weight", counting(9, 2)), HasSubstr("[8, rank]"));
  EXPECT_THAT(error_with(module + ".alpha", counting(1, 2)), HasSubstr("alpha"));
  EXPECT_THAT(error_with("transformer.transformer_blocks.0.attn.to_k.lora_A.weight", counting(2, 8)),
              HasSubstr("lacks"));
  EXPECT_THAT(error_with("transformer.transformer_blocks.1.attn.to_k.lora_A.weight", counting(2, 8)),
              HasSubstr("no module"));
  EXPECT_THAT(error_of([&] { read({{"lora_te1_x.alpha", counting(1, 1)}}); }), HasSubstr("no LoRA tensors"));
}

TEST_F(LoraFile, RandomKeysAndShapesAreReadOrRefused) {
  Random random(1);
  const auto any = [&](std::initializer_list<const char*> words) {
    return std::string(words.begin()[random.below(std::ssize(words))]);
  };
  int accepted = 0;
  for (int round = 0; round < 100; ++round) {
    const std::string name =
        any({"", "transformer.", "lora_unet_"}) + any({"txt_in", "context_embedder", "img_in", ""});
    const auto matrix = [&] { return counting(8 - 8 * (random.below(8) / 7), 8); };
    try {
      const LoraUpdates updates =
          read({{name + any({".lora_A.weight", ".lora_down.weight", ".alpha"}), matrix()},
                {name + any({".lora_B.weight", ".lora_up.weight", ".weight"}), matrix()}});
      EXPECT_EQ(adapter_of(updates).tensors.at(adapter_key("context_embedder", 'B')).count(), 64);
      ++accepted;
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), HasSubstr(file.string()));
    }
  }
  EXPECT_GT(accepted, 5);
}

// The means are those of the distributions: for a shift of 3, the integral of 3u / (1 + 2u).
TEST(TrainingLevels, FollowTheirDistributions) {
  constexpr int kDraws = 20000;
  for (const auto& [kind, mean, share_below_a_quarter] : {std::tuple{"sigmoid", 0.5, 0.136},
                                                          {"linear", 0.5, 0.25},
                                                          {"weighted", 0.5, 0.25},
                                                          {"shift", 1.5 - 0.75 * std::log(3), 0.1}}) {
    Random random(1);
    std::array<double, 3> means{};
    for (int i = 0; i < kDraws; ++i) {
      const auto [level, weight] = draw_training_level(kind, {.shift = 3}, 4096, random);
      means = {means[0] + level / kDraws, means[1] + (level < 0.25 ? 1.0 / kDraws : 0),
               means[2] + weight / kDraws};
    }
    using ::testing::DoubleNear;
    EXPECT_THAT(means, ElementsAre(DoubleNear(mean, 0.01), DoubleNear(share_below_a_quarter, 0.01),
                                   DoubleNear(1, 0.02)))
        << kind;
  }
}

}  // namespace
}  // namespace temper
