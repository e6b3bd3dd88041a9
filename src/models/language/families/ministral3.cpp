// Ministral 3: Mistral with YaRN, and queries that grow beyond the original context.

#include "base/error.h"
#include "base/json.h"
#include "models/language/config_reader.h"
#include "models/language/gguf/gguf_keys.h"
#include "models/language/mlx_config.h"

namespace temper::ministral3 {
namespace {

constexpr const char* kGrowthKey = "llama_4_scaling_beta";

void read(ConfigReader& reader) {
  const JsonFields& fields = reader.fields;
  mistral::family().read(reader);
  reader.expect_stated_rope();
  const JsonFields rope = fields.section(fields.object("rope_scaling") ? "rope_scaling" : "rope_parameters");
  if (const double rate = rope.number(kGrowthKey, 0, 100).value_or(0); rate > 0)
    reader.config.query_growth = {rate, rope.count("original_max_position_embeddings")};
}

void read_gguf(GgufConfigReader& keys) {
  Json rope = keys.json.value("rope_scaling", Json({{"rope_type", "default"}}));
  rope["rope_theta"] = keys.json["rope_theta"];
  rope[kGrowthKey] = keys.real("attention.temperature_scale", 0);
  rope["original_max_position_embeddings"] =
      keys.count("rope.scaling.original_context_length", keys.count("context_length"));
  keys.json.erase("rope_scaling");
  keys.json["rope_parameters"] = rope;
}

void write_gguf(const DecoderConfig& config, GgufKeys& keys) {
  if (!config.query_growth) return;
  keys.real("attention.temperature_scale", config.query_growth->rate);
  keys.count("rope.scaling.original_context_length", config.query_growth->period);
}

void write_mlx(const DecoderConfig& config, Json& settings) {
  Json rope = mlx_rope_parameters(config.rope);
  const QueryGrowth growth = config.query_growth.value_or(QueryGrowth{0, config.context});
  rope[kGrowthKey] = growth.rate;
  rope.emplace("original_max_position_embeddings", growth.period);
  state_rope_parameters(rope, settings);
}

}  // namespace

Family family() {
  return {.model_type = "ministral3",
          .architecture = "Ministral3ForCausalLM",
          .defaults = R"({"hidden_act": "silu", "max_position_embeddings": 262144, "num_key_value_heads": 8,
                          "head_dim": 128, "rms_norm_eps": 1e-5})",
          .read = read,
          .gguf = {.name = "mistral3",
                   .adjacent_rope = true,
                   .own_keys = {"rope.scaling.yarn_log_multiplier"},
                   .read = read_gguf,
                   .write = write_gguf},
          .mlx = {.windows = MlxArchitecture::Windows::kListed, .rope_parameters = true, .write = write_mlx},
          .multimodal_type = "mistral3",
          .always_multimodal = true,
          .vision_prefixes = {"vision_tower.", "multi_modal_projector."}};
}

}  // namespace temper::ministral3
