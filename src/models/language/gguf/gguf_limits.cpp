#include "models/language/gguf/gguf_writing.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace temper {
namespace {

template <class Test>
bool holds_for_each_layer(const DecoderConfig& config, Test test) {
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    if (!test(layer)) return false;
  }
  return true;
}

bool has_windowed_layers(const DecoderConfig& config) {
  return std::ranges::count(config.windowed, true) > 0;
}

bool is_scaled(const RopeConfig& rope) {
  return rope.linear_factor != 1 || rope.llama3 || rope.yarn || !rope.divisors.empty() || rope.magnitude != 1;
}

std::string_view rope_that_gguf_lacks(const DecoderConfig& config) {
  const GgufArchitecture& gguf = config.family.gguf;
  const RopeConfig& rope = config.rope;
  if (config.unrotated_size > 0 && !gguf.partial_rope) return "partial rotation";
  if (rope.long_rope && !gguf.long_rope) return "LongRoPE";
  if (!rope.divisors.empty() && !gguf.long_rope) return "this RoPE";
  if (rope.llama3 && !gguf.llama3_rope) return "Llama 3's RoPE scaling";
  if (rope.yarn &&
      (rope.yarn->beta_fast != 32 || rope.yarn->beta_slow != 1 || (!rope.yarn->truncate && !gguf.any_yarn)))
    return "YaRN with another beta_fast, beta_slow or truncate than the usual";
  if (!holds_for_each_layer(config, [&](int64_t layer) {
        return config.is_rotated(layer) ==
               (gguf.unrotated_period == 0 || (layer + 1) % gguf.unrotated_period != 0);
      })) {
    return "this choice of layers without RoPE";
  }
  if (!has_windowed_layers(config)) return "";
  const bool fits = gguf.window_theta
                        ? !is_scaled(config.window_rope.value_or(rope)) && !rope.yarn && rope.magnitude == 1
                        : !config.window_rope;
  return fits ? "" : "this RoPE in the windowed layers";
}

std::string_view what_gguf_lacks(const DecoderConfig& config) {
  using enum GgufArchitecture::SoftCap;
  const GgufArchitecture& gguf = config.family.gguf;
  if (gguf.gelu == (config.activation == ops::Activation::kSilu)) return "this activation";
  if (!config.tied_embeddings && !gguf.untied_head) return "a head that differs from the embeddings";
  if ((config.attention_out_bias || config.mlp_bias) && !gguf.output_biases) return "these biases";
  if (config.heads * config.head_size != config.width && !gguf.any_head_size)
    return "a head size other than the width over the heads";
  if (config.attention_cap == 0 && gguf.attention_cap == kAlways) return "attention without a soft cap";
  if (config.logit_cap == 0 && gguf.logit_cap == kAlways) return "logits without a soft cap";
  if ((config.attention_cap > 0 && gguf.attention_cap == kNever) ||
      (config.logit_cap > 0 && gguf.logit_cap == kNever))
    return "a soft cap";
  if (gguf.windows && !gguf.window_list && !window_period(config)) return "this order of windowed layers";
  if (!config.experts.renormalize) return "experts whose weights do not add up to 1";
  if (const std::string_view own = gguf.obstacle != nullptr ? gguf.obstacle(config) : ""; !own.empty())
    return own;
  return rope_that_gguf_lacks(config);
}

}  // namespace

std::optional<int64_t> window_period(const DecoderConfig& config) {
  int64_t period = 1;
  while (period <= config.layers && config.is_windowed(period - 1)) ++period;
  const bool periodic = holds_for_each_layer(
      config, [&](int64_t layer) { return config.is_windowed(layer) == ((layer + 1) % period != 0); });
  return periodic ? std::optional(period) : std::nullopt;
}

float gguf_query_factor(const DecoderConfig& config) {
  if (config.family.gguf.own_scale) return 1;
  const bool wide = config.layers == config.family.gguf.layers_of_wide_scale;
  const int64_t assumed = wide ? config.width / config.heads : config.head_size;
  return static_cast<float>(std::sqrt(static_cast<double>(assumed) / config.score_divisor()));
}

std::string gguf_obstacle(const DecoderConfig& config) {
  const std::string_view lack = what_gguf_lacks(config);
  if (lack.empty()) return "";
  return fmt::format("llama.cpp cannot run a {} model with {}", config.family.gguf.name, lack);
}

std::optional<int64_t> window_that_gguf_lacks(const DecoderConfig& config) {
  const bool lacks = has_windowed_layers(config) && !config.family.gguf.windows;
  return lacks && config.window < config.context ? std::optional(config.window) : std::nullopt;
}

std::string ollama_obstacle(const DecoderConfig& config) {
  const auto obstacle = config.family.gguf.ollama_obstacle;
  return std::string(obstacle != nullptr ? obstacle(config) : "");
}

}  // namespace temper
