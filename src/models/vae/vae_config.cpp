#include "models/vae/vae_config.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "base/json_fields.h"

namespace temper::vae {
namespace {

constexpr size_t kMaxResolutions = 8;
constexpr int64_t kMaxChannels = 4096;
constexpr int64_t kMaxLayers = 16;

std::vector<int64_t> read_widths(const JsonFields& fields, int64_t groups) {
  const char* const key = "block_out_channels";
  const Json widths = fields.find(key) != nullptr ? *fields.find(key) : Json::array({64});
  const auto is_width = [&](const Json& width) {
    return width.is_number_integer() && width >= 1 && width <= kMaxChannels &&
           width.get<int64_t>() % groups == 0;
  };
  if (!widths.is_array() || widths.empty() || widths.size() > kMaxResolutions ||
      !std::all_of(widths.begin(), widths.end(), is_width)) {
    fields.reject(key, fmt::format("a list of 1 to {} multiples of norm_num_groups ({}), each at most {}",
                                   kMaxResolutions, groups, kMaxChannels));
  }
  return widths.get<std::vector<int64_t>>();
}

void require_blocks(const JsonFields& fields, const char* key, const char* type, size_t count) {
  const Json* const given = fields.find(key);
  if (given == nullptr ? count != 1 : *given != Json(std::vector<std::string>(count, type)))
    fields.reject(key, fmt::format("{} for each of the {} block_out_channels", type, count));
}

float read_shift(const JsonFields& fields) {
  const Json* const shift = fields.find("shift_factor");
  if (shift == nullptr) return 0;
  if (!shift->is_number() || std::abs(shift->get<double>()) > 1e30) fields.reject("shift_factor", "a number");
  return shift->get<float>();
}

}  // namespace

Config read_config(const Path& folder) {
  const JsonFields fields(folder / "config.json");
  fields.require("_class_name", "AutoencoderKL");
  fields.require("in_channels", kColours);
  fields.require("out_channels", kColours);
  fields.require("latents_mean", nullptr);
  fields.require("latents_std", nullptr);
  if (fields.text("act_fn", "silu") != "swish") fields.require("act_fn", "silu");

  const int64_t groups = fields.count("norm_num_groups", 32);
  Config config{.folder = folder,
                .widths = read_widths(fields, groups),
                .layers = fields.count("layers_per_block", 1, kMaxLayers),
                .groups = groups,
                .latent_channels = fields.count("latent_channels", 4, kMaxChannels),
                .tile_side = fields.count("sample_size", 32),
                .scale = static_cast<float>(fields.positive("scaling_factor", 0.18215)),
                .shift = read_shift(fields),
                .quant_conv = fields.flag("use_quant_conv", true),
                .post_quant_conv = fields.flag("use_post_quant_conv", true),
                .attention = fields.flag("mid_block_add_attention", true)};
  require_blocks(fields, "down_block_types", "DownEncoderBlock2D", config.widths.size());
  require_blocks(fields, "up_block_types", "UpDecoderBlock2D", config.widths.size());
  // force_upcast guards against f16's small range, and nothing here is computed in f16.
  for (const std::string& key : fields.unread_keys()) {
    if (!key.starts_with('_') && key != "force_upcast")
      fail("{}: {} is no setting of AutoencoderKL that Temper knows", fields.source(), to_text(key));
  }
  return config;
}

}  // namespace temper::vae
