#pragma once

#include <optional>
#include <string>

#include "formats/image/image.h"

namespace temper {

// One image to make. What is left empty has a default that depends on the model.
struct SampleOptions {
  std::string prompt;
  std::string negative_prompt;
  Size size{1024, 1024};
  std::optional<int64_t> steps;
  std::optional<double> guidance;  // as diffusers' guidance_scale for this pipeline
  uint64_t seed = 0;
  double lora_scale = 1;
};

}  // namespace temper
