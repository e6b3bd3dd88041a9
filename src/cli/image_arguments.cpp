// Each option here changes every set or sample that there is, so that it can also override an ai-toolkit job.

#include "cli/image_arguments.h"

#include "base/error.h"

namespace temper::cli {
namespace {

constexpr const char* kImageGroup = "Image models";
constexpr const char* kSampleGroup = "Image models' samples";

// Puts the options that are added in its scope under one heading of the help.
class HelpGroup {
 public:
  HelpGroup(CLI::App* app, const char* name) : app_(app), before_(app->option_defaults()->get_group()) {
    app_->option_defaults()->group(name);
  }
  ~HelpGroup() { app_->option_defaults()->group(before_); }  // NOLINT(bugprone-exception-escape)
  HelpGroup(const HelpGroup&) = delete;
  HelpGroup& operator=(const HelpGroup&) = delete;

 private:
  CLI::App* app_;
  std::string before_;
};

// A function that sets one field of `first` and of each of `others`.
template <class Struct, class Field>
struct EveryField {
  Struct& first;
  std::vector<Struct>& others;
  Field Struct::* field;

  template <class Value>
  void operator()(const Value& value) const {
    first.*field = value;
    for (Struct& other : others) other.*field = value;
  }
};

template <class Field>
EveryField<ImageSet, Field> every(ImageTrainOptions& o, Field ImageSet::* field) {
  return {o.set, o.sets, field};
}

template <class Field>
EveryField<SampleOptions, Field> every(ImageTrainOptions& o, Field SampleOptions::* field) {
  return {o.sample_defaults, o.samples, field};
}

void add_switch(CLI::App* app, const char* name, const std::function<void(bool)>& set, const char* help) {
  app->add_flag_function(name, [set](int64_t count) { set(count > 0); }, help);
}

void add_names(CLI::App* app, const char* name, std::set<std::string>& names, const char* help) {
  app->add_option_function<std::string>(
         name, [&names](const std::string& text) { names = names_in(text); }, help)
      ->check([](const std::string& text) { return names_in(text).contains("") ? "a name is empty" : ""; })
      ->type_name("TEXT,...");
}

std::vector<int64_t> parse_sides(const char* option, const std::string& text, char separator) {
  std::vector<int64_t> sides;
  for (std::string part : CLI::detail::split(text, separator)) {
    const std::string problem = between(kMinImageSide, kMaxImageSide, true)(CLI::detail::trim(part));
    if (!problem.empty()) throw CLI::ValidationError(option, problem);
    sides.push_back(std::stoll(part));
  }
  return sides;
}

void give_seeds(ImageTrainOptions& o) {
  for (size_t i = 0; i < o.samples.size(); ++i)
    o.samples[i].seed = o.sample_defaults.seed + (o.walk_seed ? i : 0);
}

void add_samples(CLI::App* app, ImageTrainOptions& o) {
  const HelpGroup group(app, kSampleGroup);
  // Not a vector's option, which would take "[trigger]" for a list.
  const CLI::callback_t set_prompts = [&o](const CLI::results_t& prompts) {
    o.samples.assign(prompts.size(), o.sample_defaults);
    for (size_t i = 0; i < prompts.size(); ++i) o.samples[i].prompt = prompts[i];
    give_seeds(o);
    return true;
  };
  app->add_option("--sample-prompt", set_prompts,
                  "Make an image of this as training goes; may be given several times")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->check(not_empty)
      ->type_name("TEXT");
  add_count(app, "--sample-every", o.sample_every, 0, kMaxCount,
            "Steps between samples (default: 0, for only before the first and after the last)");
  app->add_flag("--skip-first-sample", o.skip_first_sample, "Make none before the first step");
  add_size(app, "--sample-size", every(o, &SampleOptions::size), "In pixels (default: 1024x1024)");
  add_number<int64_t>(app, "--sample-steps", every(o, &SampleOptions::steps), 1, kMaxSampleSteps,
                      "Denoising steps (default: the model's usual)");
  add_number<double>(app, "--sample-guidance", every(o, &SampleOptions::guidance), 0, kMaxGuidance,
                     "As diffusers' guidance_scale (default: the model's usual)");
  const auto set_seed = [&o](int64_t seed) {
    o.sample_defaults.seed = seed;
    give_seeds(o);
  };
  add_number<int64_t>(app, "--sample-seed", set_seed, 0, 0x1p53, "For the samples' noise (default: 0)");
  const auto set_walk = [&o](bool walk) {
    o.walk_seed = walk;
    give_seeds(o);
  };
  add_switch(app, "--walk-seed", set_walk, "Add one to that seed for each prompt");
  app->add_option_function<std::string>("--negative-prompt", every(o, &SampleOptions::negative_prompt),
                                        "What guidance steers away from");
}

std::string first_given_in(const CLI::App& command, const char* group) {
  for (const CLI::Option* option : command.get_options()) {
    if (option->get_group() == group && option->count() > 0) return option->get_name();
  }
  return "";
}

}  // namespace

CLI::Option* add_size(CLI::App* app, const char* name, const std::function<void(Size)>& set,
                      const char* help) {
  const auto parse = [=](const std::string& text) {
    const std::vector<int64_t> sides = parse_sides(name, CLI::detail::to_lower(text), 'x');
    if (sides.size() > 2 || text.ends_with('x') || text.ends_with('X'))
      throw CLI::ValidationError(name, "wanted a size such as 1024x768, got '" + text + "'");
    set({sides.front(), sides.back()});
  };
  return app->add_option_function<std::string>(name, parse, help)->type_name("WxH");
}

void add_image_reading(CLI::App* app, ImageTrainOptions& o) {
  const HelpGroup group(app, kImageGroup);
  const auto set_resolutions = [&o](const std::string& text) {
    every(o, &ImageSet::resolutions)(parse_sides("--resolution", text, ','));
  };
  app->add_option_function<std::string>("--resolution", set_resolutions,
                                        "Train each image at about N x N pixels, for each N (default: 1024)")
      ->type_name("N,...");
  app->add_option("--trigger", o.trigger, "A word for [trigger], and for the start of captions that lack it")
      ->check(not_empty);
  app->add_option_function<std::string>("--default-caption", every(o, &ImageSet::default_caption),
                                        "For images that have none");
  app->add_option_function<std::string>("--caption-ext", every(o, &ImageSet::caption_extension),
                                        "The caption files' extension (default: txt)")
      ->check(not_empty);
  app->add_option_function<std::string>(
         "--caption-column", every(o, &ImageSet::caption_column),
         "The captions' column in metadata.jsonl (default: text, caption or prompt)")
      ->check(not_empty);
  add_switch(
      app, "--no-folder-names", [&o](bool off) { every(o, &ImageSet::folder_names)(!off); },
      "Take no repeats or captions from folders such as 10_name");
  add_number<double>(app, "--caption-dropout", every(o, &ImageSet::caption_dropout), 0, 1,
                     "How often a caption is left out, but for the trigger word (default: 0.05)");
  add_number<int64_t>(app, "--repeats", every(o, &ImageSet::repeats), 1, kMaxRepeats,
                      "Times that an epoch has each image (default: 1)");
  add_switch(app, "--flip-x", every(o, &ImageSet::flip_x), "Also train on mirror images");
  add_switch(app, "--flip-y", every(o, &ImageSet::flip_y), "Also train on images mirrored top to bottom");
}

void add_image_training(CLI::App* app, ImageTrainOptions& o) {
  add_image_reading(app, o);
  const HelpGroup group(app, kImageGroup);
  app->add_option("--timesteps", o.timesteps, "How noise levels are drawn (default: the model's usual)")
      ->check(CLI::IsMember({"sigmoid", "linear", "shift", "weighted"}));
  app->add_option("--helper-adapter", o.helper,
                  "A LoRA that is part of the base in training, but not in samples")
      ->check(not_empty)
      ->type_name("PATH|ID");
  app->add_flag("--skip-text-lora", o.skip_text_lora, "Leave out what a LoRA has for the text encoders");
  add_names(app, "--only-modules", o.only_modules, "Adapt only modules whose path contains one of these");
  add_names(app, "--skip-modules", o.skip_modules, "Adapt none whose path contains one of these");
  add_real(app, "--ema", o.ema_decay, 0, kMaxEmaDecay,
           "Sample and save a moving average of the adapter, with this decay (default: 0, for none)");
  add_real(app, "--train-guidance", o.guidance, 0, kMaxGuidance,
           "What FLUX.1 dev is told in training (default: 1)");
  add_samples(app, o);
}

std::string first_image_option(const CLI::App& command) {
  const std::string name = first_given_in(command, kImageGroup);
  return name.empty() ? first_given_in(command, kSampleGroup) : name;
}

void complete_image_training(const CLI::App& command, ImageTrainOptions& options) {
  if (options.first_given.empty()) options.first_given = first_image_option(command);
  if (const std::string name = first_given_in(command, kSampleGroup);
      !name.empty() && options.samples.empty())
    throw UsageError(name + " needs a --sample-prompt");
  for (SampleOptions& sample : options.samples)
    sample.prompt = fill_in_trigger(sample.prompt, options.trigger);
}

}  // namespace temper::cli
