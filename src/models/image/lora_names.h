#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "models/image/denoiser_config.h"

// The names that LoRA files have for an image transformer's modules.
namespace temper {

// What one name stands for: modules whose B matrices lie one under the other.
struct LoraTarget {
  std::vector<Module> modules;
  bool swaps_halves = false;  // of B's rows
  bool is_alias = true;       // not diffusers' name
};

using LoraTargets = std::map<std::string, LoraTarget>;

// By diffusers' names and by those of the models' own releases, with underscores for dots, as Kohya has them.
LoraTargets lora_targets(const DenoiserConfig& config);

struct LoraKey {
  enum Part { kA, kB, kAlpha };
  enum Model { kTransformer, kClip, kOtherEncoder };

  Model model = kTransformer;
  std::string module;  // without any prefix; CLIP's start at "encoder"
  // Empty for a tensor that is no part of a plain LoRA, whose ending stays in `module`.
  std::optional<Part> part;
};

LoraKey parse_lora_key(std::string_view key);

// What such a tensor belongs to, as the end of a sentence that starts with its name.
std::string_view why_not_lora(std::string_view key);

}  // namespace temper
