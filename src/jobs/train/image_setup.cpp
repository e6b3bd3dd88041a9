#include "jobs/train/image_setup.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"
#include "jobs/tune.h"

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
      if (std::ranges::any_of(modules, [&](const Module& module) { return test(word, module.name); }))
        continue;
      if (keep)
        fail("{}: {} names no projection of the layers, such as {}", flag, to_text(word),
             modules.back().name);
      warn("{}: {} names no projection that would be adapted", flag, to_text(word));
    }
    std::erase_if(modules, [&](const Module& module) {
      return !words.empty() && std::ranges::any_of(words, [&](const std::string& word) {
                                 return test(word, module.name);
                               }) != keep;
    });
    if (modules.empty()) fail("{} leaves no projection to adapt", flag);
  };
  const Test is_part = [](const std::string& word, const std::string& path) {
    return contains("transformer." + path, word);
  };
  filter("--target-modules", options.target_modules, names_module, true);
  filter("--only-modules", options.image.only_modules, is_part, true);
  filter("--skip-modules", options.image.skip_modules, is_part, false);
  return modules;
}

Adapter existing_adapter(const TrainOptions& options, const Path& place, const DenoiserConfig& config) {
  if (options.rslora || !options.target_modules.empty() || !options.image.only_modules.empty() ||
      !options.image.skip_modules.empty())
    fail("{}: --rslora and the choice of modules cannot change an adapter that exists", place);
  LoraUpdates updates = transformer_lora(options, place, config);
  Adapter adapter = path_exists(place / kAdapterConfigFile) ? read_adapter(place) : adapter_of(updates);
  check_rank_and_alpha(options, adapter, place);
  for (const Module& module : layer_projections(config)) updates.erase(module.name);
  if (!updates.empty())
    fail("{}: this adapts {}, but only the layers' projections are trained", place, updates.begin()->first);
  if (adapter.dropout > 0) warn("{}: its lora_dropout is not applied", place);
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

RunShape image_shape(const TrainOptions& options, const ImageSource& source, const ImageData& data) {
  const StepOrder order = step_order(options, std::ssize(data.train));
  const int64_t steps = steps_of(options, order);
  int64_t most_tokens = 0;
  for (const TokenLayout& layout : data.layouts)
    most_tokens = std::max(most_tokens, count_tokens(source.config, layout));
  return {.kind = ModelKind::kImage,
          .order = order,
          .schedule = {options.learning_rate.value(), options.warmup.value(), steps, options.schedule},
          .max_length = source.prompt_length,
          .most_tokens = most_tokens,
          .eval_every = options.eval_every.value_or(ceil_div(steps, 10)),
          .held_out_items = std::ssize(data.valid),
          // An image for each rank at a time, so that none works while rank 0 is sending.
          .held_out_batch_size = options.ranks->size(),
          .layers = source.config.layers(),
          .quantize = quantization_of(options.quantize, source.record.get())};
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
      data(options, source, samples) {
  shape = image_shape(options, source, data);
  TrainOptions resolved = options;
  resolved.image.timesteps = timesteps;
  if (path_exists(options.image.helper)) resolved.image.helper = fs::absolute(options.image.helper).string();
  settle(resolved, spec.adapter.value(), adapter_source);
  if (!helper.empty()) spec.weights_are_mapped = false;  // merging makes copies
  if (options.batch_size > shape.order.batch_size())
    warn("--batch-size {} is more than the {} images of an epoch", *options.batch_size, data.train.size());
  notes = {fmt::format("An epoch has {} images, and {} are held out; timesteps are {}", data.train.size(),
                       data.valid.size(), timesteps)};
  if (options.image.rules < kImageRules)
    notes.emplace_back(
        "This run keeps the captions and images that it began with; `temper preview` shows those of a new "
        "one");
  if (!helper.empty())
    notes.push_back(fmt::format("The helper adapter {} is part of the base in training, but not in samples",
                                helper_name));
}

Json ImageSetup::own_record() const {
  Json json;
  json["base"] = {{"config_fingerprint", source.fingerprint()},
                  {"helper", helper_name.empty() ? Json() : Json(helper_name)},
                  {"helper_fingerprint",
                   helper.empty() ? "" : FingerprintedWeights::fingerprint(adapter_of(helper).tensors)}};
  json["data"] = {
      {"file", fs::absolute(options.data).string()},
      {"valid_file", as_number(options.valid) ? Json() : Json(fs::absolute(options.valid).string())},
      {"image_rules", options.image.rules},
      {"rows_trained", data.train.size()},
      {"rows_held_out", data.valid.size()},
      {"fingerprint", data.fingerprint(data.train)},
      {"valid_fingerprint", data.fingerprint(data.valid)}};
  return json;
}

Plan ImageSetup::make_plan(Backend& backend, const PlanOptions& wanted) const {
  return plan_images(
      backend, spec, Task::kTrain, shape.most_tokens, wanted,
      [&](Denoiser& model, const Plan& plan) { parts_on(model, plan).make_trainer(plan, *options.ranks); });
}

RunParts ImageSetup::load(Backend& backend, const Plan& plan, RunFolder* folder) && {
  if (folder != nullptr) data.cache.fill(folder->cache(), backend, options.plan);
  const FingerprintedWeights& weights = fingerprinted(spec.weights);
  if (!helper.empty()) spec.weights = merged_weights(std::move(spec.weights), helper);
  const std::shared_ptr<Denoiser> model = load_denoiser(backend, spec, plan, Task::kTrain);
  RunParts parts = parts_on(*model, plan);
  spec.adapter.reset();
  parts.model = model;
  parts.weights_fingerprint = weights.fingerprint();
  return parts;
}

std::unique_ptr<TrainSetup> set_up_images(const TrainOptions& options) {
  return std::make_unique<ImageSetup>(options);
}

}  // namespace temper
