#include "models/language/config_reader.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "checkpoints/quantization_config.h"

namespace temper {
namespace {

// The family of the language part, if the checkpoint also sees.
const Family* multimodal_family(const JsonFields& fields) {
  const Json* type = fields.find("model_type");
  if (type == nullptr || fields.find("text_config") == nullptr) return nullptr;
  // Mistral's wrapper has held more than one family.
  const Json& text = fields.at("text_config");
  const Json inner = text.is_object() ? text.value("model_type", Json()) : Json();
  const auto found = std::ranges::find_if(families(), [&](const Family& family) {
    return !family.multimodal_type.empty() && *type == family.multimodal_type &&
           (inner.is_null() || inner == family.model_type || inner == family.multimodal_type);
  });
  return found == families().end() ? nullptr : &*found;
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

void read_sizes(const JsonFields& fields, DecoderConfig& config) {
  config.vocabulary = fields.count("vocab_size");
  config.width = fields.count("hidden_size");
  config.mlp_width = fields.count("intermediate_size");
  config.layers = fields.count("num_hidden_layers", {}, kMaxLayers);
  config.heads = fields.count("num_attention_heads");
  config.kv_heads = fields.count("num_key_value_heads", config.heads);
  config.head_size = fields.count("head_dim", config.width / config.heads);
  config.context = fields.count("max_position_embeddings");
  config.norm_epsilon = static_cast<float>(fields.positive("rms_norm_eps", 1e-6));
  config.tied_embeddings = fields.flag("tie_word_embeddings", false);
  if (config.heads % config.kv_heads != 0)
    fields.reject("num_key_value_heads", "a divisor of num_attention_heads");
}

DecoderConfig read_text_model(const Json& given, const std::string& source) {
  DecoderConfig config{.family = family_of(JsonFields(given, source))};
  const Json json = with_defaults(given, config.family);
  const JsonFields fields(json, source);
  read_sizes(fields, config);
  ConfigReader reader(fields, config);
  config.family.read(reader);
  reader.settle_claims(given);
  // What the family has not read in a way of its own.
  if (!reader.is_claimed("hidden_act")) reader.read_activation("hidden_act");
  if (!reader.is_claimed("layer_types")) reader.read_windows({}, false);
  if (!reader.is_claimed("rope_parameters")) reader.read_rope();
  return config;
}

}  // namespace

double ConfigReader::positive_or_zero(const char* key) {
  return fields.find(claim(key)) != nullptr ? fields.positive(key) : 0;
}

void ConfigReader::read_activation(const char* key) {
  using enum ops::Activation;
  claim("hidden_act");
  const std::string name = fields.text(key);
  const std::map<std::string, ops::Activation> known{{"silu", kSilu},
                                                     {"swish", kSilu},
                                                     {"gelu", kGelu},
                                                     {"gelu_python", kGelu},
                                                     {"gelu_pytorch_tanh", kGeluTanh},
                                                     {"gelu_new", kGeluTanh},
                                                     {"gelu_fast", kGeluTanh}};
  if (!known.contains(name)) fields.reject(key, "silu, gelu or gelu_pytorch_tanh");
  config.activation = known.at(name);
}

void ConfigReader::expect_stated_rope() const {
  if (fields.find("rope_scaling") == nullptr && fields.find("rope_parameters") == nullptr)
    fields.reject("rope_parameters", "given, since Transformers would assume YaRN");
}

void ConfigReader::read_attention_bias() {
  config.qkv_bias = config.attention_out_bias = fields.flag(claim("attention_bias"), false);
}

void ConfigReader::read_experts(const char* used_key, const char* width_key) {
  ExpertsConfig& experts = config.experts;
  accept("num_experts");
  const char* count_key =
      fields.find(accept("num_local_experts")) != nullptr ? "num_local_experts" : "num_experts";
  experts.count = fields.count(count_key, {}, ops::kMaxExperts);
  if (experts.count < 2) fields.reject(count_key, "2 or more");
  experts.used = fields.count(accept(used_key), {}, experts.count);
  experts.width = fields.count(accept(width_key));
  if (experts.width % kRowAlignment != 0)
    fields.reject(width_key, fmt::format("a multiple of {}", kRowAlignment));
  if (fields.flag("output_router_logits", false))
    inform("{}: the routers are frozen, so no loss for the balance of the experts is added", fields.source());
}

std::vector<bool> ConfigReader::layer_list(const char* key, const Json& yes, const Json& no) {
  const int64_t layers = config.layers;
  const Json& list = *fields.find(claim(key));
  if (!list.is_array() || std::ssize(list) < layers ||
      !std::all_of(list.begin(), list.end(), [&](const Json& item) { return item == yes || item == no; }))
    fields.reject(key, fmt::format("{} or {} for each of the {} layers", to_text(yes), to_text(no), layers));
  std::vector<bool> flags(layers);
  for (int64_t i = 0; i < layers; ++i) flags[i] = list[i] == yes;
  return flags;
}

void ConfigReader::read_windows(const LayerTest& by_default, bool switched_on) {
  const bool has_window = fields.find(claim("sliding_window")) != nullptr && switched_on;
  if (fields.find(claim("layer_types")) != nullptr) {
    config.windowed = layer_list("layer_types", "sliding_attention", "full_attention");
  } else if (has_window) {
    for (int64_t i = 0; i < config.layers; ++i) config.windowed.push_back(by_default(i));
  }
  if (std::count(config.windowed.begin(), config.windowed.end(), true) == 0) return config.windowed.clear();
  if (!has_window)
    fields.reject("layer_types", "full_attention throughout, since there is no sliding window");
  config.window = fields.count("sliding_window");
}

void ConfigReader::read_recurrent_layers(const char* name, const LayerTest& by_default) {
  if (fields.find(claim("layer_types")) != nullptr) {
    config.recurrent = layer_list("layer_types", name, "full_attention");
    return;
  }
  for (int64_t layer = 0; layer < config.layers; ++layer) config.recurrent.push_back(by_default(layer));
}

void ConfigReader::read_late_windows() {
  const char* key = claim("max_window_layers");
  read_windows([&](int64_t layer) { return *fields.find(key) == 0 || layer >= fields.count(key); },
               fields.flag(claim("use_sliding_window"), false));
}

void check_head_size(int64_t size, const std::string& source, int64_t rotated_size) {
  if (size < 2 || size % 2 != 0 || !ops::is_head_size(size, rotated_size)) {
    fail("{}: the head size is {}, but must be even and at most {}, or a multiple of 16 up to {}", source,
         size, ops::kMaxOddHeadSize, ops::kMaxHeadSize);
  }
}

// Null switches windows, grouped keys and soft caps off. For any other key, it stands for the default.
Json with_defaults(Json json, const Family& family) {
  const Json defaults = Json::parse(family.defaults);
  for (const auto& [key, value] : defaults.items()) {
    const bool nullable =
        key == "sliding_window" || key == "num_key_value_heads" || key.ends_with("softcapping");
    if (!json.contains(key) || (json[key].is_null() && !nullable)) json[key] = value;
  }
  return json;
}

Json text_config_of(const Json& json, const std::string& source) {
  const JsonFields fields(json, source);
  const Family* family = multimodal_family(fields);
  if (family == nullptr) return json;
  Json text = json.at("text_config");
  if (!text.is_object()) fields.reject("text_config", "an object");
  text["model_type"] = family->model_type;
  text["architectures"] = Json::array({family->architecture});
  if (fields.find("tie_word_embeddings") != nullptr)
    text["tie_word_embeddings"] = json.at("tie_word_embeddings");
  return text;
}

DecoderConfig parse_decoder_config(const Json& json, const std::string& source) {
  const JsonFields fields(json, source);
  DecoderConfig config = read_text_model(text_config_of(json, source), source);
  check_quantization_config(fields);
  check_head_size(config.head_size, source, config.rotated_size());
  naming(source, [&] { layers_of(config); });  // blocks refuse the sizes that their ops cannot take
  config.mxfp4_experts = has_mxfp4_experts(fields);
  config.multimodal = multimodal_family(fields) != nullptr;
  return config;
}

std::string changed_defaults(const Family& other, std::string_view changes) {
  Json defaults = Json::parse(other.defaults);
  defaults.update(Json::parse(changes));
  return defaults.dump();
}

std::span<const Family> families() {
#define TEMPER_LIST_FAMILY(name) name::family(),
  static const std::vector<Family> all{TEMPER_FAMILIES(TEMPER_LIST_FAMILY)};
  return all;
}

}  // namespace temper
