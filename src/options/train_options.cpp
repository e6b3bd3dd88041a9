#include "options/train_options.h"

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "options/ai_toolkit/toolkit_job.h"
#include "options/job_file.h"

namespace temper {
namespace {

constexpr int64_t kMaxJobBytes = 256 * kKiB;

// The job sets the options, and then each flag sets its own again, in every one of the job's sets and
// samples.
void take_toolkit_job(OptionTable& table, const std::string& text, const std::string& source,
                      TrainOptions& options) {
  table.at("model").given.clear();  // it named the file
  std::set<std::string> flags;
  for (const Option& option : table) {
    if (!option.given.empty()) flags.insert(option.flag());
  }
  for (const std::string& note : read_toolkit_job(text, source, flags, options)) warn("{}", note);
  if (flags.contains("--epochs")) options.steps.reset();
  OptionTable(options).take_given(table);

  ImageTrainOptions& image = options.image;
  for (ImageSet& set : image.sets) OptionTable(set).take_given(table);
  if (flags.contains("--sample-prompt")) image.samples.clear();
  for (SampleOptions& sample : image.samples) {
    OptionTable own;
    sample.declare(own.section({""}), "sample-");
    own.take_given(table);
    image.sample_prompts.push_back(sample.prompt);
  }
}

// An ai-toolkit job's samples are there already, and keep their own seeds unless a flag changes them.
void make_samples(ImageTrainOptions& image, bool seeds_are_given) {
  const bool seeds_follow = image.samples.empty() || seeds_are_given;
  image.samples.resize(image.sample_prompts.size(), image.sample_defaults);
  for (size_t i = 0; i < image.samples.size(); ++i) {
    image.samples[i].prompt = fill_in_trigger(image.sample_prompts[i], image.trigger);
    if (seeds_follow) image.samples[i].seed = image.sample_defaults.seed + (image.walk_seed ? i : 0);
  }
}

}  // namespace

void TrainOptions::complete(OptionTable& table) {
  if (const Path file = model; is_job_file(file)) {
    const std::string job = read_file(file, kMaxJobBytes);
    if (is_toolkit_job(job, file.string())) {
      take_toolkit_job(table, job, file.string(), *this);
    } else {
      take_job(table, job, file);
    }
  }
  if (data.empty()) throw UsageError("DATA is required");
  if (target_modules == std::set<std::string>{"all-linear"}) target_modules.clear();
  image.set.folder = data;
  make_samples(image, !table.at("sample-seed").given.empty() || !table.at("walk-seed").given.empty());
}

const OptionTable& train_option_defaults() {
  static TrainOptions defaults;
  static const OptionTable table(defaults);
  return table;
}

void refuse_other_kinds(const OptionTable& table, const OptionTable& defaults, ModelKind kind,
                        const std::string& model) {
  auto usual = defaults.begin();
  for (const Option& option : table) {
    // A default or a zero, as in --dropout 0, asks for nothing.
    const Json value = option.field.get();
    if (value == (usual++)->field.get() || value == 0 || option.applies_to(kind)) continue;
    throw UsageError(fmt::format("{} is for {} models, and {} is none", option.flag(),
                                 kind == ModelKind::kText ? "image" : "language", model));
  }
}

void settle_options(TrainOptions& options, ModelKind kind) {
  if (options.image.family && kind != ModelKind::kImage)
    throw UsageError(fmt::format("an ai-toolkit job is for image models, and {} is none", options.model));
  OptionTable table(options);
  refuse_other_kinds(table, train_option_defaults(), kind, options.model);
  for (Option& option : table) {
    const std::string& value = option.declared_default(kind);
    if (!value.empty() && !table.is_decided(option)) option.set({value});
  }
}

}  // namespace temper
