#pragma once

#include <set>

#include "infer/image/image_model.h"
#include "train/objective.h"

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

// Flow matching: an image's loss is its weight times the mean squared error of the predicted velocity. An
// item is an image. A held-out one is tried at four levels of noise, each of which counts as a target.
class FlowMatchingObjective final : public Objective {
 public:
  // Gives an item. For Task::kTrain it draws the item's noise too.
  using Examples = std::function<ImageExample(Task, int64_t item, Random&)>;

  // Every example must have one of these layouts.
  FlowMatchingObjective(const Denoiser& model, const Plan& plan, std::set<TokenLayout> layouts,
                        Examples examples = {});

  void dry_run() const override;
  Batch batch(Task task, const Items& items, Random& random) override;
  // The same for any examples, each with its own noise.
  Batch batch_of(std::vector<ImageExample> examples, Task task) const;

 private:
  double run_one(const ImageExample& example, Task task, double share) const;

  const Denoiser& model_;
  DenoiserOptions options_;
  std::set<TokenLayout> layouts_;
  Examples examples_;
};

// The layers' projections that are adapted unless the user chooses: Z-Image's refiners are left out, as in
// ai-toolkit.
std::vector<Module> adaptable_modules(const DenoiserConfig& config);

}  // namespace temper
