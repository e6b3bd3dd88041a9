// Gemma 4: Gemma 3 with wider heads in the global layers, a norm on the values and a stored scale for each
// layer. Some sizes add inputs for each layer, layers that use an earlier one's keys and values, or experts
// beside the MLP.
//
// The configuration's own head size and KV heads are those of the global layers.

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"
#include "models/blocks/per_layer_inputs.h"
#include "models/language/config_reader.h"
#include "models/language/dense_layer.h"
#include "models/language/gguf/gguf_keys.h"
#include "models/language/mlx_config.h"

namespace temper::gemma4 {
namespace {

int64_t first_sharing_layer(const DecoderConfig& config) {
  return config.layers - config.setting("num_kv_shared_layers");
}

// The last layer with keys of its own that is windowed as this one is, or -1.
int64_t source_of_keys(const DecoderConfig& config, int64_t index) {
  int64_t source = first_sharing_layer(config) - 1;
  while (source >= 0 && config.is_windowed(source) != config.is_windowed(index)) --source;
  return source;
}

// With one layer's sizes.
DecoderConfig config_of_layer(DecoderConfig config, int64_t index) {
  if (config.is_windowed(index)) {
    config.head_size = config.setting("window_head_size");
    config.kv_heads = config.setting("window_kv_heads");
  }
  if (index >= first_sharing_layer(config) && config.setting("use_double_wide_mlp") != 0)
    config.mlp_width *= 2;
  return config;
}

void settle_keys(const DecoderConfig& config, int64_t index, AttentionOptions& attention) {
  using enum AttentionOptions::Sharing;
  attention.shared_keys = config.is_windowed(index) ? 0 : 1;
  if (index >= first_sharing_layer(config)) {
    attention.sharing = kTakes;
    attention.qkv.resize(1);
    attention.k_norm = {};
    return;
  }
  if (first_sharing_layer(config) < config.layers && source_of_keys(config, index) == index)
    attention.sharing = kGives;
  if (!config.is_windowed(index) && config.setting("attention_k_eq_v") != 0) attention.qkv.resize(2);
  attention.v_norm = {.out = config.head_size};
}

std::shared_ptr<const Block> mlp_with_experts(const DecoderConfig& config, const DenseLayer& layer) {
  ExpertsOptions experts = layer.experts_at("", "router.proj");
  experts.router.is_parameter = false;
  experts.norm = layer.norm("pre_feedforward_layernorm_2", "pre_ffw_norm_2", config.width);
  experts.scales = layer.parameter("router.per_expert_scale", "ffn_down_exps.scale", config.experts.count);
  ParallelNorms norms{layer.norm("post_feedforward_layernorm_1", "post_ffw_norm_1", config.width),
                      layer.norm("post_feedforward_layernorm_2", "post_ffw_norm_2", config.width),
                      layer.parameter("router.scale", "ffn_gate_inp.scale", config.width)};
  norms.before_router.factor = 1 / config.embedding_scale;
  return parallel_experts_block(experts, layer.mlp, norms);
}

// With w for per_layer_width, a layer's input is (sqrt(w) row + norm(projection / sqrt(width))) / sqrt(2).
// The stream holds it divided by sqrt(w / 2), so that the table's rows go in as they are. Both divisors come
// before a norm, where they only change the epsilon.
std::shared_ptr<const Block> per_layer_start(const DecoderConfig& config) {
  const auto width = static_cast<float>(config.per_layer_width);
  return per_layer_start_block({"model.per_layer_model_projection", "per_layer_model_proj",
                                ModuleKind::kAuxiliary, config.layers * config.per_layer_width, config.width},
                               {.name = "model.per_layer_projection_norm",
                                .gguf_name = "per_layer_proj_norm",
                                .out = config.per_layer_width,
                                .factor = 1 / std::sqrt(width)},
                               config.norm_epsilon * static_cast<float>(config.width));
}

std::shared_ptr<const Block> per_layer_input(const DecoderConfig& config, const DenseLayer& layer,
                                             int64_t index) {
  const int64_t width = config.per_layer_width;
  return per_layer_input_block(
      {layer.projection("per_layer_input_gate", "inp_gate", width, config.width, false),
       layer.projection("per_layer_projection", "proj", config.width, width, false),
       layer.norm("post_per_layer_input_norm", "post_norm", config.width), index, config.activation,
       config.norm_epsilon * 2 / static_cast<float>(width)});
}

Layer make_layer(const DecoderConfig& model, int64_t index) {
  const DecoderConfig config = config_of_layer(model, index);
  DenseLayer layer(config, index);
  layer.add_head_norms().add_output_norms();
  settle_keys(config, index, layer.attention);
  Layer blocks;
  if (config.per_layer_width > 0 && index == 0) blocks.push_back(per_layer_start(config));
  blocks.push_back(attention_block(layer.attention));
  blocks.push_back(config.experts.count > 0 ? mlp_with_experts(config, layer) : gated_mlp_block(layer.mlp));
  if (config.per_layer_width > 0) blocks.push_back(per_layer_input(config, layer, index));
  blocks.push_back(layer_scale_block(layer.parameter("layer_scalar", "layer_output_scale.weight", 1)));
  return blocks;
}

// Transformers 5.27 saves the global layers' sizes under "per_layer_config", and earlier ones under two keys.
void read_head_sizes(ConfigReader& reader) {
  const JsonFields& fields = reader.fields;
  DecoderConfig& config = reader.config;
  const std::pair<int64_t, int64_t> windowed{config.head_size, config.kv_heads};
  check_head_size(config.head_size, fields.source());
  config.family_settings["window_head_size"] = std::to_string(config.head_size);
  config.family_settings["window_kv_heads"] = std::to_string(config.kv_heads);
  config.head_size = fields.count(reader.accept("global_head_dim"), 512);
  if (fields.flag(reader.claim("attention_k_eq_v"), false))
    config.kv_heads = fields.count(reader.accept("num_global_key_value_heads"), config.kv_heads);

  if (const std::optional<JsonFields> listed = fields.object(reader.accept("per_layer_config"))) {
    std::vector sizes(config.layers, windowed);
    for (const auto& [number, value] : fields.at("per_layer_config").items()) {
      const JsonFields layer = listed->section(number.c_str());
      size_t index = sizes.size();
      std::from_chars(number.data(), number.data() + number.size(), index);
      if (index >= sizes.size()) listed->refuse(number, "is no layer's number");
      sizes[index] = {layer.count("head_dim", windowed.first),
                      layer.count("num_key_value_heads", windowed.second)};
      layer.refuse_unknown_keys();
    }
    std::tie(config.head_size, config.kv_heads) = sizes.back();
    for (int64_t index = 0; index < config.layers; ++index) {
      if (sizes[index] != (config.is_windowed(index) ? windowed : sizes.back()))
        fields.reject("per_layer_config", "the same for all global layers, and leave the others alone");
    }
  }
  if (config.heads % config.kv_heads != 0)
    fields.reject("num_global_key_value_heads", "a divisor of num_attention_heads");
}

void read(ConfigReader& reader) {
  const JsonFields& fields = reader.fields;
  DecoderConfig& config = reader.config;
  config.embedding_scale = std::sqrt(static_cast<float>(config.width));
  config.query_scalar = 1;
  config.logit_cap = static_cast<float>(reader.positive_or_zero("final_logit_softcapping"));
  reader.read_attention_bias();
  reader.read_activation("hidden_activation");
  reader.has_head_norms = true;
  // Only an image's tokens see each other both ways.
  fields.allow_only(reader.accept("use_bidirectional_attention"), {"vision", false});
  reader.read_windows([](int64_t layer) { return (layer + 1) % 6 != 0; });
  if (!config.windowed.empty()) config.windowed.back() = false;  // as Transformers has it
  read_head_sizes(reader);

  fields.flag(reader.claim("use_double_wide_mlp"));
  const int64_t sharing = fields.whole(reader.claim("num_kv_shared_layers"), 0, config.layers - 1).value();
  config.family_settings["num_kv_shared_layers"] = std::to_string(sharing);
  for (int64_t index = config.layers - sharing; index < config.layers; ++index) {
    if (source_of_keys(config, index) < 0)
      fields.reject("num_kv_shared_layers", "so few that each kind of layer has keys to share");
  }

  config.per_layer_width =
      fields.whole(reader.accept("hidden_size_per_layer_input"), 0, ops::kMaxOddHeadSize).value();
  if (config.per_layer_width % kRowAlignment != 0)
    fields.reject("hidden_size_per_layer_input", fmt::format("a multiple of {}", kRowAlignment));
  if (config.per_layer_width > 0) config.per_layer_vocabulary = fields.count("vocab_size_per_layer_input");

  for (const char* key :
       {"num_experts", "top_k_experts", "moe_intermediate_size", "expert_intermediate_size"})
    reader.accept(key);
  if (fields.flag(reader.accept("enable_moe_block"), false))
    reader.read_experts("top_k_experts", "moe_intermediate_size");
  config.make_layer = make_layer;
}

// Some checkpoints keep the projections and norms of keys and values in layers that use another's.
bool is_unused(const DecoderConfig& config, std::string_view name) {
  const size_t digits = name.find_first_of("0123456789");
  int64_t index = 0;
  if (digits != std::string_view::npos)
    std::from_chars(name.data() + digits, name.data() + name.size(), index);
  return index >= first_sharing_layer(config) && index < config.layers &&
         std::ranges::any_of(
             std::array{"self_attn.k_", "self_attn.v_", ".attn_k.", ".attn_k_norm.", ".attn_v."},
             [&](const char* part) { return contains(name, part); });
}

// rope_freqs has 1 for the pairs that turn, and then kUnturnedDivisor.
Json gguf_rope(GgufConfigReader& keys) {
  const auto found = keys.file.tensors.find("rope_freqs.weight");
  if (found == keys.file.tensors.end()) fail("the tensor rope_freqs.weight is missing");
  const std::vector<float> divisors = found->second.to_floats();
  const auto turning = static_cast<double>(std::ranges::count(divisors, 1.0F));
  return {{"full_attention",
           {{"rope_type", "proportional"},
            {"rope_theta", keys.json["rope_theta"]},
            {"partial_rotary_factor", turning / static_cast<double>(divisors.size())}}},
          {"sliding_attention",
           {{"rope_type", "default"}, {"rope_theta", keys.real("rope.freq_base_swa", 10000)}}}};
}

void read_gguf(GgufConfigReader& keys) {
  Json& json = keys.json;
  keys.read_soft_cap("final_logit_softcapping", 0);
  keys.read_windows(keys.count("attention.sliding_window"), 6);
  const Json rope = gguf_rope(keys);
  json.erase("rope_scaling");
  json.erase("rope_theta");
  json["rope_parameters"] = rope;

  const int64_t head_size = keys.count("attention.key_length_swa"),
                sharing = keys.count("attention.shared_kv_layers", 0);
  for (const char* name : {"attention.value_length_swa", "rope.dimension_count_swa"}) {
    if (keys.count(name, head_size) != head_size)
      fail("expected {} to be the windowed layers' head size", keys.key(name));
  }
  const std::vector<int64_t> widths = keys.counts("feed_forward_length");
  int64_t global = 0;
  while (global + 1 < keys.blocks && json["layer_types"][global] != "full_attention") ++global;
  json.update({{"global_head_dim", json["head_dim"]},
               {"head_dim", head_size},
               {"num_global_key_value_heads", keys.counts("attention.head_count_kv").back()},
               {"attention_k_eq_v", !keys.file.tensors.contains(fmt::format("blk.{}.attn_v.weight", global))},
               {"num_kv_shared_layers", sharing},
               {"use_double_wide_mlp", widths.back() != widths.front()},
               {"hidden_size_per_layer_input", keys.count("embedding_length_per_layer_input", 0)}});
  if (const auto table = keys.file.tensors.find("per_layer_token_embd.weight");
      table != keys.file.tensors.end())
    json["vocab_size_per_layer_input"] = table->second.shape.front();
  if (keys.count("expert_count", 0) == 0) return;
  json["enable_moe_block"] = true;
  keys.read_experts("top_k_experts", "moe_intermediate_size");
}

void write_gguf(const DecoderConfig& config, GgufKeys& keys) {
  keys.list("attention.sliding_window_pattern", config.layers,
            [&](int64_t layer) { return config.is_windowed(layer); });
  keys.list("attention.head_count_kv", config.layers,
            [&](int64_t layer) { return config_of_layer(config, layer).kv_heads; });
  keys.list("feed_forward_length", config.layers,
            [&](int64_t layer) { return config_of_layer(config, layer).mlp_width; });
  for (const char* name :
       {"attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"})
    keys.count(name, config.setting("window_head_size"));
  keys.count("attention.shared_kv_layers", config.setting("num_kv_shared_layers"));
  keys.count("embedding_length_per_layer_input", config.per_layer_width);
}

// llama.cpp takes the last two layers with keys for a windowed and a global one.
std::string_view obstacle(const DecoderConfig& config) {
  const int64_t first = first_sharing_layer(config);
  if (config.window == 0 || config.rope.divisors.empty() || config.rope.long_rope ||
      config.rope.linear_factor != 1)
    return "this RoPE or these windows";
  if (config.qkv_bias) return "these biases";
  if (config.per_layer_width > 0 && config.per_layer_vocabulary != config.vocabulary)
    return "tokens that have no per-layer inputs";
  const bool as_assumed = first >= 2 && (first == config.layers ||
                                         (config.is_windowed(first - 2) && !config.is_windowed(first - 1)));
  return as_assumed ? "" : "these shared keys and values";
}

void write_mlx(const DecoderConfig& config, Json& settings) {
  settings.erase("per_layer_config");
  settings.update({{"head_dim", config.setting("window_head_size")},
                   {"num_key_value_heads", config.setting("window_kv_heads")},
                   {"global_head_dim", config.head_size},
                   {"num_global_key_value_heads", config.kv_heads},
                   {"layer_types", windowed_layer_types(config)}});
  settings.emplace("final_logit_softcapping", nullptr);
  state_rope_parameters(
      {{"full_attention", mlx_rope_parameters(config.rope)},
       {"sliding_attention", mlx_rope_parameters(config.window_rope.value_or(config.rope))}},
      settings);
}

std::string_view obstacle_in_mlx(const DecoderConfig& config) {
  const bool lacks_rows = config.per_layer_width > 0 && config.per_layer_vocabulary < config.vocabulary;
  return lacks_rows ? "tokens that have no per-layer inputs" : "";
}

}  // namespace

Family family() {
  return {.model_type = "gemma4_text",
          .architecture = "Gemma4ForCausalLM",
          .defaults = R"({"hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072,
                          "vocab_size": 262144, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                          "tie_word_embeddings": true, "sliding_window": 512, "attention_k_eq_v": false,
                          "num_kv_shared_layers": 0, "use_double_wide_mlp": false,
                          "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144,
                          "rope_parameters": {
                            "sliding_attention": {"rope_type": "default", "rope_theta": 10000},
                            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6,
                                               "partial_rotary_factor": 0.25}}})",
          .read = read,
          .gguf = {.name = "gemma4",
                   .gelu = true,
                   .logit_cap = GgufArchitecture::SoftCap::kOptional,
                   .own_scale = true,
                   .fused_experts = true,
                   .own_keys = {"expert_count"},
                   .long_rope = true,
                   .windows = true,
                   .window_theta = true,
                   .window_list = true,
                   .per_layer_sizes = true,
                   .read = read_gguf,
                   .write = write_gguf,
                   .obstacle = obstacle},
          .mlx = {.experts = "experts.switch_glu",
                  .gelu = MlxArchitecture::Gelu::kTanh,
                  .windows = MlxArchitecture::Windows::kOwn,
                  .rope_parameters = true,
                  .write = write_mlx,
                  .obstacle = obstacle_in_mlx},
          .overflows_f16 = true,
          .multimodal_type = "gemma4",
          .always_multimodal = true,
          .vision_prefixes = {"vision_tower.", "audio_tower.", "embed_vision.", "embed_audio.",
                              "vision_embedder."},
          .is_unused = is_unused};
}

}  // namespace temper::gemma4
