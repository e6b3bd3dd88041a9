#include "models/language/unread_keys.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/json.h"

namespace temper {
namespace {

bool key_has_word(const std::string& key, std::initializer_list<std::string_view> words) {
  return std::any_of(words.begin(), words.end(), [padded = "_" + key + "_"](std::string_view word) {
    return padded.find(fmt::format("_{}_", word)) != std::string::npos;
  });
}

bool is_about_mathematics(const std::string& key) {
  // The second list is of kernels, generation, training and the parts for other media.
  return key_has_word(key,
                      {"alibi",         "causal",         "clamp",   "clip_qkv", "expert",     "experts",
                       "logit",         "logits",         "moe",     "mrope",    "multiplier", "mup",
                       "parallel_attn", "qk_layernorm",   "qk_norm", "residual", "rope",       "rotary",
                       "scalar",        "scale",          "scaling", "sinks",    "softcap",    "softcapping",
                       "window",        "attention_chunk"}) &&
         !key.starts_with('_') &&
         !key_has_word(
             key, {"flash", "fuse", "fused", "keep", "output_router", "renormalize", "guidance", "dropout",
                   "init", "initializer", "lora", "loss", "audio", "image", "mm", "vision"});
}

// Either it is read, or it repeats one that is, as in published configurations.
bool is_accounted_for(const std::string& key, const Family& family) {
  static const std::set<std::string> known{
      "attn_logit_softcapping", "final_logit_softcapping", "max_window_layers",     "no_rope_layer_interval",
      "no_rope_layers",         "partial_rotary_factor",   "query_pre_attn_scalar", "rope_interleaved",
      "rope_local_base_freq",   "rope_parameters",         "rope_scaling",          "rope_theta",
      "sliding_window",         "sliding_window_pattern",  "sliding_window_size",   "use_sliding_window"};
  return known.contains(key) || (family.head_norms && key_has_word(key, {"qk_norm", "qk_layernorm"}));
}

bool is_neutral(const std::string& key, const Json& value) {
  if (value.is_boolean())
    return value == (key_has_word(key, {"causal"}) || key == "use_rope" || key == "scale_attn_weights");
  return value.empty() || value == 0 || value == 1 || value == "default";
}

}  // namespace

void refuse_unread_keys(const Json& json, const Family& family, const std::string& source) {
  constexpr const char* kWayOut = "remove the key to run the model as a plain";
  for (const auto& [key, value] : json.items()) {
    if (is_about_mathematics(key) && !is_accounted_for(key, family) && !is_neutral(key, value))
      fail("{}: {} may change the mathematics, and Temper does not apply it; {} {}", source, to_text(key),
           kWayOut, family.architecture);
  }
  // Phi-3's own code went into Transformers, and its configurations still name it.
  const Json code = json.value("auto_map", Json());
  if (code.contains("AutoModelForCausalLM") && family.model_type != "phi3")
    fail("{}: \"auto_map\" names the model's own code, which Temper does not run; {} {}", source, kWayOut,
         family.architecture);
}

}  // namespace temper
