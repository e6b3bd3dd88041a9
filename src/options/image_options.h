#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "data/images/image_folder.h"
#include "infer/image/sample_options.h"
#include "models/image/pipeline.h"

namespace temper {

constexpr double kMaxEmaDecay = 0.999999;

// What `temper train` takes only for image models.
struct ImageTrainOptions {
  ImageSet set;                // its folder is TrainOptions::data
  std::vector<ImageSet> sets;  // instead, where an ai-toolkit job has several
  std::string trigger;
  std::string timesteps;  // empty for the model's usual
  std::string helper;
  bool skip_text_lora = false;  // of the adapter to start from, and of the helper
  std::set<std::string> only_modules, skip_modules;
  double ema_decay = 0;
  double guidance = 1;

  std::vector<std::string> sample_prompts;
  int64_t sample_every = 0;
  bool skip_first_sample = false;
  SampleOptions sample_defaults;
  bool walk_seed = false;

  // No flag sets these.
  std::vector<SampleOptions> samples;        // one for each prompt
  int64_t sample_from = 0;                   // the step before which `sample_every` makes no samples
  std::optional<const ImageFamily*> family;  // what an ai-toolkit job says that the model is
  int64_t rules = kImageRules;               // those of the run that is resumed

  // The options that decide what the images and captions are, which `preview` takes too.
  void declare_reading(OptionTable& table) {
    set.declare(table);
    table.section({"Images and captions", ModelKind::kImage})(
        "trigger", trigger, "A word for [trigger], and for the start of captions that lack it",
        {.shown = Shown::kFirst, .label = "Trigger word"});
  }

  void declare(OptionTable& table) {
    declare_reading(table);
    const auto add = table.section({"Image training", ModelKind::kImage});
    add("timesteps", timesteps, "How noise levels are drawn and weighed",
        {.choices = {"sigmoid", "linear", "shift", "weighted"}, .usual = "the model's"});
    add("helper-adapter", helper, "A LoRA that is part of the base in training, but not in samples",
        {.placeholder = "PATH|ID", .path = PathRole::kPathOrId, .recorded = Recorded::kNoted});
    add("skip-text-lora", skip_text_lora, "Leave out what a LoRA has for the text encoders",
        {.recorded = Recorded::kNoted, .label = "Skip text LoRA"});
    add("only-modules", only_modules, "Adapt only modules whose path contains one of these");
    add("skip-modules", skip_modules, "Adapt no module whose path contains one of these");
    add("ema", ema_decay, "Sample and save a moving average of the adapter, with this decay; 0 for none",
        {.range = {0, kMaxEmaDecay}, .label = "EMA decay"});
    add("train-guidance", guidance, "What FLUX.1 dev is told in training", {.range = {0, kMaxGuidance}});

    const auto add_sample = table.section({"Samples", ModelKind::kImage, Recorded::kNoted});
    add_sample("sample-prompt", sample_prompts, "Make an image of this as training goes",
               {.shown = Shown::kFirst, .label = "Sample prompts"});
    table.declare_needing("sample-prompt", [&] {
      add_sample("sample-every", sample_every,
                 "Steps between samples, beside the first and the last; 0 for only those");
      add_sample("skip-first-sample", skip_first_sample, "Make no samples before the first step");
      sample_defaults.declare(add_sample, "sample-");
      add_sample("walk-seed", walk_seed, "Add one to the samples' seed for each prompt");
    });
  }
};

}  // namespace temper
