// An image model's steps, and the samples and LoRA files that show how it is getting on.

#include <algorithm>

#include "base/log.h"
#include "jobs/train/image_setup.h"

namespace temper {
namespace {

// Each held-out image is tried at these levels, always with the same noise.
constexpr std::array kHeldOutLevels{0.125, 0.375, 0.625, 0.875};

// Samples show the run's result on the base as users have it, without the helper. Where that is not the
// adapter in training, they have one of their own.
class SampleMaker {
 public:
  SampleMaker(const ImageSetup& setup, Denoiser& model) : setup_(setup), model_(model) {
    const auto is_scaled = [](const SampleOptions& sample) { return sample.lora_scale != 1; };
    if (!setup.helper.empty() || setup.options.image.ema_decay > 0 ||
        std::any_of(setup.samples.begin(), setup.samples.end(), is_scaled))
      own_ = &model.add_adapter(as_users_have_it(setup.spec.adapter.value(), 1), false);
    sampler_.emplace(model, setup.source, setup.samples, setup.data.blank);
    if (own_ != nullptr) model.use_adapter(model.first_adapter());
  }

  void write_missing(int64_t steps, const Optimizer& optimizer, const Path& folder) const {
    std::optional<double> loaded_scale;
    for (size_t i = 0; i < setup_.samples.size(); ++i) {
      const SampleOptions& sample = setup_.samples[i];
      const Path file = folder / fmt::format("step_{:06}_{}.png", steps, i + 1);
      if (std::filesystem::exists(file)) continue;
      if (own_ != nullptr && std::exchange(loaded_scale, sample.lora_scale) != sample.lora_scale) {
        own_->write(as_users_have_it(optimizer.result(), sample.lora_scale));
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
  Adapter as_users_have_it(const Adapter& trained, double scale) const {
    LoraUpdates updates;
    add_updates(updates, updates_of(trained, setup_.source.config), scale);
    add_updates(updates, setup_.helper, -1);
    return adapter_of(updates);
  }

  const ImageSetup& setup_;
  Denoiser& model_;
  const LoraSet* own_ = nullptr;
  std::optional<ImageSampler> sampler_;
};

struct OnDevice {
  OnDevice(const ImageSetup& setup, Denoiser& model, const Plan& plan)
      : trainer(model, plan, setup.data.layouts, with_average(setup.options), *setup.options.ranks) {
    if (!setup.samples.empty()) samples.emplace(setup, model);
  }

  static OptimizerOptions with_average(const TrainOptions& options) {
    OptimizerOptions optimizer = options.optimizer;
    optimizer.average_decay = options.image.ema_decay;
    return optimizer;
  }

  ImageTrainer trainer;
  std::optional<SampleMaker> samples;
};

class ImageLearner final : public Learner {
 public:
  ImageLearner(ImageSetup& setup, std::unique_ptr<Denoiser> model, const Plan& plan)
      : setup_(setup),
        last_step_(setup.outline().schedule.steps),
        model_(std::move(model)),
        device_(setup, *model_, plan) {}

  Optimizer& optimizer() override { return device_.trainer; }

  StepResult step(int64_t number, double learning_rate) override {
    Random random(~setup_.options.seed, number);
    std::vector<ImageExample> examples;
    for (const int64_t place : setup_.order.places_of_step(number)) {
      const size_t item = setup_.data.train[place];
      ImageExample& example = examples.emplace_back(
          example_of(item, random.uniform() < setup_.data.cache.items()[item].caption_dropout));
      example.noise =
          draw_training_level(setup_.timesteps, setup_.source.schedule, example.grid.area(), random);
      example.noise_seed = random.next();
    }
    return device_.trainer.step(examples, learning_rate);
  }

  Loss held_out_loss() const override {
    Ranks& ranks = *setup_.options.ranks;
    const std::vector<size_t>& items = setup_.data.valid;
    double sum = 0;
    // An image for each rank at a time, so that none works while rank 0 is sending.
    for (size_t first = 0; first < items.size(); first += ranks.size()) {
      std::vector<ImageExample> examples;
      const size_t own = first + ranks.rank();
      for (size_t place = first; place < std::min(items.size(), first + ranks.size()); ++place) {
        const ImageExample example = example_of(items[place], false);
        if (place == own) examples.assign(kHeldOutLevels.size(), example);
      }
      for (size_t i = 0; i < examples.size(); ++i) {
        examples[i].noise.level = kHeldOutLevels.at(i);
        examples[i].noise_seed = own * kHeldOutLevels.size() + i;
      }
      const Loss loss = device_.trainer.run(examples, Task::kEvaluate);
      if (loss.targets < std::ssize(examples)) return {};
      sum += loss.sum;
    }
    return {ranks.sum(sum), std::ssize(items) * std::ssize(kHeldOutLevels)};
  }

  void show(int64_t steps, const RunFolder& folder) override {
    const TrainOptions& options = setup_.options;
    const auto is_multiple = [&](int64_t every) { return steps > 0 && every > 0 && steps % every == 0; };
    if (steps < last_step_ && is_multiple(options.save_every.value_or(0))) {
      make_folders(folder.snapshots());
      write_lora(folder.snapshots() / fmt::format("step_{:06}.safetensors", steps), device_.trainer.result(),
                 setup_.source.config);
    }
    const bool due = steps == 0 ? !options.image.skip_first_sample
                                : steps == last_step_ || (is_multiple(options.image.sample_every) &&
                                                          steps >= options.image.sample_from);
    if (due && device_.samples) device_.samples->write_missing(steps, device_.trainer, folder.samples());
  }

 private:
  // Only rank 0 has the cache, which is in the run folder.
  ImageExample example_of(size_t index, bool drop_caption) const {
    const ImageCache& cache = setup_.data.cache;
    const ImageItem& item = cache.items()[index];
    TensorMap tensors;
    if (setup_.options.ranks->leads()) {
      const EncodedPrompt prompt = cache.prompt(drop_caption ? item.dropped_caption : item.caption);
      tensors = {{"patches", cache.patches(index)}, {"tokens", prompt.tokens}};
      if (setup_.source.config.family->has_clip) tensors["pooled"] = prompt.pooled;
    }
    setup_.options.ranks->share(tensors);
    return {.patches = tensors["patches"],
            .grid = setup_.source.grid_of(item.size),
            .prompt = {tensors["tokens"], tensors["pooled"]},
            .guidance = setup_.options.image.guidance};
  }

  ImageSetup& setup_;
  int64_t last_step_;
  std::unique_ptr<Denoiser> model_;
  OnDevice device_;
};

}  // namespace

std::unique_ptr<Learner> make_image_learner(ImageSetup& setup, std::unique_ptr<Denoiser> model,
                                            const Plan& plan) {
  return std::make_unique<ImageLearner>(setup, std::move(model), plan);
}

void dry_run_image_run(const ImageSetup& setup, Denoiser& model, const Plan& plan) {
  const OnDevice device(setup, model, plan);
}

}  // namespace temper
