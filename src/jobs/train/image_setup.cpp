#include "jobs/train/image_setup.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/digest.h"
#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "jobs/train/resuming.h"
#include "jobs/tune.h"
#include "quant/type_choices.h"

namespace temper {
namespace {


LoraUpdates transformer_lora(const TrainOptions& options, const Path& place, const DenoiserConfig& config) {
  return read_lora(place, config, {.skip = options.image.skip_text_lora || options.image.rules == 1});
}

std::string helper_of(const TrainOptions& options, const ImageSource& source) {
  const std::string& given = options.image.helper;
  const ImageFamily& family = *source.config.family;
  if (!given.empty() && given != "none") return given;
  if (given.empty() && source.pipeline.known_as() == family.known_helper_base)
    return std::string(family.helper_adapter);
  if (given.empty() && source.is_distilled() && options.image.rules > 1) {
    fail(
        "{} is distilled, which training undoes: give --helper-adapter {}, or --helper-adapter none to train "
        "it anyway",
        options.model, family.helper_adapter);
  }
  return "";
}

// ai-toolkit's lists are of parts of "transformer." and the path.
std::vector<Module> chosen_modules(const TrainOptions& options, const DenoiserConfig& config) {
  std::vector<Module> modules =
      options.target_modules.empty() ? adaptable_modules(config) : layer_projections(config);
  using Test = bool (*)(const std::string&, const std::string&);
  const auto filter = [&](const char* flag, const std::set<std::string>& words, Test test, bool keep) {
    for (const std::string& word : words) {
      if (std::any_of(modules.begin(), modules.end(),
                      [&](const Module& module) { return test(word, module.name); }))
        continue;
      if (keep)
        fail("{}: {} names no projection of the layers, such as {}", flag, to_text(word),
             modules.back().name);
      warn("{}: {} names no projection that would be adapted", flag, to_text(word));
    }
    std::erase_if(modules, [&](const Module& module) {
      return !words.empty() && std::any_of(words.begin(), words.end(), [&](const std::string& word) {
                                 return test(word, module.name);
                               }) != keep;
    });
    if (modules.empty()) fail("{} leaves no projection to adapt", flag);
  };
  const Test is_part = [](const std::string& word, const std::string& path) {
    return ("transformer." + path).find(word) != std::string::npos;
  };
  filter("--target-modules", options.target_modules, names_module, true);
  filter("--only-modules", options.image.only_modules, is_part, true);
  filter("--skip-modules", options.image.skip_modules, is_part, false);
  return modules;
}

Adapter existing_adapter(const TrainOptions& options, const Path& place, const DenoiserConfig& config) {
  if (options.rslora || !options.target_modules.empty() || !options.image.only_modules.empty() ||
      !options.image.skip_modules.empty())
    fail("{}: --rslora and the choice of modules cannot change an adapter that exists", place.string());
  LoraUpdates updates = transformer_lora(options, place, config);
  std::error_code absent;
  Adapter adapter =
      std::filesystem::exists(place / kAdapterConfigFile, absent) ? read_adapter(place) : adapter_of(updates);
  check_rank_and_alpha(options, adapter, place);
  for (const Module& module : layer_projections(config)) updates.erase(module.name);
  if (!updates.empty())
    fail("{}: this adapts {}, but only the layers' projections are trained", place.string(),
         updates.begin()->first);
  if (adapter.dropout > 0) warn("{}: its lora_dropout is not applied", place.string());
  adapter.dropout = 0;
  return adapter;
}

ImageModelSpec image_spec_of(const TrainOptions& options, const ImageSource& source,
                             const std::optional<Path>& adapter_source) {
  if (options.image.family.value_or(source.config.family) != source.config.family)
    fail("{} is {}, which is not the job's arch", options.model, source.config.family->name);
  // A dry run downloads no weights.
  ImageModelSpec model = options.dry_run && !source.pipeline.revision.empty()
                             ? ImageModelSpec{source.config, random_weights(0), std::nullopt, true}
                             : open_image_model(source);
  const int64_t rank = options.rank.value_or(kDefaultRank);
  Adapter& adapter =
      model.adapter.emplace(adapter_source ? existing_adapter(options, *adapter_source, source.config)
                                           : new_adapter(chosen_modules(options, source.config), rank,
                                                         options.alpha.value_or(rank), options.seed));
  adapter.rank_stabilised |= options.rslora;
  if (adapter_source && !source.run) expect_trained_base(source, *adapter_source, model);
  adapter.base_model = source.pipeline.name;
  adapter.base_revision = source.pipeline.revision;
  adapter.for_images = true;
  return model;
}

std::optional<Path> starting_lora(const TrainOptions& options, const ImageSource& source) {
  if (options.adapter.empty()) return source.run;
  if (source.run) fail("{} has an adapter already: give --adapter together with a base model", options.model);
  return find_lora(adapter_meant_by(options.adapter).string());
}

std::string fingerprint_of(const LoraUpdates& updates) {
  return updates.empty() ? "" : FingerprintedWeights::fingerprint(adapter_of(updates).tensors);
}

TrainSetup::RunShape image_outline(const TrainOptions& options, const ImageSource& source,
                                   const ImageData& data, const StepOrder& order) {
  const int64_t steps = options.steps.value_or(options.epochs.value_or(0) * order.steps_per_epoch());
  int64_t most_tokens = 0;
  for (const TokenLayout& layout : data.layouts)
    most_tokens = std::max(most_tokens, count_tokens(source.config, layout));
  return {.schedule = {options.learning_rate.value(), options.warmup.value(), steps, options.schedule},
          .batch_size = order.batch_size(),
          .max_length = source.prompt_length,
          .most_tokens = most_tokens,
          .eval_every = options.eval_every.value_or(ceil_div(steps, 10)),
          .layers = source.config.layers(),
          .quantize = quantization_of(options.quantize, source.record.get()),
          .shows_seconds = true};
}

}  // namespace

ImageSetup::ImageSetup(const TrainOptions& given)
    : options(given),
      source(options.model, options.dry_run ? ModelFiles::kTokenizer : ModelFiles::kAll, options.max_length),
      samples(resolve_samples(source, options.image.samples)),
      timesteps(!options.image.timesteps.empty() ? options.image.timesteps
                                                 : std::string(source.config.family->timesteps)),
      helper_name(helper_of(options, source)),
      helper(helper_name.empty() ? LoraUpdates()
                                 : transformer_lora(options, find_lora(helper_name), source.config)),
      adapter_source(starting_lora(options, source)),
      spec(image_spec_of(options, source, adapter_source)),
      data(options, source, samples),
      order(std::ssize(data.train), std::min<int64_t>(options.batch_size.value(), std::ssize(data.train)),
            options.shuffle ? std::optional(options.seed) : std::nullopt),
      whole(image_outline(options, source, data, order)) {
  if (!helper.empty()) spec.weights_are_mapped = false;  // merging makes copies
  if (data.valid.empty() && options.eval_every > 0 && !options.from_record)
    warn("--eval-every does nothing: no images are held out");
  if (options.batch_size > order.batch_size())
    warn("--batch-size {} is more than the {} images of an epoch", *options.batch_size, data.train.size());
}

Json ImageSetup::record() const {
  const Adapter& adapter = spec.adapter.value();
  TrainOptions resolved = resolved_options(options, whole, adapter, adapter_source);
  resolved.image.timesteps = timesteps;
  if (std::error_code absent; std::filesystem::exists(options.image.helper, absent))
    resolved.image.helper = std::filesystem::absolute(options.image.helper).string();
  Json json;
  json["base"] = {{"model", source.pipeline.name},
                  {"revision", source.pipeline.revision.empty() ? Json() : Json(source.pipeline.revision)},
                  {"config_fingerprint", source.fingerprint()},
                  {"adapter_fingerprint", adapter_fingerprint(adapter_source, adapter, options.output)},
                  {"helper", helper_name.empty() ? Json() : Json(helper_name)},
                  {"helper_fingerprint", fingerprint_of(helper)}};
  json["data"] = {
      {"file", std::filesystem::absolute(options.data).string()},
      {"valid_file",
       as_number(options.valid) ? Json() : Json(std::filesystem::absolute(options.valid).string())},
      {"image_rules", options.image.rules},
      {"rows_trained", data.train.size()},
      {"rows_held_out", data.valid.size()},
      {"fingerprint", data.fingerprint(data.train)},
      {"valid_fingerprint", data.fingerprint(data.valid)}};
  return new_record(resolved, ModelKind::kImage, json);
}

void ImageSetup::announce() const {
  int64_t parameters = 0;
  for (const auto& [key, tensor] : spec.adapter.value().tensors) parameters += tensor.count();
  inform("An epoch has {} images, and {} are held out; timesteps are {}", data.train.size(),
         data.valid.size(), timesteps);
  if (options.image.rules < kImageRules)
    inform(
        "This run keeps the captions and images that it began with; `temper preview` shows those of a new "
        "one");
  if (!helper.empty())
    inform("The helper adapter {} is part of the base in training, but not in samples", helper_name);
  announce_steps(whole, parameters, order.steps_per_epoch(), "image");
}

Plan ImageSetup::make_plan(Backend& backend) const {
  PlanOptions wanted = options.plan;
  wanted.quantize = whole.quantize;
  return plan_images(backend, spec, Task::kTrain, whole.most_tokens, wanted,
                     [&](Denoiser& model, const Plan& plan) { dry_run_image_run(*this, model, plan); });
}

void ImageSetup::prepare_data(RunFolder& folder, Backend& backend) {
  data.cache.fill(folder.cache(), backend, options.plan);
}

std::unique_ptr<Learner> ImageSetup::load(Backend& backend, const Plan& plan) {
  if (!helper.empty()) spec.weights = merged_weights(std::move(spec.weights), helper);
  auto learner = make_image_learner(*this, load_denoiser(backend, spec, plan, Task::kTrain), plan);
  spec.adapter.reset();
  return learner;
}

void ImageSetup::write(const Path& folder, const Adapter& adapter) const {
  write_adapter(folder, adapter);
  write_lora(folder / kLoraFile, adapter, source.config);
}

std::unique_ptr<TrainSetup> set_up_images(const TrainOptions& options) {
  return std::make_unique<ImageSetup>(options);
}

}  // namespace temper
