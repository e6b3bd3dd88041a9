#pragma once

#include "infer/image/image_sampler.h"
#include "jobs/train/image_cache.h"
#include "jobs/train/train_setup.h"
#include "train/objectives/flow_matching.h"

namespace temper {

// A run's images. `train` and `valid` hold indices of the cache's items, and `train` has each as often as it
// is repeated.
struct ImageData {
  ImageData(const TrainOptions& options, const ImageSource& source, std::span<const SampleOptions> samples);

  std::string fingerprint(const std::vector<size_t>& list) const;

  std::vector<size_t> train;
  std::vector<size_t> valid;
  ImageCache cache;
  PromptSource blank;
  std::set<TokenLayout> layouts;
};

// The members are in the order of their cost, so that most mistakes show early.
struct ImageSetup final : TrainSetup {
  explicit ImageSetup(const TrainOptions& given);

  Plan make_plan(Backend& backend, const PlanOptions& wanted) const override;
  RunParts load(Backend& backend, const Plan& plan, RunFolder* folder) && override;
  // The planner's dry runs and the real run build the same parts. The spec must still have its adapter.
  RunParts parts_on(Denoiser& model, const Plan& plan) const;
  Json own_record() const override;

  const TrainOptions& options;
  ImageSource source;
  std::vector<SampleOptions> samples;
  std::string timesteps;
  std::string helper_name;  // empty for none
  LoraUpdates helper;
  std::optional<Path> adapter_source;
  ImageModelSpec spec;  // with the adapter to start from, but without the helper
  ImageData data;
};

}  // namespace temper
