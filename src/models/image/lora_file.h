#pragma once

#include <map>
#include <memory>

#include "checkpoints/adapter.h"
#include "checkpoints/merged_tensor.h"
#include "checkpoints/weights.h"
#include "models/image/denoiser_config.h"

// Image models' LoRAs, as other programs save and load them.
namespace temper {

struct LoraUpdate {
  LoraPair pair;
  float scale = 1;
};

// By module. A module's updates add up, and may have any ranks.
using LoraUpdates = std::multimap<std::string, LoraUpdate>;

// What becomes of a file's LoRAs for the text encoders. One that is neither taken nor skipped is an Error.
struct TextLoras {
  bool skip = false;
  LoraUpdates* clip = nullptr;  // takes CLIP's, by their paths from "encoder" on, with underscores for dots
};

// `place` is a file of diffusers, ai-toolkit, ComfyUI, Kohya, LyCORIS or XLabs, a folder that holds
// kLoraFile, or a folder of PEFT's. A tensor that fits no module is an Error.
LoraUpdates read_lora(const Path& place, const DenoiserConfig& config, const TextLoras& text = {});

LoraUpdates updates_of(const Adapter& adapter, const DenoiserConfig& config);
void add_updates(LoraUpdates& all, const LoraUpdates& more, double strength);

// The same sum as an adapter with one rank, and an alpha equal to it.
Adapter adapter_of(const LoraUpdates& updates);

// For diffusers and ComfyUI: in f16, with the scale folded into B.
void write_lora(const Path& file, const Adapter& adapter, const DenoiserConfig& config);

// A module's weight plus its updates, of which there must be some, and of its shape.
HostTensor with_updates(const HostTensor& weight, const LoraUpdates& updates, const std::string& module,
                        DType type);

// The base's weights plus the updates, in the base's types.
std::unique_ptr<Weights> merged_weights(std::unique_ptr<Weights> base, const LoraUpdates& updates);

}  // namespace temper
