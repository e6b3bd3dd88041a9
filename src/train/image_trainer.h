#pragma once

#include <set>

#include "infer/image/image_model.h"
#include "train/optimizer.h"

namespace temper {

// An image and its caption, with the noise that a step is to add.
struct ImageExample {
  HostTensor patches;  // as in models/image/patches.h
  Size grid;
  EncodedPrompt prompt;
  TrainingLevel noise;
  uint64_t noise_seed = 0;
  double guidance = 1;
};

// Trains an image transformer's first adapter by flow matching. An image's loss is its weight times the mean
// squared error of the velocity, and each image counts as one target.
class ImageTrainer : public Optimizer {
 public:
  // Examples must have one of these layouts.
  ImageTrainer(Denoiser& model, const Plan& plan, const std::set<TokenLayout>& layouts,
               const OptimizerOptions& optimizer = {}, Ranks& ranks = Ranks::alone());

  // Several ranks give the same examples, and each takes its share.
  StepResult step(std::span<const ImageExample> examples, double learning_rate);
  // As LossPasses::run, but all on this rank.
  Loss run(std::span<const ImageExample> examples, Task task) const;

 private:
  double run_one(const ImageExample& example, Task task, double share) const;

  const Denoiser& model_;
  DenoiserOptions options_;
};

// The layers' projections that are adapted unless the user chooses: Z-Image's refiners are left out, as in
// ai-toolkit.
std::vector<Module> adaptable_modules(const DenoiserConfig& config);

}  // namespace temper
