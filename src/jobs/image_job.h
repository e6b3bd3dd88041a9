#pragma once

#include "backend/devices/devices.h"
#include "infer/image/image_sampler.h"

namespace temper {

struct LoraChoice {
  std::string name;  // as find_lora takes it
  double strength = 1;
  bool skip_text = false;  // leaves out its part for the text encoders
};

// A pipeline with its LoRAs, loaded for some images and no others.
class ImageJob {
 public:
  ImageJob(ImageSource source, const std::vector<LoraChoice>& loras, std::vector<SampleOptions> samples,
           const PlanOptions& options, const DeviceOptions& device);

  const std::vector<SampleOptions>& samples() const { return samples_; }  // resolved
  const Backend& backend() const { return *backend_; }

  // False after an interrupt.
  bool write(size_t sample, const Path& file) const;

 private:
  ImageSource source_;
  std::vector<SampleOptions> samples_;
  std::map<std::string, EncodedPrompt> prompts_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Denoiser> model_;
  std::optional<ImageSampler> sampler_;
};

}  // namespace temper
