#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fields.h"
#include "checkpoints/lora_updates.h"
#include "hub/pipelines.h"
#include "models/block.h"

namespace temper {

struct DenoiserConfig;
class DenoiserEnds;

// What a pipeline's text encoders make of a prompt, in the backend's activation type.
struct EncodedPrompt {
  HostTensor tokens;  // [tokens, width]
  HostTensor pooled;  // [1, width], for a family with CLIP
};

// Gets each prompt's number and encoding, in order.
using TakePrompt = std::function<void(size_t, EncodedPrompt)>;

// A family of image models. Each is one file in families/, and a line of image_families().
struct ImageFamily {
  // A subfolder of the pipeline. Any class will do for a tokenizer, whose files describe it.
  struct Part {
    PipelinePart part;
    std::vector<std::string> classes;
  };
  struct Sampling {
    int64_t steps = 0;
    double guidance = 0;
  };

  std::string_view name;  // in messages
  std::string_view pipeline_class, transformer_class;

  // The transformer.
  DenoiserConfig (*read_config)(const JsonFields&) = nullptr;  // a key that it does not ask for is refused
  Layer (*make_layer)(const DenoiserConfig&, int64_t index) = nullptr;  // of DenoiserBlocks
  std::shared_ptr<const DenoiserEnds> (*make_ends)(const DenoiserConfig&) = nullptr;
  int64_t token_multiple = 1;   // the image's tokens and the text's are each padded to a multiple of this
  bool channels_first = false;  // within a patch
  bool counts_text = false;  // RoPE's first axis counts the text from 1 and has the image after it; or is 0
  float velocity_sign = 1;   // the prediction is this times noise minus latents

  // Prompts: see pipeline.h.
  std::vector<Part> text_parts;  // after "tokenizer"
  void (*encode_prompts)(Backend&, const Path& pipeline, std::span<const std::string>, int64_t length,
                         const TakePrompt&, const LoraUpdates& clip) = nullptr;
  std::vector<int64_t> (*count_prompt_tokens)(const Path& pipeline, std::span<const std::string>,
                                              int64_t length) = nullptr;
  bool has_clip = false;
  int64_t most_prompt_tokens = INT64_MAX;
  int64_t distilled_prompt_tokens = 512;  // the default length for a distilled model

  // Sampling and training.
  bool (*is_distilled)(const DenoiserConfig&, const std::string& model_name) = nullptr;
  bool guided_by_second_pass = false;  // classifier-free guidance, with a negative prompt
  Sampling sampling, distilled_sampling;
  std::string_view timesteps;          // the default of --timesteps
  std::string_view helper_adapter;     // that undoes the distillation while a LoRA is trained
  std::string_view known_helper_base;  // the model that gets that adapter without being asked
  bool adapts_paired_layers = true;    // by default
  std::string_view lora_prefix;        // of the keys in a LoRA file
};

const ImageFamily& flux_family();
const ImageFamily& z_image_family();
inline std::vector<const ImageFamily*> image_families() { return {&z_image_family(), &flux_family()}; }

}  // namespace temper
