#pragma once

#include "models/image/denoiser.h"
#include "models/image/lora_file.h"
#include "models/image/noise.h"
#include "models/image/pipeline.h"
#include "models/vae/vae.h"
#include "plan/planner.h"
#include "run/run_adapter.h"

namespace temper {

// Whether a MODEL argument is a pipeline, or the run of one.
bool is_image_model(const std::string& model);

// What a MODEL argument stands for, and its settings. No weights are read.
struct ImageSource {
  // `length` is --max-length.
  ImageSource(const std::string& model, ModelFiles files, std::optional<int64_t> length);

  int64_t pixels_to_a_patch() const { return vae_config.reduction() * kPatchSide; }
  // A size that is not made of patches is an Error.
  Size grid_of(Size size) const;
  // Whether the model is distilled to take few steps and no guidance.
  bool is_distilled() const;
  Path config_file() const { return pipeline.folder / "transformer" / "config.json"; }
  std::string fingerprint() const;  // of the transformer's config.json

  std::optional<Path> run;                  // if MODEL is a run
  std::shared_ptr<const RunRecord> record;  // of that run
  Pipeline pipeline;
  DenoiserConfig config;
  vae::Config vae_config;
  NoiseSchedule schedule;
  int64_t prompt_length;  // in tokens
};

// A file, a folder, or one of Hugging Face's "owner/name" and "owner/name/file".
Path find_lora(const std::string& name);

using PromptSource = std::function<EncodedPrompt(const std::string&)>;

// Gives only the shapes of these texts' encodings, for dry runs.
PromptSource blank_prompts(const ImageSource& source, std::span<const std::string> texts);
EncodedPrompt blank_prompt(const DenoiserConfig& config, int64_t tokens);

// A transformer that is not loaded yet, as ModelSpec is for a decoder.
struct ImageModelSpec {
  DenoiserConfig config;
  std::unique_ptr<Weights> weights;
  std::optional<Adapter> adapter;
  bool weights_are_mapped = false;
};

// If the source is a run, loading checks that the base is the one that it was trained on.
ImageModelSpec open_image_model(const ImageSource& source);
// Makes loading check the base of another LoRA, if that is a run's. See expect_base_of().
void expect_trained_base(const ImageSource& source, const Path& lora, ImageModelSpec& model);

// `most_tokens` bounds any one pass. `task` is Task::kEvaluate for sampling alone.
Plan plan_images(Backend& backend, const ImageModelSpec& model, Task task, int64_t most_tokens,
                 const PlanOptions& options, const std::function<void(Denoiser&, const Plan&)>& set_up);

// The spec's weights are used up.
std::unique_ptr<Denoiser> load_denoiser(Backend& backend, const ImageModelSpec& model, const Plan& plan,
                                        Task task);

}  // namespace temper
