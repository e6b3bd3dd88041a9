#include "infer/image/image_sampler.h"

#include <algorithm>

#include "base/interrupt.h"
#include "base/json.h"
#include "base/log.h"
#include "base/stopwatch.h"
#include "base/version.h"

namespace temper {
namespace {

bool needs_negative(const ImageSource& source, const SampleOptions& sample) {
  return source.config.family->guided_by_second_pass && sample.guidance > 0;
}

std::vector<std::string> texts_in(const ImageSource& source, const SampleOptions& sample) {
  if (needs_negative(source, sample)) return {sample.prompt, sample.negative_prompt};
  return {sample.prompt};
}

std::set<TokenLayout> layouts_of(const ImageSource& source, std::span<const SampleOptions> samples,
                                 const PromptSource& prompts) {
  std::set<TokenLayout> layouts;
  for (const SampleOptions& sample : samples) {
    for (const std::string& text : texts_in(source, sample))
      layouts.insert({source.grid_of(sample.size), prompts(text).tokens.shape[0]});
  }
  return layouts;
}

std::vector<Size> sizes_of(std::span<const SampleOptions> samples) {
  std::set<Size> sizes;
  for (const SampleOptions& sample : samples) sizes.insert(sample.size);
  return {sizes.begin(), sizes.end()};
}

void show_bar(std::string_view label, int64_t done, int64_t steps, double seconds) {
  constexpr int64_t kWidth = 24;
  const double left = seconds / static_cast<double>(done) * static_cast<double>(steps - done);
  show_progress(
      fmt::format("{} [{:<{}}] {}/{}  {}", label, std::string(kWidth * done / steps, '='), kWidth, done,
                  steps, done < steps ? format_duration(left) + " left" : format_duration(seconds)),
      done == steps);
}

}  // namespace

std::vector<SampleOptions> resolve_samples(const ImageSource& source, std::vector<SampleOptions> samples) {
  const ImageFamily& family = *source.config.family;
  const auto [steps, guidance] = source.is_distilled() ? family.distilled_sampling : family.sampling;
  std::set<std::string> warnings;
  for (SampleOptions& sample : samples) {
    source.grid_of(sample.size);
    sample.steps = sample.steps.value_or(steps);
    sample.guidance = sample.guidance.value_or(guidance);
    if (!family.guided_by_second_pass && !source.config.guided && sample.guidance > 1)
      warnings.insert("this model takes no guidance");
    if (!sample.negative_prompt.empty() && !needs_negative(source, sample))
      warnings.insert(family.guided_by_second_pass ? "a negative prompt does nothing without guidance"
                                                   : fmt::format("{} takes no negative prompt", family.name));
  }
  for (const std::string& warning : warnings) warn("{}", warning);
  return samples;
}

std::vector<std::string> texts_of(const ImageSource& source, std::span<const SampleOptions> samples) {
  std::set<std::string> texts;
  for (const SampleOptions& sample : samples) {
    for (std::string& text : texts_in(source, sample)) texts.insert(std::move(text));
  }
  return {texts.begin(), texts.end()};
}

int64_t most_tokens_of(const ImageSource& source, std::span<const SampleOptions> samples,
                       const PromptSource& prompts) {
  int64_t most = 0;
  for (const TokenLayout& layout : layouts_of(source, samples, prompts))
    most = std::max(most, count_tokens(source.config, layout));
  return most;
}

ImageSampler::ImageSampler(const Denoiser& model, const ImageSource& source,
                           std::span<const SampleOptions> samples, const PromptSource& blank)
    : model_(model),
      source_(source),
      options_{most_tokens_of(source, samples, blank)},
      decoder_(model.backend(), source.vae_config.folder, sizes_of(samples)) {
  model.backend().prepare([&] {
    for (const auto& [grid, text] : layouts_of(source, samples, blank))
      velocity({.grid = grid, .prompt = blank_prompt(source.config, text)});
  });
}

std::vector<float> ImageSampler::velocity(const DenoiserInput& input) const {
  nn::Tape tape = model_.make_tape(false);
  std::vector<float> values = model_.backend().read_floats(model_.predict(tape, input, options_).value);
  for (float& value : values) value *= model_.velocity_sign();
  return values;
}

std::optional<Image> ImageSampler::make(const SampleOptions& sample, const PromptSource& prompts,
                                        std::string_view label) const {
  const Stopwatch clock;
  const Size grid = source_.grid_of(sample.size);
  const int64_t steps = sample.steps.value();
  const double guidance = sample.guidance.value();
  const std::vector<double> levels = source_.schedule.levels(steps, grid.area());
  Random random(sample.seed);
  std::vector<float> x = gaussian_noise(random, grid.area() * source_.config.patch_width);
  const auto add = [&](const std::vector<float>& direction, double factor) {
    for (size_t i = 0; i < x.size(); ++i) x[i] += static_cast<float>(factor) * direction[i];
  };
  for (int64_t step = 0; step < steps; ++step) {
    if (interrupted()) return std::nullopt;
    const auto towards = [&](const std::string& text) {
      return velocity({x, grid, prompts(text), levels[step], guidance});
    };
    const double distance = levels[step + 1] - levels[step];
    const std::vector<float> wanted = towards(sample.prompt);
    const bool guided = needs_negative(source_, sample);
    if (guided) add(towards(sample.negative_prompt), -guidance * distance);
    add(wanted, guided ? (1 + guidance) * distance : distance);
    show_bar(label, step + 1, steps, clock.seconds());
  }
  return decoder_.decode(from_patches(source_.config, x, grid), sample.size);
}

std::map<std::string, std::string> notes_of(const ImageSource& source, const SampleOptions& sample) {
  return {{"Software", fmt::format("Temper {}", version())},
          {"temper", to_text({{"model", Path(source.pipeline.name).filename().string()},
                              {"prompt", sample.prompt},
                              {"negative_prompt", sample.negative_prompt},
                              {"steps", sample.steps.value()},
                              {"guidance", sample.guidance.value()},
                              {"seed", sample.seed}})}};
}

}  // namespace temper
