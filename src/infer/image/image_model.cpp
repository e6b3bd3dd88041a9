#include "infer/image/image_model.h"

#include <algorithm>

#include "base/digest.h"
#include "base/error.h"
#include "base/json.h"
#include "formats/checkpoint.h"
#include "run/run_record.h"

namespace temper {
namespace {

constexpr int64_t kPromptTokens = 512;  // as in diffusers

bool is_image_run(const Path& folder) {
  const auto record = read_run_record(run_folder_of(folder));
  return record && record->kind == ModelKind::kImage;
}

Pipeline pipeline_of_run(const Path& run, ModelFiles files) {
  const std::string base = base_of_adapter(run);
  try {
    return find_pipeline(base, files);
  } catch (const Error& error) {
    fail("{}: its base model cannot be had ({}); if it has moved, give it as MODEL with --adapter {}",
         run / kAdapterConfigFile, error.what(), run);
  }
}

}  // namespace

bool is_image_model(const std::string& model) { return is_image_run(model) || has_pipeline_index(model); }

ImageSource::ImageSource(const std::string& model, ModelFiles files, std::optional<int64_t> length)
    : run(is_image_run(model) ? std::optional(adapter_meant_by(model)) : std::nullopt),
      record(run ? read_run_record(*run) : nullptr),
      pipeline(run ? pipeline_of_run(*run, files) : find_pipeline(model, files)),
      config(read_denoiser_config(config_file())),
      vae_config(vae::read_config(pipeline.folder / "vae")),
      schedule(read_noise_schedule(pipeline.folder / "scheduler" / "scheduler_config.json")),
      prompt_length(
          length.value_or(is_distilled() ? config.family->distilled_prompt_tokens : kPromptTokens)) {
  if (config.family != pipeline.family)
    fail("{}: this is not the pipeline's kind of transformer", config_file());
  if (config.patch_width != vae_config.latent_channels * kPatchSide * kPatchSide) {
    fail(
        "{}: patches of {} values do not fit the VAE's {} channels; models that edit images are not "
        "supported",
        config_file(), config.patch_width, vae_config.latent_channels);
  }
  if (const int64_t most = config.family->most_prompt_tokens; prompt_length > most)
    throw UsageError(fmt::format("--max-length: {} takes at most {} tokens", config.family->name, most));
}

Size ImageSource::grid_of(Size size) const {
  const int64_t side = pixels_to_a_patch();
  if (size.width % side != 0 || size.height % side != 0) {
    throw UsageError(fmt::format("the sides of an image must be multiples of {}: {}x{} could be {}x{}", side,
                                 size.width, size.height, round_up(size.width, side),
                                 round_up(size.height, side)));
  }
  return {size.width / side, size.height / side};
}

std::string ImageSource::fingerprint() const {
  return digest(read_json_object<SortedJson>(config_file()).dump());
}

bool ImageSource::is_distilled() const {
  return config.family->is_distilled(config, Path(pipeline.known_as()).filename().string());
}

Path find_lora(const std::string& name) {
  if (is_folder(name)) return name;
  // PEFT's weights have their scale in the file beside them.
  if (Path(name).filename() == kAdapterWeightsFile) {
    locate_file(name);
    return locate_file(Path(name).replace_filename(kAdapterConfigFile)).parent_path();
  }
  const bool is_repository = std::count(name.begin(), name.end(), '/') == 1 &&
                             !name.ends_with(".safetensors") && !path_exists(Path(name).parent_path());
  return locate_file(is_repository ? name + "/" + kLoraFile : name);
}

EncodedPrompt blank_prompt(const DenoiserConfig& config, int64_t tokens) {
  return {{.shape = {tokens, config.text_width}}, {.shape = {1, config.pooled_width}}};
}

PromptSource blank_prompts(const ImageSource& source, std::span<const std::string> texts) {
  const std::vector<int64_t> counts = count_prompt_tokens(source.pipeline, texts, source.prompt_length);
  std::map<std::string, int64_t> lengths;
  for (size_t i = 0; i < texts.size(); ++i) lengths[texts[i]] = counts[i];
  return [config = source.config, lengths = std::move(lengths)](const std::string& text) {
    return blank_prompt(config, lengths.at(text));
  };
}

ImageModelSpec open_image_model(const ImageSource& source) {
  const Path folder = source.config_file().parent_path();
  ImageModelSpec model{source.config, stored_weights(read_diffusers_checkpoint(folder), folder), std::nullopt,
                       true};
  if (source.run) expect_trained_base(source, *source.run, model);
  return model;
}

void expect_trained_base(const ImageSource& source, const Path& lora, ImageModelSpec& model) {
  expect_base_of(read_run_record(lora), {source.pipeline.name, lora == source.run, source.fingerprint()},
                 model.weights);
}

Plan plan_images(Backend& backend, const ImageModelSpec& model, Task task, int64_t most_tokens,
                 const PlanOptions& options, const std::function<void(Denoiser&, const Plan&)>& set_up) {
  Plannable denoiser{.layers = model.config.layers(),
                     .lora_rank = model.adapter ? model.adapter->rank : 0,
                     .weights_are_mapped = model.weights_are_mapped};
  denoiser.plain_plan = [&](const Workload& /*workload*/, int64_t tokens) {
    return Plan{.layers = denoiser.layers,
                .micro_batch_tokens = tokens,
                .micro_batch_rows = 1,
                .longest_row = tokens,
                .shortest_row = tokens};
  };
  denoiser.dry_run = [&](const Plan& plan, MemoryMeter& meter) {
    Denoiser loaded(backend, model.config, *model.weights, plan.placement);
    meter.book(MemoryUse::kWeights, loaded.mapped_bytes());
    if (model.adapter) loaded.add_adapter(*model.adapter, task == Task::kTrain);
    meter.book(MemoryUse::kAdapter);
    set_up(loaded, plan);
    meter.book(task == Task::kTrain ? MemoryUse::kOptimizer : MemoryUse::kWeights);
  };
  return make_plan(backend, denoiser, {task, most_tokens, most_tokens, 1, most_tokens, ""}, options);
}

std::unique_ptr<Denoiser> load_denoiser(Backend& backend, const ImageModelSpec& model, const Plan& plan,
                                        Task task) {
  auto loaded = std::make_unique<Denoiser>(backend, model.config, *model.weights, plan.placement);
  if (model.adapter) loaded->add_adapter(*model.adapter, task == Task::kTrain);
  return loaded;
}

}  // namespace temper
