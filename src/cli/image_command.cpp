#include <unistd.h>

#include <cmath>
#include <random>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/json.h"
#include "base/log.h"
#include "cli/commands.h"
#include "data/images/image_folder.h"
#include "infer/image/image_sampler.h"
#include "jobs/tune.h"
#include "run/run_record.h"

namespace temper::cli {
namespace {

struct ImageOptions {
  ModelOptions model;
  std::vector<std::string> adapters;
  std::string output;
  SampleOptions sample{.seed = std::random_device()()};
  int64_t count = 1;
  std::optional<int64_t> max_length;
  bool overwrite = false;
  bool skip_text_lora = false;

  void declare(OptionTable& table) {
    const auto add = table.section({"Making images"});
    add("prompt", sample.prompt, "What the image is to show",
        {.letter = 'p', .required = true, .may_be_empty = true});
    add("output", output, "The file to write",
        {.letter = 'o', .placeholder = "PNG", .path = PathRole::kPath, .required = true});
    add("overwrite", overwrite, "Replace the file that is there");
    add("adapter", adapters, "A LoRA's file, folder or id, to apply to MODEL",
        {.placeholder = "LORA[:STRENGTH]"});
    add("skip-text-lora", skip_text_lora, "Leave out what a LoRA has for the text encoders");
    sample.declare(add, "");
    table.at("seed").usual = "a new one each time";
    add("count", count, "Images to make, with seeds in a row and _1, _2 and so on in their names",
        {.range = {1, 10000}});
    add("max-length", max_length, "Tokens of the prompt",
        {.range = {2, 2048}, .usual = "512; for FLUX.1 schnell, 256"});
    model.declare_base(table);
  }
};

struct LoraChoice {
  std::string name;  // as find_lora takes it
  double strength = 1;
};

LoraChoice lora_choice(const std::string& text) {
  const size_t colon = text.rfind(':');
  const auto strength = colon < text.size() - 1 ? as_number(text.substr(colon + 1)) : std::nullopt;
  if (!strength) return {adapter_meant_by(text).string()};
  if (!(std::abs(*strength) <= 100))
    throw UsageError(fmt::format("--adapter {}: a strength is from -100 to 100", text));
  return {adapter_meant_by(text.substr(0, colon)).string(), *strength};
}

// Checked before the model loads, since an image can take minutes.
std::vector<Path> image_files(const ImageOptions& options) {
  const Path given = options.output;
  if (given.extension() != ".png" && given.extension() != ".PNG")
    throw UsageError(
        fmt::format("--output {}: images are PNG files, so the name must end in .png", options.output));
  std::vector<Path> files(options.count, given);
  for (int64_t i = 0; i < options.count; ++i) {
    if (options.count > 1)
      files[i].replace_filename(fmt::format("{}_{}{}", given.stem(), i + 1, given.extension()));
    if (!options.overwrite && fs::exists(files[i]))
      fail("{}: this exists; choose another name, or give --overwrite", files[i]);
  }
  const Path folder = fs::absolute(given).parent_path();
  make_folders(folder);
  if (access(folder.c_str(), W_OK | X_OK) != 0) fail("{}: cannot write in this folder", folder);
  return files;
}

// The run's own LoRA, if MODEL is a run, and then those of --adapter.
std::vector<LoraChoice> loras_for(const ImageOptions& options, const ImageSource& source) {
  std::vector<LoraChoice> loras;
  if (source.run) loras.push_back({source.run->string()});
  std::ranges::transform(options.adapters, std::back_inserter(loras), lora_choice);
  return loras;
}

std::vector<SampleOptions> samples_for(const ImageOptions& options, const ImageSource& source) {
  SampleOptions sample = options.sample;
  if (source.record && !source.record->options.trigger.empty())
    sample.prompt = fill_in_trigger(sample.prompt, source.record->options.trigger);
  std::vector<SampleOptions> samples(options.count, sample);
  for (size_t i = 0; i < samples.size(); ++i) samples[i].seed += i;
  return resolve_samples(source, std::move(samples));
}

// The transformer, with the sum of the LoRAs as its adapter. Their parts for CLIP go to `clip_updates`.
ImageModelSpec open_with_loras(const ImageSource& source, const std::vector<LoraChoice>& loras,
                               bool skip_text, LoraUpdates& clip_updates) {
  ImageModelSpec spec = open_image_model(source);
  LoraUpdates updates;
  for (const auto& [name, strength] : loras) {
    if (name != source.run) expect_trained_base(source, name, spec);
    LoraUpdates clip;
    add_updates(updates, read_lora(find_lora(name), source.config, {skip_text, &clip}), strength);
    add_updates(clip_updates, clip, strength);
  }
  if (!updates.empty()) spec.adapter = adapter_of(updates);
  return spec;
}

int run_image(const ImageOptions& options, bool json) {
  const std::vector<Path> files = image_files(options);
  const ImageSource source(options.model.model, ModelFiles::kAll, options.max_length);
  const std::vector<LoraChoice> loras = loras_for(options, source);
  PlanOptions wanted = options.model.plan;
  wanted.quantize = quantization_of(options.model.quantize, source.record.get());
  const std::vector<SampleOptions> samples = samples_for(options, source);
  LoraUpdates clip_updates;
  ImageModelSpec spec = open_with_loras(source, loras, options.skip_text_lora, clip_updates);

  const auto backend = open_device(options.model.device);
  const std::vector<std::string> texts = texts_of(source, samples);
  const PromptSource blank = blank_prompts(source, texts);
  const auto set_up = [&](Denoiser& model, const Plan& /*plan*/) {
    const ImageSampler trial(model, source, samples, blank);
  };
  const Plan plan =
      plan_images(*backend, spec, Task::kEvaluate, most_tokens_of(source, samples, blank), wanted, set_up);
  inform("Plan: {}", describe(plan));
  std::map<std::string, EncodedPrompt> prompts;
  encode_prompts(
      *backend, source.pipeline, texts, source.prompt_length,
      [&](size_t i, EncodedPrompt encoded) { prompts[texts[i]] = std::move(encoded); }, clip_updates);
  const auto model = load_denoiser(*backend, spec, plan, Task::kEvaluate);
  spec = {};  // frees the host's copy of the adapter
  const ImageSampler sampler(*model, source, samples, blank);

  const SampleOptions& first = samples.front();
  inform("{}x{}, {} steps, guidance {:g}, seed {}", first.size.width, first.size.height, first.steps.value(),
         first.guidance.value(), first.seed);
  const InterruptWatch watch;
  Json made = Json::array();
  const PromptSource encoded = [&](const std::string& text) { return prompts.at(text); };
  for (size_t i = 0; i < files.size(); ++i) {
    const std::optional<Image> image = sampler.make(samples[i], encoded, files[i].filename().string());
    if (!image) break;
    write_png(files[i], *image, notes_of(source, samples[i]));
    made.push_back({{"file", files[i].string()}, {"seed", samples[i].seed}});
    if (!json) print(files[i].string() + "\n");
  }
  if (json) {
    print_json({{"images", made},
                {"width", first.size.width},
                {"height", first.size.height},
                {"steps", first.steps.value()},
                {"guidance", first.guidance.value()},
                {"peak_bytes", backend->peak_bytes()}});
  }
  return made.size() < files.size() ? kInterruptedStatus : 0;
}

}  // namespace

Command image_command() { return {"image", "Make an image with Z-Image or FLUX.1", run_image}; }

}  // namespace temper::cli
