#include "models/language/mlx_config.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "models/language/config_reader.h"

namespace temper {
namespace {

constexpr const char* kOriginalContextKey = "original_max_position_embeddings";

bool is_nearly(double a, double b) { return std::abs(a - b) <= 1e-6 * std::abs(b); }

bool mlx_applies_windows(const DecoderConfig& config) {
  using enum MlxArchitecture::Windows;
  const auto windows = config.family.mlx.windows;
  return windows == kOwn || (windows == kListed && std::ranges::count(config.windowed, false) > 0);
}

std::string_view mlx_rope_obstacle(const MlxArchitecture& mlx, const RopeConfig& rope) {
  if (rope.long_rope) return mlx.long_rope ? "" : "LongRoPE";
  if (!mlx.scaled_rope && rope != RopeConfig{rope.theta}) return "scaled RoPE";
  if (rope.yarn && !rope.yarn->truncate && !mlx.any_yarn) return "YaRN without truncate";
  return "";
}

// mlx-lm has no attention_factor, but takes the ratio of two such terms.
void add_yarn_magnitude(const RopeConfig& rope, Json& scaling) {
  const double growth = 0.1 * std::log(std::max(rope.yarn->factor, 1.0));
  const double numerator = rope.magnitude * (1 + growth);
  if (growth == 0 || numerator <= 1 || is_nearly(rope.magnitude, 1 + growth)) return;
  scaling["mscale"] = is_nearly(rope.magnitude, 1) ? 1 : (numerator - 1) / growth;
  scaling["mscale_all_dim"] = 1.0;
}

// Null for none.
Json mlx_rope_scaling(const RopeConfig& rope) {
  const auto of_type = [](const char* type, Json keys) {
    keys.update({{"rope_type", type}, {"type", type}});  // some of its families read only one
    return keys;
  };
  if (const auto& long_rope = rope.long_rope) {
    return of_type("longrope", {{"short_factor", rope.divisors},
                                {"long_factor", long_rope->divisors},
                                {kOriginalContextKey, long_rope->original_context}});
  }
  if (const auto& yarn = rope.yarn) {
    Json scaling = of_type("yarn", {{"factor", yarn->factor},
                                    {kOriginalContextKey, yarn->original_context},
                                    {"beta_fast", yarn->beta_fast},
                                    {"beta_slow", yarn->beta_slow},
                                    {"truncate", yarn->truncate}});
    add_yarn_magnitude(rope, scaling);
    return scaling;
  }
  if (rope.llama3) return of_type("llama3", llama3_scaling_json(*rope.llama3));
  if (!rope.divisors.empty()) {
    const auto turning = static_cast<double>(std::ranges::count(rope.divisors, 1.0F));
    Json scaling = of_type("proportional",
                           {{"partial_rotary_factor", turning / static_cast<double>(rope.divisors.size())}});
    if (rope.linear_factor != 1) scaling["factor"] = rope.linear_factor;
    return scaling;
  }
  return rope.linear_factor == 1 ? Json() : of_type("linear", {{"factor", rope.linear_factor}});
}

void state_common_keys(const DecoderConfig& config, Json& settings) {
  settings.update({{"num_key_value_heads", config.kv_heads},
                   {"head_dim", config.head_size},
                   {"rms_norm_eps", Json::parse(fmt::format("{}", config.norm_epsilon))},
                   {"tie_word_embeddings", config.tied_embeddings},
                   {"rope_theta", config.rope.theta},
                   {"rope_scaling", mlx_rope_scaling(config.rope)}});
  settings.erase("rope_parameters");
  settings.erase(kOriginalContextKey);
  if (config.rope.long_rope) settings[kOriginalContextKey] = config.rope.long_rope->original_context;
  if (config.unrotated_size > 0) {
    settings["partial_rotary_factor"] =
        static_cast<double>(config.rotated_size()) / static_cast<double>(config.head_size);
  }
  if (config.experts.count > 0) {
    settings.update({{"num_experts", config.experts.count},
                     {"num_local_experts", config.experts.count},
                     {"norm_topk_prob", config.experts.renormalize}});
  }
  if (config.family.mlx.windows != MlxArchitecture::Windows::kListed) return;
  settings.erase("layer_types");
  if (mlx_applies_windows(config)) settings["layer_types"] = windowed_layer_types(config);
}

// The keys leave out whatever mlx-lm does not read, so a model that needs more comes back as another.
void check_mlx_settings(const Json& settings, const DecoderConfig& wanted) {
  DecoderConfig stated = parse_decoder_config(settings, "its configuration for mlx-lm");
  if (!is_nearly(stated.rope.magnitude, wanted.rope.magnitude))
    fail("mlx-lm cannot compute this model with RoPE's attention_factor of {:.6g}", wanted.rope.magnitude);
  stated.rope.magnitude = wanted.rope.magnitude;
  if (!compute_alike(stated, wanted))
    fail("mlx-lm cannot compute this model with these settings for each layer");
}

std::string_view mlx_layer_obstacle(const DecoderConfig& config) {
  const MlxArchitecture& mlx = config.family.mlx;
  if ((config.activation == ops::Activation::kSilu) != (mlx.gelu == MlxArchitecture::Gelu::kNo))
    return "this activation";
  if (!config.tied_embeddings && !mlx.untied_head) return "a head that differs from the embeddings";
  if (config.attention_out_bias && !mlx.attention_biases) return "biases in its attention";
  if (config.head_size * config.heads != config.width && !mlx.any_head_size)
    return "a head size other than the width over the heads";
  return mlx.obstacle != nullptr ? mlx.obstacle(config) : "";
}

}  // namespace

MlxBase mlx_base(const DecoderConfig& config) {
  const Family& family = config.family;
  return {all_modules(config),
          config.layers,
          {family.mlx.experts, family.mlx.always_wrapped || config.has_multimodal_paths()}};
}

std::string mlx_obstacle(const DecoderConfig& config) {
  std::string_view obstacle = mlx_layer_obstacle(config);
  for (const RopeConfig& rope : {config.rope, config.window_rope.value_or(config.rope)}) {
    if (obstacle.empty()) obstacle = mlx_rope_obstacle(config.family.mlx, rope);
  }
  return obstacle.empty() ? "" : fmt::format("mlx-lm cannot compute this model with {}", obstacle);
}

std::optional<int64_t> window_that_mlx_lacks(const DecoderConfig& config) {
  const bool lacks = config.window > 0 && config.window < config.context && !mlx_applies_windows(config);
  return lacks ? std::optional(config.window) : std::nullopt;
}

std::optional<int64_t> short_context_that_mlx_lacks(const DecoderConfig& config) {
  const std::optional<LongScaling>& long_rope = config.rope.long_rope;
  if (!long_rope || long_rope->divisors == config.rope.divisors) return std::nullopt;
  return long_rope->original_context;
}

Json mlx_settings(const Json& settings, bool short_factors) {
  DecoderConfig config = parse_decoder_config(settings, "its configuration");
  if (const std::string obstacle = mlx_obstacle(config); !obstacle.empty()) fail("{}", obstacle);
  if (std::optional<LongScaling>& long_rope = config.rope.long_rope) {
    if (short_factors) long_rope->divisors = config.rope.divisors;
    // The original context then sets only the magnitude.
    if (long_rope->divisors == config.rope.divisors && config.rope.magnitude == 1)
      long_rope->original_context = config.context;
  }
  Json stated = with_defaults(settings, config.family);
  stated["model_type"] = config.family.model_type;
  state_common_keys(config, stated);
  if (config.family.mlx.write != nullptr) config.family.mlx.write(config, stated);
  check_mlx_settings(stated, config);
  return stated;
}

Json wrapped_mlx_settings(const Json& settings, const Family& family) {
  Json whole{{"model_type", family.multimodal_type}, {"text_config", settings}};
  whole["text_config"].erase("architectures");
  for (const char* key :
       {"vocab_size", "tie_word_embeddings", "bos_token_id", "eos_token_id", "dtype", "torch_dtype"}) {
    if (settings.contains(key)) whole[key] = settings.at(key);
  }
  return whole;
}

bool mlx_reads(const Json& json, const DecoderConfig& config) {
  const MlxArchitecture& mlx = config.family.mlx;
  const Json text = text_config_of(json, "config.json");
  const bool has_rope = text.contains("rope_parameters") ? mlx.rope_parameters : text.contains("rope_theta");
  return (config.multimodal || !mlx.always_wrapped) && has_rope && !text.contains("per_layer_config") &&
         (config.tied_embeddings || text.contains("tie_word_embeddings"));
}

Json mlx_rope_parameters(const RopeConfig& rope) {
  Json parameters = mlx_rope_scaling(rope);
  if (parameters.is_null()) parameters["rope_type"] = "default";
  parameters["rope_theta"] = rope.theta;
  return parameters;
}

void state_rope_parameters(Json parameters, Json& settings) {
  settings.erase("rope_theta");
  settings.erase("rope_scaling");
  settings["rope_parameters"] = std::move(parameters);
}

Json windowed_layer_types(const DecoderConfig& config) {
  Json types;
  for (int64_t layer = 0; layer < config.layers; ++layer)
    types.push_back(config.is_windowed(layer) ? "sliding_attention" : "full_attention");
  return types;
}

}  // namespace temper
