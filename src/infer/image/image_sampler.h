#pragma once

#include "infer/image/image_model.h"
#include "infer/image/sample_options.h"

namespace temper {

// Fills in the model's steps and guidance, and warns of what it cannot use.
std::vector<SampleOptions> resolve_samples(const ImageSource& source, std::vector<SampleOptions> samples);

// The functions below take samples from resolve_samples().

// The prompts and negative prompts that the samples need, each once.
std::vector<std::string> texts_of(const ImageSource& source, std::span<const SampleOptions> samples);
int64_t most_tokens_of(const ImageSource& source, std::span<const SampleOptions> samples,
                       const PromptSource& prompts);

// Makes images by Euler steps, as diffusers' pipelines do. Construction loads the VAE's decoder, and
// prepares the backend for these samples with the model's present adapter.
class ImageSampler {
 public:
  ImageSampler(const Denoiser& model, const ImageSource& source, std::span<const SampleOptions> samples,
               const PromptSource& blank);

  // Shows its progress under `label`. Empty after an interrupt.
  std::optional<Image> make(const SampleOptions& sample, const PromptSource& prompts,
                            std::string_view label) const;

 private:
  std::vector<float> velocity(const DenoiserInput& input) const;

  const Denoiser& model_;
  const ImageSource& source_;
  DenoiserOptions options_;
  VaeDecoder decoder_;
};

// What a PNG file says of how it was made.
std::map<std::string, std::string> notes_of(const ImageSource& source, const SampleOptions& sample);

}  // namespace temper
