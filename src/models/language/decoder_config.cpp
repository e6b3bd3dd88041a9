#include "models/language/decoder_config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>

#include "base/error.h"
#include "base/json.h"
#include "base/json_fields.h"
#include "base/log.h"
#include "checkpoints/bitsandbytes.h"
#include "models/language/files/meta_checkpoint.h"
#include "models/language/rope_config.h"
#include "models/language/unread_keys.h"

namespace temper {
namespace {

// Each of these changes the mathematics, and only some families have it. Elsewhere it must be switched off,
// since Transformers would ignore what the configuration's author may have meant.
constexpr std::array kOptionalFlags{"attention_bias",   "mlp_bias",           "lm_head_bias",
                                    "rope_interleaved", "use_sliding_window", "use_bidirectional_attention"};
constexpr std::array kOptionalValues{"sliding_window",          "attn_logit_softcapping",
                                     "final_logit_softcapping", "query_pre_attn_scalar",
                                     "rope_local_base_freq",    "no_rope_layers"};

bool is_multimodal(const JsonFields& fields) {
  const Json* type = fields.find("model_type");
  return type != nullptr && *type == "gemma3" && fields.find("text_config") != nullptr;
}

const Family& family_of(const JsonFields& fields) {
  const std::string type = fields.text("model_type", "");
  const Json* listed = fields.find("architectures");
  const Json architecture =
      listed != nullptr && listed->is_array() && !listed->empty() ? listed->front() : Json();
  if (type.empty() && architecture.is_null())
    fields.reject("model_type", "the model's kind, such as \"llama\"");
  std::vector<std::string_view> known;
  for (const Family& family : families()) {
    if ((type.empty() || type == family.model_type) &&
        (architecture.is_null() || architecture == family.architecture)) {
      return family;
    }
    known.push_back(family.model_type);
  }
  fail("{}: unknown architecture {} (model_type {}): Temper runs the causal language models of {}",
       fields.source(), to_text(architecture.is_null() ? Json(type) : architecture), to_text(type),
       fmt::join(known, ", "));
}

void refuse_other_mathematics(const JsonFields& fields, const Family& family, const Json& defaults) {
  for (const char* key : kOptionalFlags) {
    if (!defaults.contains(key))
      fields.require(key, family.qkv_bias && key == std::string_view("attention_bias"));
  }
  for (const char* key : kOptionalValues) {
    if (!defaults.contains(key)) fields.require(key, nullptr);
  }
  if (!defaults.contains("partial_rotary_factor")) fields.require("partial_rotary_factor", 1);
  for (const char* key : {"attention_dropout", "resid_pdrop", "embd_pdrop"}) {
    if (const Json* dropout = fields.find(key); dropout != nullptr && *dropout != 0)
      inform("{}: {} is not applied in training; --dropout is the adapter's", fields.source(), key);
  }
}

// Null switches these off. For any other key, it stands for the default.
Json with_defaults(Json json, const Json& defaults) {
  for (const auto& [key, value] : defaults.items()) {
    const bool nullable =
        key == "sliding_window" || key == "num_key_value_heads" || key.ends_with("softcapping");
    if (!json.contains(key) || (json[key].is_null() && !nullable)) json[key] = value;
  }
  return json;
}

ops::Activation read_activation(const JsonFields& fields, const Family& family) {
  using enum ops::Activation;
  const char* key = fields.find("hidden_activation") != nullptr && family.norms_add_one ? "hidden_activation"
                                                                                        : "hidden_act";
  const std::string name = fields.text(key);
  // The first Gemma's configurations say "gelu" for the approximation that it was trained with.
  if (family.model_type == "gemma" && name == "gelu" && key == std::string_view("hidden_act"))
    return kGeluTanh;
  const std::map<std::string, ops::Activation> known{{"silu", kSilu},
                                                     {"swish", kSilu},
                                                     {"gelu", kGelu},
                                                     {"gelu_python", kGelu},
                                                     {"gelu_pytorch_tanh", kGeluTanh},
                                                     {"gelu_new", kGeluTanh},
                                                     {"gelu_fast", kGeluTanh}};
  if (!known.contains(name)) fields.reject(key, "silu, gelu or gelu_pytorch_tanh");
  return known.at(name);
}

void read_sizes(const JsonFields& fields, DecoderConfig& config) {
  config.vocabulary = fields.count("vocab_size");
  config.width = fields.count("hidden_size");
  config.mlp_width = fields.count("intermediate_size");
  config.layers = fields.count("num_hidden_layers");
  config.heads = fields.count("num_attention_heads");
  config.kv_heads = fields.count("num_key_value_heads", config.heads);
  config.head_size = fields.count("head_dim", config.width / config.heads);
  config.context = fields.count("max_position_embeddings");
  if (config.layers > kMaxLayers) fields.reject("num_hidden_layers", fmt::format("at most {}", kMaxLayers));
  if (config.heads % config.kv_heads != 0)
    fields.reject("num_key_value_heads", "a divisor of num_attention_heads");
}

// For each layer, whether the list under `key` holds `yes` rather than `no`.
std::vector<bool> read_layer_list(const JsonFields& fields, const char* key, int64_t layers, const Json& yes,
                                  const Json& no) {
  const Json& list = *fields.find(key);
  if (!list.is_array() || std::ssize(list) < layers ||
      !std::all_of(list.begin(), list.end(), [&](const Json& item) { return item == yes || item == no; }))
    fields.reject(key, fmt::format("{} or {} for each of the {} layers", to_text(yes), to_text(no), layers));
  std::vector<bool> flags(layers);
  for (int64_t i = 0; i < layers; ++i) flags[i] = list[i] == yes;
  return flags;
}

void read_unrotated_layers(const JsonFields& fields, const Json& defaults, DecoderConfig& config) {
  if (fields.find("no_rope_layers") != nullptr) {
    config.unrotated = read_layer_list(fields, "no_rope_layers", config.layers, 0, 1);
  } else if (defaults.contains("no_rope_layer_interval")) {
    for (int64_t i = 1; i <= config.layers; ++i)
      config.unrotated.push_back(i % fields.count("no_rope_layer_interval") == 0);
  }
}

// Where "layer_types" does not say.
bool is_windowed_by_default(const JsonFields& fields, const Json& defaults, const DecoderConfig& config,
                            int64_t layer) {
  if (defaults.contains("max_window_layers"))
    return *fields.find("max_window_layers") == 0 || layer >= fields.count("max_window_layers");
  if (defaults.contains("sliding_window_pattern"))
    return (layer + 1) % fields.count("sliding_window_pattern") != 0;
  return !defaults.contains("no_rope_layers") || !config.is_rotated(layer);
}

void read_windows(const JsonFields& fields, const Json& defaults, DecoderConfig& config) {
  const bool has_window =
      fields.find("sliding_window") != nullptr &&
      (!defaults.contains("use_sliding_window") || fields.flag("use_sliding_window", false));
  if (fields.find("layer_types") != nullptr) {
    config.windowed =
        read_layer_list(fields, "layer_types", config.layers, "sliding_attention", "full_attention");
  } else if (has_window) {
    for (int64_t i = 0; i < config.layers; ++i)
      config.windowed.push_back(is_windowed_by_default(fields, defaults, config, i));
  }
  if (std::count(config.windowed.begin(), config.windowed.end(), true) == 0) return config.windowed.clear();
  if (!has_window)
    fields.reject("layer_types", "full_attention throughout, since there is no sliding window");
  config.window = fields.count("sliding_window");
}

DecoderConfig read_text_model(const Json& given, const std::string& source) {
  DecoderConfig config{.family = family_of(JsonFields(given, source))};
  const Json defaults = Json::parse(config.family.defaults);
  const Json json = with_defaults(given, defaults);
  const JsonFields fields(json, source);
  refuse_other_mathematics(fields, config.family, defaults);
  refuse_unread_keys(given, config.family, source);

  read_sizes(fields, config);
  config.norm_epsilon = static_cast<float>(fields.positive("rms_norm_eps", 1e-6));
  config.tied_embeddings = fields.flag("tie_word_embeddings", false);
  config.activation = read_activation(fields, config.family);
  config.attention_out_bias = !config.family.qkv_bias && fields.flag("attention_bias", false);
  config.qkv_bias = config.family.qkv_bias || config.attention_out_bias;
  config.mlp_bias = fields.flag("mlp_bias", false);
  const auto or_zero = [&](const char* key) {
    return fields.find(key) != nullptr ? fields.positive(key) : 0;
  };
  config.query_scalar = or_zero("query_pre_attn_scalar");
  config.attention_cap = static_cast<float>(or_zero("attn_logit_softcapping"));
  config.logit_cap = static_cast<float>(or_zero("final_logit_softcapping"));
  read_unrotated_layers(fields, defaults, config);
  read_windows(fields, defaults, config);
  read_rope(fields, config);
  return config;
}

DecoderConfig with_checked_heads(DecoderConfig config, const std::string& source) {
  if (config.head_size < 2 || config.head_size % 2 != 0 || config.head_size > ops::kMaxHeadSize)
    fail("{}: the head size is {}, but must be even and at most {}", source, config.head_size,
         ops::kMaxHeadSize);
  return config;
}

}  // namespace

Path config_file(const Path& folder) {
  std::error_code ignored;
  const auto holds = [&](const char* name) { return exists(symlink_status(folder / name, ignored)); };
  return folder / (holds(kMetaParamsFile) && !holds("config.json") ? kMetaParamsFile : "config.json");
}

Json text_config_of(const Json& json, const std::string& source) {
  const JsonFields fields(json, source);
  if (!is_multimodal(fields)) return json;
  Json text = json.at("text_config");
  if (!text.is_object()) fields.reject("text_config", "an object");
  text["model_type"] = "gemma3_text";
  text["architectures"] = {"Gemma3ForCausalLM"};
  if (fields.find("tie_word_embeddings") != nullptr)
    text["tie_word_embeddings"] = json.at("tie_word_embeddings");
  return text;
}

DecoderConfig parse_decoder_config(const Json& json, const std::string& source) {
  const JsonFields fields(json, source);
  DecoderConfig config = read_text_model(text_config_of(json, source), source);
  check_quantization_config(fields);
  config.multimodal = is_multimodal(fields);
  return with_checked_heads(config, source);
}

DecoderConfig read_decoder_config(const Path& file) {
  if (file.filename() == kMetaParamsFile) return with_checked_heads(read_meta_params(file), file.string());
  return parse_decoder_config(read_json_object(file), file.string());
}

std::optional<int64_t> stated_context(const Path& file) {
  if (!std::filesystem::exists(file)) return std::nullopt;
  if (file.filename() == kMetaParamsFile) return read_meta_params(file).context;
  const Json json = text_config_of(read_json_object(file), file.string());
  const JsonFields fields(json, file.string());
  if (fields.find("max_position_embeddings") == nullptr) return std::nullopt;
  return fields.count("max_position_embeddings");
}

}  // namespace temper
