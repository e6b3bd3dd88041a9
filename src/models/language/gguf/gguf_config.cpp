#include "models/language/gguf/gguf_model.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "base/error.h"
#include "models/language/config_reader.h"
#include "models/language/gguf/gguf_keys.h"

namespace temper {
namespace {

// If set, each of these makes another kind of model than a plain causal decoder, unless it is the family's
// own.
constexpr std::array kForeignKeys{"expert_count",
                                  "pooling_type",
                                  "attention.max_alibi_bias",
                                  "attention.clamp_kqv",
                                  "nextn_predict_layers",
                                  "rope.dimension_sections",
                                  "rope.scaling.yarn_log_multiplier"};

// Makes a config.json of the keys that every architecture has, and has the family read its own.
class ConfigFromGguf {
 public:
  explicit ConfigFromGguf(const GgufFile& file)
      : family_(gguf_family(file.metadata)), architecture_(family_.gguf), keys_(file, architecture_.name) {}

  GgufConfig read() {
    if (!keys_.flag("attention.causal", true))
      fail("{} is false, but Temper runs only causal models", keys_.key("attention.causal"));
    keys_.json = {{"architectures", Json::array({family_.architecture})}, {"model_type", family_.model_type}};
    read_sizes();
    read_rope();
    if (architecture_.read != nullptr) architecture_.read(keys_);
    keys_.json["pad_token_id"] = nullptr;  // Transformers' default may lie beyond the vocabulary
    config_.fingerprinted = keys_.json.dump();
    if (!keys_.json.contains("sliding_window")) read_plain_window();
    keys_.refuse_unread_keys();
    config_.json = std::move(keys_.json);
    return std::move(config_);
  }

 private:
  // That of the first layer that has one. Where layers differ, the family reads the list.
  int64_t size_in_layers(const char* name, std::optional<int64_t> otherwise) {
    const std::vector<int64_t> sizes = keys_.counts(name, otherwise);
    if (!architecture_.per_layer_sizes && std::ranges::min(sizes) != std::ranges::max(sizes))
      fail("expected {} to be the same for all layers", keys_.key(name));
    return *std::ranges::find_if(sizes, [](int64_t size) { return size > 0; });
  }

  void read_sizes() {
    const auto embedding = keys_.file.tensors.find("token_embd.weight");
    if (embedding == keys_.file.tensors.end() || embedding->second.shape.size() != 2)
      fail("expected the matrix token_embd.weight{}",
           keys_.file.tensors.empty() ? ", but the file has no tensors" : "");
    keys_.blocks = keys_.count("block_count");
    const int64_t layers = keys_.blocks - keys_.count("nextn_predict_layers", 0);
    if (keys_.blocks > kMaxLayers) fail("expected at most {} layers, found {}", kMaxLayers, keys_.blocks);
    const int64_t width = keys_.count("embedding_length");
    const int64_t heads = keys_.count("attention.head_count");
    const int64_t head_size = keys_.count("attention.key_length", std::max<int64_t>(width / heads, 1));
    if (const int64_t size = keys_.count("attention.value_length", head_size); size != head_size)
      fail("expected values as long as keys ({}), found {}", head_size, size);
    keys_.json.update(
        {{"vocab_size", embedding->second.shape[0]},
         {"hidden_size", width},
         {"intermediate_size",
          size_in_layers("feed_forward_length", keys_.has("expert_feed_forward_length")
                                                    ? std::optional(keys_.count("expert_feed_forward_length"))
                                                    : std::nullopt)},
         {"num_hidden_layers", layers},
         {"num_attention_heads", heads},
         {"num_key_value_heads", size_in_layers("attention.head_count_kv", heads)},
         {"head_dim", head_size},
         {"max_position_embeddings", keys_.count("context_length")},
         {"rms_norm_eps", keys_.real("attention.layer_norm_rms_epsilon")},
         {"tie_word_embeddings", !keys_.file.tensors.contains("output.weight")}});
    rotated_ = keys_.count("rope.dimension_count", head_size);
    if (rotated_ == head_size) return;
    if (!architecture_.partial_rope || rotated_ > head_size)
      fail("expected {} to be the head size, {}, found {}", keys_.key("rope.dimension_count"), head_size,
           rotated_);
    // Transformers rounds the product down.
    const double share = static_cast<double>(rotated_) / static_cast<double>(head_size);
    const bool exact = static_cast<int64_t>(share * static_cast<double>(head_size)) == rotated_;
    keys_.json["partial_rotary_factor"] = exact ? share : std::nextafter(share, 1.0);
  }

  // Empty if the file, or llama.cpp's code for its architecture, has no such tensor.
  std::vector<float> divisors(const std::string& name) {
    const auto found = keys_.file.tensors.find(name);
    if (found == keys_.file.tensors.end() || !architecture_.long_rope) return {};
    const HostTensor& tensor = found->second;
    if (tensor.shape != std::vector{rotated_ / 2})
      fail("expected the tensor {} to have the shape [{}], found {}", name, rotated_ / 2, tensor.shape);
    std::vector<float> values = tensor.to_floats();
    if (!std::all_of(values.begin(), values.end(),
                     [](float value) { return std::isnormal(value) && value > 0; }))
      fail("expected positive numbers in the tensor {}", name);
    config_.tensors.push_back(name);
    return values;
  }

  // Llama 3's scaling if that is what they are. LongRoPE with the same factors twice can say any others.
  Json scaling_for(const std::vector<float>& divisors, double theta, int64_t context) const {
    const double factor = as_written(*std::max_element(divisors.begin(), divisors.end()));
    const auto wanted = rope_frequencies({.theta = theta, .divisors = divisors}, rotated_);
    const auto given =
        rope_frequencies({.theta = theta, .llama3 = Llama3Scaling{factor, 1, 4, 8192}}, rotated_);
    if (std::equal(wanted.begin(), wanted.end(), given.begin(),
                   [](float a, float b) { return std::abs(a - b) <= 1e-5F * a; })) {
      return {{"rope_type", "llama3"},
              {"factor", factor},
              {"low_freq_factor", 1.0},
              {"high_freq_factor", 4.0},
              {"original_max_position_embeddings", 8192}};
    }
    return {{"rope_type", "longrope"}, {"short_factor", divisors},
            {"long_factor", divisors}, {"factor", 1.0},
            {"attention_factor", 1.0}, {"original_max_position_embeddings", context}};
  }

  void read_rope() {
    const double theta = keys_.real("rope.freq_base", 10000);
    const auto* stated = keys_.file.metadata.find<std::string>(keys_.key("rope.scaling.type"));
    const std::string type = stated != nullptr ? *stated : "linear";
    if (type != "none" && type != "linear" && type != "yarn" && type != "longrope")
      fail("unknown RoPE type {:?}: Temper has none, linear, yarn and longrope", type.substr(0, 60));
    double factor = keys_.real("rope.scaling.factor", keys_.real("rope.scale_linear", 1));
    if (factor == 0 || type == "none") factor = 1;
    const double magnitude = keys_.real("rope.scaling.attn_factor", 1);
    const int64_t context = keys_.count("context_length");
    const int64_t original = keys_.count("rope.scaling.original_context_length", context);
    if (keys_.real("rope.scaling.yarn_ext_factor", 1) != 1)
      fail("expected {} to be 1, found another extrapolation", keys_.key("rope.scaling.yarn_ext_factor"));

    Json scaling;
    config_.decoder.rope.divisors = divisors("rope_freqs.weight");
    const std::vector<float> longer = divisors("rope_factors_long.weight");
    if (!config_.tensors.empty() && (factor != 1 || type == "yarn" || config_.tensors.size() > 1))
      fail("expected one kind of RoPE scaling, found the tensor {} and another", config_.tensors[0]);
    if (!longer.empty()) {
      const std::vector<float> shorter = divisors("rope_factors_short.weight");
      if (shorter.empty()) fail("the tensor rope_factors_short.weight is missing");
      scaling = {{"rope_type", "longrope"},
                 {"short_factor", shorter},
                 {"long_factor", longer},
                 {"attention_factor", magnitude},
                 {"original_max_position_embeddings", original}};
    } else if (type == "yarn") {
      const auto grown = [&](double by) { return 1 + 0.1 * by * std::log(std::max(factor, 1.0)); };
      scaling = {{"rope_type", "yarn"},
                 {"factor", factor},
                 {"original_max_position_embeddings", original},
                 {"attention_factor",
                  magnitude * grown(1) / grown(keys_.real("rope.scaling.yarn_log_multiplier", 0))},
                 {"beta_fast", keys_.real("rope.scaling.yarn_beta_fast", 32)},
                 {"beta_slow", keys_.real("rope.scaling.yarn_beta_slow", 1)},
                 {"truncate", keys_.flag("rope.scaling.yarn_truncate", !architecture_.any_yarn)}};
    } else if (magnitude != 1) {
      fail("{} is {}, but the RoPE is neither YaRN nor LongRoPE", keys_.key("rope.scaling.attn_factor"),
           magnitude);
    } else if (!config_.tensors.empty()) {
      scaling = scaling_for(config_.decoder.rope.divisors, theta, context);
    } else if (factor != 1) {
      scaling = {{"rope_type", "linear"}, {"factor", factor}};
    }
    keys_.json["rope_theta"] = theta;
    if (!scaling.is_null()) keys_.json["rope_scaling"] = scaling;
  }

  // A window that llama.cpp does not apply. The file does not say which layers have it.
  void read_plain_window() {
    const int64_t window = keys_.count("attention.sliding_window", 0);
    if (window == 0 || window >= keys_.count("context_length")) return;
    if (architecture_.take_window != nullptr && architecture_.take_window(keys_.json, window)) return;
    keys_.json["max_position_embeddings"] = window;
    config_.remark = fmt::format(
        "the context is its sliding window, {} tokens, as it does not say which layers have that", window);
  }

  const Family& family_;
  const GgufArchitecture& architecture_;
  GgufConfigReader keys_;
  GgufConfig config_;
  int64_t rotated_ = 0;  // values of a head
};

}  // namespace

const Family& gguf_family(const GgufMetadata& metadata) {
  if (const auto* type = metadata.find<std::string>("general.type"); type != nullptr && *type != "model")
    fail("expected a model, found a GGUF file of the type {:?}", type->substr(0, 60));
  const auto& architecture = metadata.at<std::string>("general.architecture");
  std::set<std::string_view> known;
  for (const Family& family : families()) {
    known.insert(family.gguf.name);
    if (family.gguf.name != architecture || !family.gguf.is_read) continue;
    for (const char* name : kForeignKeys) {
      const auto entry = metadata.values.find(architecture + "." + name);
      if (entry != metadata.values.end() && !is_unset(entry->second) &&
          std::ranges::count(family.gguf.own_keys, name) == 0)
        fail("{} is set, which makes another kind of model than Temper's {}", entry->first, architecture);
    }
    return family;
  }
  fail("unknown architecture {:?}: Temper runs {}", architecture.substr(0, 60), fmt::join(known, ", "));
}

GgufConfig read_gguf_config(const GgufFile& file, const std::string& source) {
  GgufConfig config = naming(source, [&] { return ConfigFromGguf(file).read(); });
  const std::vector<float> divisors = config.decoder.rope.divisors;
  config.decoder = parse_decoder_config(config.json, source);
  if (!divisors.empty()) config.decoder.rope = {.theta = config.decoder.rope.theta, .divisors = divisors};
  config.decoder.in_gguf_order = true;
  config.decoder.family.gguf.fused_experts = std::ranges::any_of(
      file.tensors, [](const auto& entry) { return entry.first.ends_with("ffn_gate_up_exps.weight"); });
  return config;
}

}  // namespace temper
