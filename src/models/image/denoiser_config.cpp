#include "models/image/denoiser_config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "base/json.h"
#include "models/image/denoiser_block.h"

namespace temper {

std::array<int64_t, 3> rope_axes(const JsonFields& fields, const char* key, std::array<int64_t, 3> axes,
                                 int64_t head_size) {
  const auto is_even = [](const Json& n) {
    return n.is_number_unsigned() && n <= ops::kMaxHeadSize && n.get<int64_t>() % 2 == 0;
  };
  if (const Json* given = fields.find(key)) {
    if (!given->is_array() || given->size() != axes.size() ||
        !std::all_of(given->begin(), given->end(), is_even))
      fields.reject(key, "three even numbers");
    given->get_to(axes);
  }
  if (std::reduce(axes.begin(), axes.end()) != head_size)
    fields.reject(key, fmt::format("numbers that add up to the head size, {}", head_size));
  return axes;
}

bool is_diffusers_config(const Path& file) { return read_json_object(file).contains("_class_name"); }

DenoiserConfig read_denoiser_config(const Path& file) {
  const JsonFields fields(file);
  const std::string name = fields.text("_class_name");
  const ImageFamily* family = nullptr;
  std::vector<std::string_view> known;
  for (const ImageFamily* each : image_families()) {
    if (known.emplace_back(each->transformer_class) == name) family = each;
  }
  if (family == nullptr) fields.reject("_class_name", fmt::format("{}", fmt::join(known, " or ")));
  if (fields.find("quantization_config") != nullptr)
    fail("{}: an image model that is stored quantised is not read: give the whole one, with --quantize",
         file);
  const DenoiserConfig config = family->read_config(fields);
  for (const std::string& key : fields.unread_keys()) {
    if (!key.starts_with('_'))
      fail("{}: the model uses {}, which Temper does not support", fields.source(), to_text(key));
  }
  if (config.head_size % kRowAlignment != 0 || config.head_size > ops::kMaxHeadSize)
    fail("{}: heads of {} are not a multiple of {} up to {}", file, config.head_size, kRowAlignment,
         ops::kMaxHeadSize);
  if (config.patch_width % kRowAlignment != 0)
    fields.reject("in_channels", "that of an even number of latent channels");
  return config;
}

std::vector<Layer> layers_of(const DenoiserConfig& config) {
  std::vector<Layer> layers(config.layers());
  for (int64_t i = 0; i < config.layers(); ++i) layers[i] = config.family->make_layer(config, i);
  return layers;
}

std::vector<Module> layer_projections(const DenoiserConfig& config, int64_t first) {
  std::vector<Module> all;
  for (int64_t i = first; i < config.layers(); ++i)
    std::ranges::copy(projections_of(config.family->make_layer(config, i)), std::back_inserter(all));
  return all;
}

std::vector<Module> all_projections(const DenoiserConfig& config) {
  Layer blocks = blocks_of(layers_of(config));
  blocks.push_back(config.family->make_ends(config));
  return projections_of(blocks);
}

}  // namespace temper
