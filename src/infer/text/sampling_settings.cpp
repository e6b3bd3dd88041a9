#include "infer/text/sampling_settings.h"

#include "base/json.h"
#include "base/json_fields.h"
#include "formats/gguf/gguf.h"
#include "models/language/files/model_source.h"

namespace temper {
namespace {

struct RealSetting {
  const char* key;  // in generation_config.json
  const char* gguf_key;
  double low, high;
  std::optional<double> SamplingSettings::* stated;
  double SamplingOptions::* value;
};

constexpr RealSetting kRealSettings[] = {
    {"temperature", "general.sampling.temp", 0, 100, &SamplingSettings::temperature,
     &SamplingOptions::temperature},
    {"top_p", "general.sampling.top_p", 0, 1, &SamplingSettings::top_p, &SamplingOptions::top_p},
    {"min_p", "general.sampling.min_p", 0, 1, &SamplingSettings::min_p, &SamplingOptions::min_p},
    {"repetition_penalty", "general.sampling.penalty_repeat", 0.01, 100,
     &SamplingSettings::repetition_penalty, &SamplingOptions::repetition_penalty}};
constexpr const char* kGgufTopK = "general.sampling.top_k";

SamplingSettings settings_in(const Json& object, const Path& file) {
  const JsonFields fields(object, file.string());
  SamplingSettings settings;
  for (const RealSetting& setting : kRealSettings)
    settings.*setting.stated = fields.number(setting.key, setting.low, setting.high);
  if (const Json* top_k = fields.find("top_k"))
    settings.top_k = top_k->is_number() && *top_k <= 0 ? 0 : fields.count("top_k");
  if (!fields.flag("do_sample", true)) settings.temperature = 0;
  return settings;
}

Json as_generation_config(const GgufMetadata& metadata) {
  Json config{{"top_k", or_null(metadata.whole_number(kGgufTopK))}};
  for (const RealSetting& setting : kRealSettings) {
    // In decimal, so that 0.7 stays 0.7.
    if (const auto* value = metadata.find<float>(setting.gguf_key))
      config[setting.key] = Json::parse(fmt::format("{}", *value), nullptr, false);
  }
  return config;
}

}  // namespace

SamplingOptions SamplingSettings::over(SamplingOptions options) const {
  for (const RealSetting& setting : kRealSettings)
    options.*setting.value = (this->*setting.stated).value_or(options.*setting.value);
  options.top_k = top_k.value_or(options.top_k);
  return options;
}

SamplingSettings stated_sampling(const ModelSource& source) {
  for (const Path& folder : {source.adapter.value_or(source.folder), source.folder}) {
    const Path file = folder / "generation_config.json";
    if (path_exists(file)) return settings_in(read_json_object(file), file);
  }
  if (!source.is_gguf()) return {};
  const GgufMetadata metadata = read_gguf_metadata(source.folder);
  return settings_in(naming(source.folder.string(), [&] { return as_generation_config(metadata); }),
                     source.folder);
}

// Transformers takes the likeliest token for "do_sample", and vLLM for the temperature.
void write_sampling(const SamplingOptions& sampling, Json& generation_config) {
  const bool greedy = sampling.temperature == 0;
  generation_config["do_sample"] = !greedy;
  generation_config["top_k"] = sampling.top_k;
  for (const RealSetting& setting : kRealSettings) generation_config[setting.key] = sampling.*setting.value;
  if (sampling.min_p == 0) generation_config.erase("min_p");
  if (!greedy) return;
  for (const char* idle : {"top_k", "top_p", "min_p"}) generation_config.erase(idle);
}

void write_sampling(const SamplingOptions& sampling, GgufMetadata& metadata) {
  metadata.values["general.sampling.sequence"] = std::string("penalties;temperature;top_k;top_p;min_p");
  metadata.values[kGgufTopK] = static_cast<uint32_t>(sampling.top_k);
  for (const RealSetting& setting : kRealSettings)
    metadata.values[setting.gguf_key] = static_cast<float>(sampling.*setting.value);
}

}  // namespace temper
