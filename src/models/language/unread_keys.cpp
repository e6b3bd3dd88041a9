// Which keys of a config.json may be left unread.

#include "models/language/config_reader.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"

namespace temper {
namespace {

// Keys that only some families have. Elsewhere they must be switched off.
constexpr std::array kOptionalFlags{"attention_bias",   "mlp_bias",           "lm_head_bias",
                                    "rope_interleaved", "use_sliding_window", "use_bidirectional_attention"};
constexpr std::array kOptionalValues{"sliding_window",          "attn_logit_softcapping",
                                     "final_logit_softcapping", "query_pre_attn_scalar",
                                     "rope_local_base_freq",    "no_rope_layers"};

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

// Whether the key ends in a field of DecoderConfig, or repeats one that does, as in published configurations.
bool is_common_key(const std::string& key) {
  static const std::set<std::string> others{"attention_bias",
                                            "auto_map",
                                            "hidden_act",
                                            "layer_types",
                                            "max_window_layers",
                                            "mlp_bias",
                                            "no_rope_layer_interval",
                                            "partial_rotary_factor",
                                            "rope_interleaved",
                                            "rope_parameters",
                                            "rope_scaling",
                                            "rope_theta",
                                            "sliding_window_pattern",
                                            "sliding_window_size",
                                            "use_sliding_window"};
  return others.contains(key) || std::ranges::count(kOptionalValues, key) > 0;
}

bool is_accounted_for(const std::string& key, const ConfigReader& reader) {
  return is_common_key(key) || reader.is_claimed(key) ||
         (reader.has_head_norms && key_has_word(key, {"qk_norm", "qk_layernorm"}));
}

bool is_neutral(const std::string& key, const Json& value) {
  if (value.is_boolean())
    return value == (key_has_word(key, {"causal"}) || key == "use_rope" || key == "scale_attn_weights");
  return value.empty() || value == 0 || value == 1 || value == "default";
}

void require_switched_off(const ConfigReader& reader) {
  const auto require = [&](const char* key, const Json& off) {
    if (!reader.is_claimed(key)) reader.fields.require(key, off);
  };
  for (const char* key : kOptionalFlags) require(key, false);
  for (const char* key : kOptionalValues) require(key, nullptr);
  require("partial_rotary_factor", 1);
  for (const char* key : {"attention_dropout", "resid_pdrop", "embd_pdrop"}) {
    if (const Json* dropout = reader.fields.find(key); dropout != nullptr && *dropout != 0)
      inform("{}: {} is not applied in training; --dropout is the adapter's", reader.fields.source(), key);
  }
}

}  // namespace

void ConfigReader::settle_claims(const Json& given) {
  require_switched_off(*this);
  const std::string& source = fields.source();
  const Family& family = config.family;
  constexpr const char* kWayOut = "remove the key to run the model as a plain";
  for (const auto& [key, value] : given.items()) {
    if (is_about_mathematics(key) && !is_accounted_for(key, *this) && !is_neutral(key, value))
      fail("{}: {} may change the mathematics, and Temper does not apply it; {} {}", source, to_text(key),
           kWayOut, family.architecture);
  }
  const Json code = given.value("auto_map", Json());
  if (code.contains("AutoModelForCausalLM") && !is_claimed("auto_map"))
    fail("{}: \"auto_map\" names the model's own code, which Temper does not run; {} {}", source, kWayOut,
         family.architecture);
  for (const std::string& key : claimed_) {
    const Json* value = fields.find(key.c_str());
    if (value != nullptr && !is_common_key(key) && !accepted_.contains(key))
      config.family_settings[key] = to_text(*value);
  }
}

}  // namespace temper
