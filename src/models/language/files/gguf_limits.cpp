#include "models/language/files/gguf_limits.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace temper {
namespace {

bool is_in_gguf(const DecoderConfig& config, std::initializer_list<std::string_view> architectures) {
  return std::ranges::count(architectures, config.family.gguf_architecture) > 0;
}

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
  const RopeConfig& rope = config.rope;
  if (config.unrotated_size > 0 && !is_in_gguf(config, {"phi3"})) return "partial rotation";
  if (rope.long_rope && !is_in_gguf(config, {"llama", "phi3"})) return "LongRoPE";
  if (rope.llama3 && !is_in_gguf(config, {"llama"})) return "Llama 3's RoPE scaling";
  if (rope.yarn && (rope.yarn->beta_fast != 32 || rope.yarn->beta_slow != 1 || !rope.yarn->truncate))
    return "YaRN with another beta_fast, beta_slow or truncate than the usual";
  const bool skips_each_fourth = is_in_gguf(config, {"smollm3"});
  if (!holds_for_each_layer(config, [&](int64_t layer) {
        return config.is_rotated(layer) == (!skips_each_fourth || layer % 4 != 3);
      })) {
    return "this choice of layers without RoPE";
  }
  if (!has_windowed_layers(config)) return "";
  // Gemma 3's windowed layers have a theta of their own, and no scaling.
  const bool fits = is_in_gguf(config, {"gemma3"})
                        ? !is_scaled(config.window_rope.value_or(rope)) && !rope.yarn && rope.magnitude == 1
                        : !config.window_rope;
  return fits ? "" : "this RoPE in the windowed layers";
}

std::string_view what_gguf_lacks(const DecoderConfig& config) {
  const bool gemma2 = is_in_gguf(config, {"gemma2"});
  if (is_in_gguf(config, {"gemma", "gemma2", "gemma3"}) == (config.activation == ops::Activation::kSilu))
    return "this activation";
  if (!config.tied_embeddings && is_in_gguf(config, {"gemma", "gemma2"}))
    return "a head that differs from the embeddings";
  if ((config.attention_out_bias || config.mlp_bias) && !is_in_gguf(config, {"llama"})) return "these biases";
  if (config.heads * config.head_size != config.width && is_in_gguf(config, {"qwen2", "phi3"}))
    return "a head size other than the width over the heads";
  if ((config.attention_cap > 0) != gemma2) return gemma2 ? "attention without a soft cap" : "a soft cap";
  if ((config.logit_cap > 0) != gemma2 && !is_in_gguf(config, {"gemma3"}))
    return gemma2 ? "logits without a soft cap" : "a soft cap";
  if (gguf_has_windows(config.family) && !window_period(config)) return "this order of windowed layers";
  return rope_that_gguf_lacks(config);
}

}  // namespace

bool gguf_has_windows(const Family& family) {
  return family.gguf_architecture == "gemma2" || family.gguf_architecture == "gemma3";
}

std::optional<int64_t> window_period(const DecoderConfig& config) {
  int64_t period = 1;
  while (period <= config.layers && config.is_windowed(period - 1)) ++period;
  const bool periodic = holds_for_each_layer(
      config, [&](int64_t layer) { return config.is_windowed(layer) == ((layer + 1) % period != 0); });
  return periodic ? std::optional(period) : std::nullopt;
}

double gguf_query_factor(const DecoderConfig& config) {
  // It knows the two 27B Gemmas by their number of layers.
  const bool largest = (is_in_gguf(config, {"gemma2"}) && config.layers == 46) ||
                       (is_in_gguf(config, {"gemma3"}) && config.layers == 62);
  const int64_t assumed = largest ? config.width / config.heads : config.head_size;
  const double wanted = config.query_scalar > 0 ? config.query_scalar : static_cast<double>(config.head_size);
  return std::sqrt(static_cast<double>(assumed) / wanted);
}

std::string gguf_obstacle(const DecoderConfig& config) {
  const std::string_view lack = what_gguf_lacks(config);
  if (lack.empty()) return "";
  return fmt::format("llama.cpp cannot run a {} model with {}", config.family.gguf_architecture, lack);
}

std::optional<int64_t> window_that_gguf_lacks(const DecoderConfig& config) {
  const bool lacks = has_windowed_layers(config) && !gguf_has_windows(config.family);
  return lacks && config.window < config.context ? std::optional(config.window) : std::nullopt;
}

std::string ollama_obstacle(const DecoderConfig& config) {
  if (!is_in_gguf(config, {"gemma3"})) return "";
  if (window_period(config) == 6 && config.window_rope.value_or(config.rope).theta == 10000) return "";
  return "Ollama takes Gemma 3's usual order of windowed layers and their usual theta for granted";
}

}  // namespace temper
