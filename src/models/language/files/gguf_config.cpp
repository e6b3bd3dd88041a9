#include "models/language/files/gguf_config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "base/error.h"

namespace temper {
namespace {

// If set, each of these makes another kind of model than a plain causal decoder.
constexpr std::array kForeignKeys{"expert_count",
                                  "pooling_type",
                                  "attention.max_alibi_bias",
                                  "attention.clamp_kqv",
                                  "nextn_predict_layers",
                                  "rope.dimension_sections",
                                  "rope.scaling.yarn_log_multiplier"};

// These say nothing that is used: the embeddings give the vocabulary, and no norm here is a LayerNorm.
constexpr std::array kIdleKeys{"vocab_size", "rope.scaling.finetuned", "tensor_data_layout",
                               "attention.layer_norm_epsilon"};

bool is_unset(const GgufValue& value) {
  return value == GgufValue(false) || value == GgufValue(uint32_t{0}) || value == GgufValue(int64_t{0}) ||
         value == GgufValue(0.0F);
}

// 1e-5f as 1e-5, not 9.99999974e-6.
double as_written(float value) { return Json::parse(fmt::format("{}", value)).get<double>(); }

class GgufConfigReader {
 public:
  explicit GgufConfigReader(const GgufFile& file)
      : file_(file),
        family_(gguf_family(file.metadata)),
        prefix_(fmt::format("{}.", family_.gguf_architecture)) {}

  GgufConfig read() {
    refuse_foreign_keys();
    json()["architectures"] = Json::array({family_.architecture});
    json()["model_type"] = family_.model_type;
    read_sizes();
    read_rope();
    if (is("llama") || is("smollm3")) {
      json()["attention_bias"] = file_.tensors.contains("blk.0.attn_q.bias");
      json()["mlp_bias"] = file_.tensors.contains("blk.0.ffn_up.bias");
    }
    if (is("smollm3")) json()["no_rope_layers"] = by_layer("attention.rope_pattern", 4, 1, 0);
    if (is("gemma2") || is("gemma3")) read_gemma();
    json()["pad_token_id"] = nullptr;  // Transformers' default may lie beyond the vocabulary
    config_.fingerprinted = json().dump();
    if (!json().contains("sliding_window")) read_plain_window();
    refuse_unread_keys();
    return std::move(config_);
  }

 private:
  Json& json() { return config_.json; }
  bool is(std::string_view architecture) const { return family_.gguf_architecture == architecture; }
  const std::string& key(std::string_view name) { return *read_.insert(prefix_ + std::string(name)).first; }

  // A key without a default is required.
  int64_t count(std::string_view name, std::optional<int64_t> otherwise = {}) {
    const std::optional<int64_t> value = file_.metadata.whole_number(key(name));
    if (!value && !otherwise) file_.metadata.refuse(key(name), int64_t{});
    if (value && (*value < (otherwise == 0 ? 0 : 1) || *value > 1 << 30))
      fail("expected {} to be from 1 to 2^30, found {}", key(name), *value);
    return value ? *value : *otherwise;
  }

  double real(std::string_view name, std::optional<double> otherwise = {}) {
    if (otherwise && !file_.metadata.values.contains(key(name))) return *otherwise;
    const float value = file_.metadata.at<float>(key(name));
    if (!std::isfinite(value) || value < 0)
      fail("expected {} to be a positive number, found {}", key(name), value);
    return as_written(value);
  }

  bool flag(std::string_view name, bool otherwise) {
    const bool* value = file_.metadata.find<bool>(key(name));
    return value != nullptr ? *value : otherwise;
  }

  // The key lists a flag for each layer, or gives the period after which one layer is a `no`.
  Json by_layer(std::string_view name, int64_t period, const Json& yes, const Json& no) {
    const auto entry = file_.metadata.values.find(key(name));
    const auto* listed =
        entry == file_.metadata.values.end() ? nullptr : std::get_if<std::vector<int32_t>>(&entry->second);
    if (listed != nullptr && std::ssize(*listed) != layers_)
      fail("expected {} to list {} layers, found {}", key(name), layers_, listed->size());
    if (listed == nullptr && entry != file_.metadata.values.end()) period = count(name, 0);
    Json list;
    for (int64_t i = 0; i < layers_; ++i)
      list.push_back((listed != nullptr ? (*listed)[i] != 0 : period == 0 || (i + 1) % period != 0) ? yes
                                                                                                    : no);
    return list;
  }

  void refuse_foreign_keys() {
    if (!flag("attention.causal", true))
      fail("{} is false, but Temper runs only causal models", key("attention.causal"));
  }

  void read_sizes() {
    const auto embedding = file_.tensors.find("token_embd.weight");
    if (embedding == file_.tensors.end() || embedding->second.shape.size() != 2)
      fail("expected the matrix token_embd.weight{}",
           file_.tensors.empty() ? ", but the file has no tensors" : "");
    layers_ = count("block_count");
    if (layers_ > kMaxLayers) fail("expected at most {} layers, found {}", kMaxLayers, layers_);
    width_ = count("embedding_length");
    heads_ = count("attention.head_count");
    head_size_ = count("attention.key_length", std::max<int64_t>(width_ / heads_, 1));
    if (const int64_t size = count("attention.value_length", head_size_); size != head_size_)
      fail("expected values as long as keys ({}), found {}", head_size_, size);
    json().update({{"vocab_size", embedding->second.shape[0]},
                   {"hidden_size", width_},
                   {"intermediate_size", count("feed_forward_length")},
                   {"num_hidden_layers", layers_},
                   {"num_attention_heads", heads_},
                   {"num_key_value_heads", count("attention.head_count_kv", heads_)},
                   {"head_dim", head_size_},
                   {"max_position_embeddings", count("context_length")},
                   {"rms_norm_eps", real("attention.layer_norm_rms_epsilon")},
                   {"tie_word_embeddings", !file_.tensors.contains("output.weight")}});
    rotated_ = count("rope.dimension_count", head_size_);
    if (rotated_ == head_size_) return;
    if (!is("phi3") || rotated_ > head_size_)
      fail("expected {} to be the head size, {}, found {}", key("rope.dimension_count"), head_size_,
           rotated_);
    // Transformers rounds the product down.
    const double share = static_cast<double>(rotated_) / static_cast<double>(head_size_);
    const bool exact = static_cast<int64_t>(share * static_cast<double>(head_size_)) == rotated_;
    json()["partial_rotary_factor"] = exact ? share : std::nextafter(share, 1.0);
  }

  // Empty if the file, or llama.cpp's code for its architecture, has no such tensor.
  std::vector<float> divisors(const std::string& name) {
    const auto found = file_.tensors.find(name);
    if (found == file_.tensors.end() || !(is("llama") || is("phi3"))) return {};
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
    const double theta = real("rope.freq_base", 10000);
    const auto* stated = file_.metadata.find<std::string>(key("rope.scaling.type"));
    const std::string type = stated != nullptr ? *stated : "linear";
    if (type != "none" && type != "linear" && type != "yarn" && type != "longrope")
      fail("unknown RoPE type {:?}: Temper has none, linear, yarn and longrope", type.substr(0, 60));
    double factor = real("rope.scaling.factor", real("rope.scale_linear", 1));
    if (factor == 0 || type == "none") factor = 1;
    const double magnitude = real("rope.scaling.attn_factor", 1);
    const int64_t context = count("context_length");
    const int64_t original = count("rope.scaling.original_context_length", context);
    if (real("rope.scaling.yarn_ext_factor", 1) != 1)
      fail("expected {} to be 1, found another extrapolation", key("rope.scaling.yarn_ext_factor"));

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
      scaling = {{"rope_type", "yarn"},
                 {"factor", factor},
                 {"original_max_position_embeddings", original},
                 {"attention_factor", magnitude * (1 + 0.1 * std::log(std::max(factor, 1.0)))},
                 {"beta_fast", real("rope.scaling.yarn_beta_fast", 32)},
                 {"beta_slow", real("rope.scaling.yarn_beta_slow", 1)},
                 {"truncate", flag("rope.scaling.yarn_truncate", true)}};
    } else if (magnitude != 1) {
      fail("{} is {}, but the RoPE is neither YaRN nor LongRoPE", key("rope.scaling.attn_factor"), magnitude);
    } else if (!config_.tensors.empty()) {
      scaling = scaling_for(config_.decoder.rope.divisors, theta, context);
    } else if (factor != 1) {
      scaling = {{"rope_type", "linear"}, {"factor", factor}};
    }
    json()["rope_theta"] = theta;
    if (!scaling.is_null()) json()["rope_scaling"] = scaling;
    if (is("phi3")) json()["original_max_position_embeddings"] = original;
  }

  void read_gemma() {
    const bool second = is("gemma2");
    // llama.cpp knows the two 27B models by their number of layers.
    json()["query_pre_attn_scalar"] = layers_ == (second ? 46 : 62) ? width_ / heads_ : head_size_;
    const auto cap = [&](const char* name, double otherwise) {
      const double value = real(name, otherwise);
      json()[name] = value > 0 ? Json(value) : Json();
    };
    if (second) cap("attn_logit_softcapping", 50);
    cap("final_logit_softcapping", second ? 30 : 0);

    const bool stated = file_.metadata.values.contains(key("attention.sliding_window"));
    const int64_t window = stated || !second ? count("attention.sliding_window", 0) : 4096;
    json()["sliding_window"] = window > 0 ? window : count("context_length");
    json()["layer_types"] = by_layer("attention.sliding_window_pattern", second ? 2 : 6,
                                     window > 0 ? "sliding_attention" : "full_attention", "full_attention");
    const double theta = json()["rope_theta"];
    const double local = real("rope.freq_base_swa", second ? theta : 10000);
    if (second && local != theta)
      fail("expected {} to be {}, as for all layers, found {}", key("rope.freq_base_swa"), theta, local);
    if (!second) json()["rope_local_base_freq"] = local;
  }

  // Mistral and Phi-3 have the window in every layer. In other families the file does not say which layers
  // do.
  void read_plain_window() {
    const int64_t window = count("attention.sliding_window", 0);
    if (window == 0 || window >= count("context_length")) return;
    const bool is_mistral = is("llama") && json()["attention_bias"] == false && json()["mlp_bias"] == false;
    if (is_mistral)
      json().update({{"architectures", Json::array({"MistralForCausalLM"})}, {"model_type", "mistral"}});
    if (is_mistral || is("phi3")) {
      json()["sliding_window"] = window;
      return;
    }
    json()["max_position_embeddings"] = window;
    config_.remark = fmt::format(
        "the context is its sliding window, {} tokens, as it does not say which layers have that", window);
  }

  void refuse_unread_keys() {
    for (const char* name : kIdleKeys) key(name);
    for (const auto& [name, value] : file_.metadata.values) {
      if (name.starts_with(prefix_) && !read_.contains(name) && !is_unset(value))
        fail(
            "the key {:?} may change the model's mathematics, and Temper does not apply it; use the original "
            "checkpoint",
            name);
    }
  }

  const GgufFile& file_;
  const Family& family_;
  std::string prefix_;
  std::set<std::string> read_;  // keys
  GgufConfig config_;
  int64_t layers_ = 0, width_ = 0, heads_ = 0, head_size_ = 0, rotated_ = 0;
};

}  // namespace

const Family& gguf_family(const GgufMetadata& metadata) {
  if (const auto* type = metadata.find<std::string>("general.type"); type != nullptr && *type != "model")
    fail("expected a model, found a GGUF file of the type {:?}", type->substr(0, 60));
  const auto& architecture = metadata.at<std::string>("general.architecture");
  std::set<std::string_view> known;
  for (const Family& family : families()) {
    known.insert(family.gguf_architecture);
    if (family.gguf_architecture != architecture) continue;
    for (const char* name : kForeignKeys) {
      const auto entry = metadata.values.find(architecture + "." + name);
      if (entry != metadata.values.end() && !is_unset(entry->second))
        fail("{} is set, but Temper runs only dense causal language models", entry->first);
    }
    return family;
  }
  fail("unknown architecture {:?}: Temper runs {}", architecture.substr(0, 60), fmt::join(known, ", "));
}

GgufConfig read_gguf_config(const GgufFile& file, const std::string& source) {
  GgufConfig config = naming(source, [&] { return GgufConfigReader(file).read(); });
  const std::vector<float> divisors = config.decoder.rope.divisors;
  config.decoder = parse_decoder_config(config.json, source);
  if (!divisors.empty()) config.decoder.rope = {.theta = config.decoder.rope.theta, .divisors = divisors};
  return config;
}

}  // namespace temper
