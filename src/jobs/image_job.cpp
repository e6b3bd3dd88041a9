#include "jobs/image_job.h"

#include "base/log.h"

namespace temper {

ImageJob::ImageJob(ImageSource source, const std::vector<LoraChoice>& loras,
                   std::vector<SampleOptions> samples, const PlanOptions& options,
                   const DeviceOptions& device)
    : source_(std::move(source)), samples_(resolve_samples(source_, std::move(samples))) {
  ImageModelSpec spec = open_image_model(source_);
  LoraUpdates updates;
  LoraUpdates clip_updates;
  for (const auto& [name, strength, skip_text] : loras) {
    if (name != source_.run) expect_trained_base(source_, name, spec);
    LoraUpdates clip;
    add_updates(updates, read_lora(find_lora(name), source_.config, {skip_text, &clip}), strength);
    add_updates(clip_updates, clip, strength);
  }
  if (!updates.empty()) spec.adapter = adapter_of(updates);

  backend_ = open_device(device);
  const std::vector<std::string> texts = texts_of(source_, samples_);
  const PromptSource blank = blank_prompts(source_, texts);
  const Plan plan = plan_images(*backend_, spec, Task::kEvaluate, most_tokens_of(source_, samples_, blank),
                                options, [&](Denoiser& model, const Plan& /*plan*/) {
                                  const ImageSampler trial(model, source_, samples_, blank);
                                });
  inform("Plan: {}", describe(plan));
  encode_prompts(
      *backend_, source_.pipeline, texts, source_.prompt_length,
      [&](size_t i, EncodedPrompt encoded) { prompts_[texts[i]] = std::move(encoded); }, clip_updates);
  model_ = load_denoiser(*backend_, spec, plan, Task::kEvaluate);
  sampler_.emplace(*model_, source_, samples_, blank);
}

bool ImageJob::write(size_t sample, const Path& file) const {
  const auto image = sampler_.value().make(
      samples_.at(sample), [&](const std::string& text) { return prompts_.at(text); },
      file.filename().string());
  if (image) write_png(file, *image, notes_of(source_, samples_[sample]));
  return image.has_value();
}

}  // namespace temper
