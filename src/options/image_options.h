#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "data/images/image_folder.h"
#include "infer/image/sample_options.h"
#include "models/image/pipeline.h"

namespace temper {

// Limits of the flags and of an ai-toolkit job's keys.
constexpr int64_t kMinImageSide = 16;
constexpr int64_t kMaxImageSide = 4096;
constexpr int64_t kMaxRepeats = 10000;
constexpr int64_t kMaxSampleSteps = 1000;
constexpr double kMaxGuidance = 100;
constexpr double kMaxEmaDecay = 0.999999;

// What `temper train` takes only for image models, as docs/images.md describes it.
struct ImageTrainOptions {
  ImageSet set;                // its folder is TrainOptions::data
  std::vector<ImageSet> sets;  // instead, where an ai-toolkit job has several
  std::string trigger;
  std::string timesteps;        // "sigmoid", "linear", "shift" or "weighted"; empty for the model's usual
  std::string helper;           // a LoRA that is part of the base in training, but not for samples
  bool skip_text_lora = false;  // of the adapter to start from, and of the helper
  int64_t rules = kImageRules;  // those of the run that is resumed
  std::set<std::string> only_modules;  // a module is adapted only if its path contains one of these
  std::set<std::string> skip_modules;  // or none of these
  double ema_decay = 0;                // 0 for no average
  double guidance = 1;                 // what FLUX.1 dev is told in training

  int64_t sample_every = 0;  // 0 for only before the first step and after the last
  int64_t sample_from = 0;   // the step before which `sample_every` makes none
  bool skip_first_sample = false;
  std::vector<SampleOptions> samples;
  SampleOptions sample_defaults;  // what `samples` were made from, with the next
  bool walk_seed = false;

  std::optional<ImageFamily> family;  // what an ai-toolkit job says that the model is
  // The name of an option among these that the user gave, for a language model to refuse.
  std::string first_given;
};

}  // namespace temper
