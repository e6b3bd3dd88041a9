#pragma once

#include "checkpoints/lora_updates.h"
#include "models/image/denoiser_config.h"

// Image models' LoRAs, as other programs save and load them.
namespace temper {

// What becomes of a file's LoRAs for the text encoders. One that is neither taken nor skipped is an Error.
struct TextLoras {
  bool skip = false;
  LoraUpdates* clip = nullptr;  // takes CLIP's, by their paths from "encoder" on, with underscores for dots
};

// `place` is a file of diffusers, ai-toolkit, ComfyUI, Kohya, LyCORIS or XLabs, a folder that holds
// kLoraFile, or a folder of PEFT's. A tensor that fits no module is an Error.
LoraUpdates read_lora(const Path& place, const DenoiserConfig& config, const TextLoras& text = {});

LoraUpdates updates_of(const Adapter& adapter, const DenoiserConfig& config);

// For diffusers and ComfyUI: in f16, with the scale folded into B.
void write_lora(const Path& file, const Adapter& adapter, const DenoiserConfig& config);

}  // namespace temper
