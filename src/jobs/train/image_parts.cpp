// An image run on its device: its examples, and the samples and LoRA files that show its progress.

#include <algorithm>

#include "jobs/train/image_setup.h"

namespace temper {
namespace {

// Samples show the run's result on the base as users have it, without the helper. Where that is not the
// adapter in training, they have one of their own.
class SampleMaker {
 public:
  SampleMaker(const ImageSetup& setup, Denoiser& model) : setup_(setup), model_(model) {
    const auto is_scaled = [](const SampleOptions& sample) { return sample.lora_scale != 1; };
    if (!setup.helper.empty() || setup.options.image.ema_decay > 0 ||
        std::any_of(setup.samples.begin(), setup.samples.end(), is_scaled))
      own_ = &model.add_adapter(for_sampling(setup.spec.adapter.value(), 1), false);
    sampler_.emplace(model, setup.source, setup.samples, setup.data.blank);
    if (own_ != nullptr) model.use_adapter(model.first_adapter());
  }

  void write_missing(int64_t steps, const Optimizer& optimizer, const Path& folder) const {
    std::optional<double> loaded_scale;
    for (size_t i = 0; i < setup_.samples.size(); ++i) {
      const SampleOptions& sample = setup_.samples[i];
      const Path file = folder / fmt::format("step_{:06}_{}.png", steps, i + 1);
      if (fs::exists(file)) continue;
      if (own_ != nullptr && std::exchange(loaded_scale, sample.lora_scale) != sample.lora_scale) {
        own_->write(for_sampling(model_.first_adapter().with(optimizer.result()), sample.lora_scale));
        model_.use_adapter(*own_);
      }
      const auto image = sampler_.value().make(
          sample, [&](const std::string& text) { return setup_.data.cache.prompt(text); },
          fmt::format("Sample {} of {} after step {}", i + 1, setup_.samples.size(), steps));
      if (!image) break;
      make_folders(folder);
      write_png(file, *image, notes_of(setup_.source, sample));
    }
    if (loaded_scale) model_.use_adapter(model_.first_adapter());
  }

 private:
  Adapter for_sampling(const Adapter& trained, double scale) const {
    LoraUpdates updates;
    add_updates(updates, updates_of(trained, setup_.source.config), scale);
    add_updates(updates, setup_.helper, -1);
    return adapter_of(updates);
  }

  const ImageSetup& setup_;
  Denoiser& model_;
  const LoraSet* own_ = nullptr;  // the adapter for samples, unless the trained one serves
  std::optional<ImageSampler> sampler_;
};

// Only rank 0 has the cache, which is in the run folder.
ImageExample example_of(const ImageSetup& setup, Task task, int64_t number, Random& random) {
  const bool training = task == Task::kTrain;
  const ImageCache& cache = setup.data.cache;
  const size_t index = (training ? setup.data.train : setup.data.valid)[number];
  const ImageItem& item = cache.items()[index];
  const bool drop_caption = training && random.uniform() < item.caption_dropout;
  TensorMap tensors;
  if (setup.options.ranks->leads()) {
    const EncodedPrompt prompt = cache.prompt(drop_caption ? item.dropped_caption : item.caption);
    tensors = {{"patches", cache.patches(index)}, {"tokens", prompt.tokens}};
    if (setup.source.config.family->has_clip) tensors["pooled"] = prompt.pooled;
  }
  setup.options.ranks->share(tensors);
  ImageExample example{.patches = tensors["patches"],
                       .grid = setup.source.grid_of(item.size),
                       .prompt = {tensors["tokens"], tensors["pooled"]},
                       .guidance = setup.options.image.guidance};
  if (!training) return example;
  example.noise = draw_training_level(setup.timesteps, setup.source.schedule, example.grid.area(), random);
  example.noise_seed = random.next();
  return example;
}

}  // namespace

RunParts ImageSetup::parts_on(Denoiser& model, const Plan& plan) const {
  const LoraSet* trained = &model.first_adapter();
  RunParts parts{
      .tuning = trained,
      .objective = std::make_unique<FlowMatchingObjective>(
          model, plan, data.layouts,
          [this](Task task, int64_t item, Random& random) { return example_of(*this, task, item, random); }),
      .optimizer = options.optimizer};
  parts.optimizer.average_decay = options.image.ema_decay;
  parts.write_extras = [this, trained](const Path& folder, const TensorMap& values) {
    write_lora(folder / kLoraFile, trained->with(values), source.config);
  };
  const auto maker = samples.empty() ? nullptr : std::make_shared<SampleMaker>(*this, model);
  parts.after_step = [this, trained, maker](int64_t steps, const Optimizer& optimizer,
                                            const RunFolder& folder) {
    const bool is_last = steps == shape.schedule.steps;
    const auto is_multiple = [&](int64_t every) { return steps > 0 && every > 0 && steps % every == 0; };
    if (!is_last && is_multiple(options.save_every.value_or(0))) {
      make_folders(folder.snapshots());
      write_lora(folder.snapshots() / fmt::format("step_{:06}.safetensors", steps),
                 trained->with(optimizer.result()), source.config);
    }
    const bool due = steps == 0 ? !options.image.skip_first_sample
                                : is_last || (is_multiple(options.image.sample_every) &&
                                              steps >= options.image.sample_from);
    if (due && maker) maker->write_missing(steps, optimizer, folder.samples());
  };
  return parts;
}

}  // namespace temper
