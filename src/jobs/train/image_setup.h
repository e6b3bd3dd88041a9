#pragma once

#include "infer/image/image_sampler.h"
#include "jobs/train/image_cache.h"
#include "jobs/train/train_setup.h"
#include "train/image_trainer.h"

namespace temper {

// A run's images. Both lists are places among the cache's items, and `train` has each as often as it is
// repeated.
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

  const RunShape& outline() const override { return whole; }
  Adapter& starting_adapter() override { return spec.adapter.value(); }
  std::unique_ptr<Weights>& weights() override { return spec.weights; }
  Json record() const override;
  void announce() const override;
  Plan make_plan(Backend& backend) const override;
  void prepare_data(RunFolder& folder, Backend& backend) override;
  std::unique_ptr<Learner> load(Backend& backend, const Plan& plan) override;
  void write(const Path& folder, const Adapter& adapter) const override;

  const TrainOptions& options;
  ImageSource source;
  std::vector<SampleOptions> samples;
  std::string timesteps;
  std::string helper_name;  // empty for none
  LoraUpdates helper;
  std::optional<Path> adapter_source;
  ImageModelSpec spec;  // with the adapter to start from, but without the helper
  ImageData data;
  StepOrder order;
  RunShape whole;
};

// The model has the spec's adapter, which must still be there.
std::unique_ptr<Learner> make_image_learner(ImageSetup& setup, std::unique_ptr<Denoiser> model,
                                            const Plan& plan);
// Takes the same memory, for the planner.
void dry_run_image_run(const ImageSetup& setup, Denoiser& model, const Plan& plan);

}  // namespace temper
