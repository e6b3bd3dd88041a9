#include <cmath>
#include <numeric>

#include "base/error.h"
#include "diffusion/lora_file.h"
#include "diffusion/noise.h"
#include "train/small_model.h"

namespace temper {
namespace {

constexpr DenoiserConfig kNarrowFlux{.family = ImageFamily::kFlux,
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
  LoraUpdates read(const TensorMap& tensors) const {
    write_safetensors(file, tensors);
    return read_lora(file, kNarrowFlux);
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
  EXPECT_THAT(error_with(module + ".lora_down.weight", counting(2, 8)), HasSubstr("two names"));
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
