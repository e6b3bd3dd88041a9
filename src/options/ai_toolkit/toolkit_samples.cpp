#include "options/ai_toolkit/toolkit_section.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "options/ai_toolkit/toolkit_keys.h"

namespace temper::toolkit {
namespace {

class SampleReader {
 public:
  explicit SampleReader(const ImageFamily* family) : family_(family) {}

  // ai-toolkit's own, for absent keys.
  SampleOptions defaults() const { return {.size = {512, 512}, .steps = 20, .guidance = guidance(7)}; }

  void read_keys(Section& section, SampleOptions& sample) const {
    for (const char* key :
         {"width", "height", "neg", "seed", "guidance_scale", "sample_steps", "network_multiplier"}) {
      if (const auto value = section.get(key)) set(key, *value, sample);
    }
  }

  // "a cat --w 512 --seed 1"
  void read_prompt(const Value& value, SampleOptions& sample) const {
    static const std::map<std::string, std::string> kKeys{{"w", "width"},
                                                          {"h", "height"},
                                                          {"n", "neg"},
                                                          {"d", "seed"},
                                                          {"seed", "seed"},
                                                          {"l", "guidance_scale"},
                                                          {"cfg", "guidance_scale"},
                                                          {"s", "sample_steps"},
                                                          {"steps", "sample_steps"},
                                                          {"m", "network_multiplier"},
                                                          {"network_multiplier", "network_multiplier"}};
    const std::string text = value.text();
    size_t at = text.find("--");
    sample.prompt = trim_blanks(std::string_view(text).substr(0, at));
    while (at != std::string::npos) {
      const size_t start = at + 2;
      at = text.find("--", start);
      const std::string part = text.substr(start, at - start);
      const std::string flag = part.substr(0, part.find(' '));
      if (const auto key = kKeys.find(flag); key != kKeys.end()) {
        set(key->second, value.part(std::string(trim_blanks(part.substr(flag.size())))), sample);
      } else {
        value.note(fmt::format("'--{}' is not honoured, and is no part of the prompt", trim_blanks(part)));
      }
    }
  }

 private:
  // Z-Image's pipeline counts from 0 for no guidance, and ai-toolkit from 1.
  double guidance(double scale) const {
    return family_ == &z_image_family() ? std::max(0.0, scale - 1) : scale;
  }

  static int64_t side(const Value& value) {
    const int64_t pixels = value.whole(kMinImageSide, kMaxImageSide);
    return pixels - pixels % 16;
  }

  void set(const std::string& key, const Value& value, SampleOptions& sample) const {
    if (key == "width") {
      sample.size.width = side(value);
    } else if (key == "height") {
      sample.size.height = side(value);
    } else if (key == "guidance_scale") {
      sample.guidance = guidance(value.real(0, kMaxGuidance));
    } else if (key == "sample_steps") {
      sample.steps = value.whole(1, kMaxSampleSteps);
    } else if (key == "network_multiplier") {
      sample.lora_scale = value.real(-100, 100);
    } else if (key == "seed") {
      const int64_t seed = value.whole(-1, 0x1p53);
      if (seed < 0) value.note("a random seed becomes 0, so that the samples can be compared");
      sample.seed = std::max<int64_t>(seed, 0);
    } else if (family_ == &z_image_family()) {
      sample.negative_prompt = value.is_off() ? "" : value.text();
    } else if (!value.is_off()) {
      value.note("FLUX.1 takes no negative prompt, as in ai-toolkit");
    }
  }

  const ImageFamily* family_;
};

}  // namespace

void read_samples(Section sample, const ImageFamily* family, ImageTrainOptions& o) {
  const SampleReader reader(family);
  o.sample_every = sample.whole("sample_every", 100, 0, 1e9);
  o.sample_from = sample.whole("sample_start_step", 0, 0, 1e9);
  o.walk_seed = sample.flag("walk_seed");
  o.sample_defaults = reader.defaults();
  reader.read_keys(sample, o.sample_defaults);

  const auto items = sample.get("samples", "--sample-prompt");
  const auto prompts = sample.get("prompts", "--sample-prompt");
  if (items && prompts) prompts->list_as_not_honoured();
  o.samples.clear();
  for (const Value& item : items ? items->items() : prompts ? prompts->items() : std::vector<Value>()) {
    SampleOptions one = o.sample_defaults;
    one.seed += o.walk_seed ? o.samples.size() : 0;
    if (items) {
      Section keys(item);
      reader.read_keys(keys, one);
      reader.read_prompt(keys.require("prompt"), one);
      keys.finish(kSampleItemKeys);
    } else {
      reader.read_prompt(item, one);
    }
    o.samples.push_back(one);
  }
  sample.finish(kSampleKeys);
}

}  // namespace temper::toolkit
