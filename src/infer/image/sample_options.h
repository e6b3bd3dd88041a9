#pragma once

#include <optional>
#include <string>

#include "base/option.h"
#include "formats/image/image.h"

namespace temper {

constexpr int64_t kMaxSampleSteps = 1000;
constexpr double kMaxGuidance = 100;

// One image to make. What is left empty has a default that depends on the model.
struct SampleOptions {
  std::string prompt;
  std::string negative_prompt;
  Size size{1024, 1024};
  std::optional<int64_t> steps;
  std::optional<double> guidance;  // as diffusers' guidance_scale for this pipeline
  uint64_t seed = 0;
  double lora_scale = 1;

  // `prefix` tells a training run's samples from its own steps and seed.
  void declare(const OptionTable::Section& add, const std::string& prefix) {
    add(prefix + "size", OptionField::size(size.width, size.height), "In pixels; one number gives a square",
        {.range = {kMinImageSide, kMaxImageSide}});
    add(prefix + "steps", steps, "Denoising steps", {.range = {1, kMaxSampleSteps}, .usual = "the model's"});
    add(prefix + "guidance", guidance, "As diffusers' guidance_scale",
        {.range = {0, kMaxGuidance}, .usual = "the model's"});
    add("negative-prompt", negative_prompt, "What guidance steers away from", {.may_be_empty = true});
    add(prefix + "seed", seed, "For the noise", {.range = {0, kMaxSeed}});
  }
};

}  // namespace temper
