#include "checkpoints/quantization_config.h"

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "formats/mlx.h"

namespace temper {
namespace {

[[noreturn]] void refuse_quantization(const JsonFields& fields, const std::string& method) {
  fail(
      "{}: weights quantised with {} are not supported (those of bitsandbytes, FP8, MXFP4 and MLX are): use "
      "the "
      "original model, with --quantize if need be",
      fields.source(), method);
}

void check_fp8_block(const JsonFields& fields, const char* key) {
  const Json* block = fields.find(key);
  if (block != nullptr && *block != Json::array({128, 128}) && *block != Json::array({1, 128}))
    fields.reject(key, "[128, 128] or [1, 128]");
}

void tell_of_fp8_activations(const JsonFields& fields) {
  inform("{}: only the weights are FP8: activations are not quantised, and any scales of theirs are not used",
         fields.source());
}

void check_fp8(const JsonFields& fields) {
  check_fp8_block(fields, "weight_block_size");
  fields.require("fmt", "e4m3");
  fields.require("scale_fmt", "float");
  fields.require("expert_dtype", "fp8");
  tell_of_fp8_activations(fields);
}

// Of its many schemes, only FP8 weights.
void check_compressed_tensors(const JsonFields& fields) {
  const std::string format = fields.text("format", "");
  if (format != "float-quantized" && format != "naive-quantized")
    refuse_quantization(fields, fmt::format("\"compressed-tensors\" in the format {}", to_text(format)));
  for (const char* key : {"kv_cache_scheme", "transform_config", "sparsity_config"}) {
    if (const Json* value = fields.find(key); value != nullptr && !value->empty())
      fields.reject(key, "empty");
  }
  const JsonFields groups = fields.section("config_groups");
  for (const auto& group : fields.at("config_groups").items()) {
    const JsonFields weights = groups.section(group.key().c_str()).section("weights");
    if (weights.text("type", "int") != "float") weights.reject("type", "\"float\"");
    weights.require("num_bits", 8);
    weights.require("symmetric", true);
    weights.allow_only("strategy", {"tensor", "channel", "block"});
    check_fp8_block(weights, "block_structure");
  }
  tell_of_fp8_activations(fields);
}

// NVIDIA's ModelOpt names the number format apart, and for a mixture by layer.
std::string number_format_in(const Json& settings) {
  const std::string text = to_text(settings);
  if (text.find("NVFP4\"") != std::string::npos) return " (NVFP4)";
  return settings.contains("quant_algo") ? fmt::format(" ({})", to_text(settings.at("quant_algo"))) : "";
}

// The bnb_4bit_* keys are not read, since each matrix has a quant_state of its own.
void check_settings_of(const JsonFields& config) {
  if (read_mlx_quantization(config)) return;  // MLX copies that to "quantization_config"
  const std::optional<JsonFields> fields = config.object("quantization_config");
  if (!fields) return;
  const bool eight_bits = fields->flag("load_in_8bit", false);
  const bool four_bits = fields->flag("load_in_4bit", false);
  // The oldest checkpoints have only these flags.
  const std::string method = fields->text("quant_method", eight_bits || four_bits ? "bitsandbytes" : "");
  if (method.empty()) config.reject("quantization_config", "an object with a \"quant_method\"");
  if (method == "fp8") return check_fp8(*fields);
  if (method == "compressed-tensors") return check_compressed_tensors(*fields);
  if (method != "bitsandbytes" && method != "mxfp4")
    refuse_quantization(config, to_text(method) + number_format_in(config.at("quantization_config")));
  if (eight_bits) {
    inform(
        "{}: activations are not quantised, as they are in bitsandbytes, so llm_int8_threshold has no effect",
        config.source());
  }
}

}  // namespace

bool has_mxfp4_experts(const JsonFields& config) {
  const std::optional<JsonFields> fields = config.object("quantization_config");
  return fields && fields->text("quant_method", "") == "mxfp4";
}

void check_quantization_config(const JsonFields& config) {
  const bool is_nested =
      config.find("quantization_config") == nullptr && config.find("quantization") == nullptr;
  check_settings_of(is_nested ? config.object("text_config").value_or(config) : config);
}

}  // namespace temper
