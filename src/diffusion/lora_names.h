#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "diffusion/denoiser_config.h"

// The names that LoRA files have for an image transformer's modules.
namespace temper {

// What one name stands for: modules whose B matrices lie one under the other.
struct LoraTarget {
  std::vector<Module> modules;
  bool swaps_halves = false;  // of B's rows
};

// By diffusers' names and by those of the models' own releases, with underscores for dots, as Kohya has them.
std::map<std::string, LoraTarget> lora_targets(const DenoiserConfig& config);

struct LoraKey {
  enum Part { kA, kB, kAlpha };

  std::string module;  // without any prefix
  Part part = kA;

  std::string target() const;  // as in lora_targets
};

// Empty for a tensor that is no part of a plain LoRA.
std::optional<LoraKey> parse_lora_key(std::string_view key);

bool is_for_text_encoder(std::string_view key);

}  // namespace temper
