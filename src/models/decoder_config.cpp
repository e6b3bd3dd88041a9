#include "models/decoder_config.h"

#include <algorithm>
#include <array>

#include "backend/ops.h"
#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "models/bitsandbytes.h"
#include "models/json_fields.h"
#include "models/meta_checkpoint.h"

namespace temper {
namespace {

// A family of models, with the values that Transformers gives to the keys that a config leaves out.
struct Family {
  std::string_view model_type;
  std::string_view architecture;
  double rope_theta;
  double norm_epsilon;
  int64_t context;
  bool tied_embeddings;
};

constexpr std::array kFamilies{Family{"llama", "LlamaForCausalLM", 10000, 1e-6, 2048, false}};

const Family& family_of(const JsonFields& fields) {
  const std::string type = fields.text("model_type", "");
  const Json* listed = fields.find("architectures");
  const Json architecture =
      listed != nullptr && listed->is_array() && !listed->empty() ? listed->front() : Json();
  if (type.empty() && architecture.is_null())
    fields.reject("model_type", "the model's kind, such as \"llama\"");
  for (const Family& family : kFamilies) {
    if ((type.empty() || type == family.model_type) &&
        (architecture.is_null() || architecture == family.architecture)) {
      return family;
    }
  }
  fail("{}: unknown architecture {} (model_type {}): Temper runs {}", fields.source(),
       to_text(architecture.is_null() ? Json(type) : architecture), to_text(type),
       kFamilies.front().architecture);
}

// Transformers 4 has "rope_theta" and "rope_scaling". Transformers 5 has both in "rope_parameters", which may
// hold an object for each kind of layer.
RopeConfig read_rope(const JsonFields& top, const Family& family, int64_t context) {
  RopeConfig rope{top.positive("rope_theta", family.rope_theta)};
  std::optional<JsonFields> fields = top.object("rope_scaling");
  if (!fields) fields = top.object("rope_parameters");
  if (!fields) return rope;
  if (const auto of_full_layers = fields->object("full_attention")) fields = of_full_layers;

  rope.theta = fields->positive("rope_theta", rope.theta);
  fields->require("partial_rotary_factor", 1);
  const std::string type = fields->text("rope_type", fields->text("type", "default"));
  if (type == "default") {
    if (fields->positive("factor", 1) != 1)
      fields->reject("rope_type", "the kind of scaling that \"factor\" is for");
    return rope;
  }
  if (type != "llama3")
    fail("{}: unknown RoPE type {}: Temper has default and llama3", top.source(), to_text(type));
  rope.llama3 = {fields->positive("factor"), fields->positive("low_freq_factor"),
                 fields->positive("high_freq_factor"),
                 fields->count("original_max_position_embeddings", context)};
  if (rope.llama3->high_frequency_factor <= rope.llama3->low_frequency_factor) {
    fields->reject("high_freq_factor", "above low_freq_factor");
  }
  return rope;
}

void refuse_other_mathematics(const JsonFields& fields) {
  fields.require("hidden_act", "silu");
  for (const char* key : {"attention_bias", "mlp_bias", "rope_interleaved"}) fields.require(key, false);
  fields.require("sliding_window", nullptr);
  check_quantization_config(fields);
  fields.require("partial_rotary_factor", 1);
  if (const Json* kinds = fields.find("layer_types")) {
    if (!std::all_of(kinds->begin(), kinds->end(),
                     [](const Json& kind) { return kind == "full_attention"; })) {
      fields.reject("layer_types", "full_attention throughout");
    }
  }
  if (const Json* dropout = fields.find("attention_dropout"); dropout != nullptr && *dropout != 0) {
    warn("{}: attention_dropout is not applied", fields.source());
  }
  if (fields.find("auto_map") != nullptr)
    warn("{}: the model's own code (auto_map) is not run", fields.source());
}

DecoderConfig read_transformers_config(const Path& file) {
  const Json json = read_json_object(file);
  const JsonFields fields(json, file.string());
  const Family& family = family_of(fields);
  refuse_other_mathematics(fields);

  DecoderConfig config;
  config.vocabulary = fields.count("vocab_size");
  config.width = fields.count("hidden_size");
  config.mlp_width = fields.count("intermediate_size");
  config.layers = fields.count("num_hidden_layers");
  config.heads = fields.count("num_attention_heads");
  config.kv_heads = fields.count("num_key_value_heads", config.heads);
  config.head_size = fields.count("head_dim", config.width / config.heads);
  config.context = fields.count("max_position_embeddings", family.context);
  config.norm_epsilon = static_cast<float>(fields.positive("rms_norm_eps", family.norm_epsilon));
  config.tied_embeddings = fields.flag("tie_word_embeddings", family.tied_embeddings);
  config.rope = read_rope(fields, family, config.context);

  if (config.layers > kMaxLayers) fields.reject("num_hidden_layers", fmt::format("at most {}", kMaxLayers));
  if (config.heads % config.kv_heads != 0)
    fields.reject("num_key_value_heads", "a divisor of num_attention_heads");
  return config;
}

}  // namespace

Path config_file(const Path& folder) {
  std::error_code ignored;
  const auto holds = [&](const char* name) { return exists(symlink_status(folder / name, ignored)); };
  return folder / (holds(kMetaParamsFile) && !holds("config.json") ? kMetaParamsFile : "config.json");
}

DecoderConfig read_decoder_config(const Path& file) {
  const DecoderConfig config =
      file.filename() == kMetaParamsFile ? read_meta_params(file) : read_transformers_config(file);
  if (config.head_size < 2 || config.head_size % 2 != 0 || config.head_size > ops::kMaxHeadSize) {
    fail("{}: the head size is {}, but must be even and at most {}", file.string(), config.head_size,
         ops::kMaxHeadSize);
  }
  return config;
}

std::optional<int64_t> stated_context(const Path& file) {
  if (!std::filesystem::exists(file)) return std::nullopt;
  if (file.filename() == kMetaParamsFile) return read_meta_params(file).context;
  const Json json = read_json_object(file);
  const JsonFields fields(json, file.string());
  if (fields.find("max_position_embeddings") == nullptr) return std::nullopt;
  return fields.count("max_position_embeddings");
}

}  // namespace temper
