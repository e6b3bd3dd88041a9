#include "models/language/gguf/gguf_keys.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace temper {

bool is_unset(const GgufValue& value) {
  return value == GgufValue(false) || value == GgufValue(uint32_t{0}) || value == GgufValue(int64_t{0}) ||
         value == GgufValue(0.0F);
}

double as_written(float value) { return Json::parse(fmt::format("{}", value)).get<double>(); }

GgufConfigReader::GgufConfigReader(const GgufFile& file, std::string_view architecture)
    : file(file), prefix_(fmt::format("{}.", architecture)) {}

const std::string& GgufConfigReader::key(std::string_view name) {
  return *read_.insert(prefix_ + std::string(name)).first;
}

int64_t GgufConfigReader::count(std::string_view name, std::optional<int64_t> otherwise) {
  const std::optional<int64_t> value = file.metadata.whole_number(key(name));
  if (!value && !otherwise) file.metadata.refuse(key(name), int64_t{});
  if (value && (*value < (otherwise == 0 ? 0 : 1) || *value > 1 << 30))
    fail("expected {} to be from 1 to 2^30, found {}", key(name), *value);
  return value ? *value : *otherwise;
}

std::vector<int64_t> GgufConfigReader::counts(std::string_view name, std::optional<int64_t> otherwise) {
  const auto entry = file.metadata.values.find(key(name));
  const auto* listed =
      entry == file.metadata.values.end() ? nullptr : std::get_if<std::vector<int32_t>>(&entry->second);
  if (listed == nullptr) return std::vector<int64_t>(blocks, count(name, otherwise));
  if (std::ssize(*listed) != blocks || std::ranges::min(*listed) < 0 || std::ranges::max(*listed) == 0)
    fail("expected {} to list a number for each of {} layers", key(name), blocks);
  return {listed->begin(), listed->end()};
}

double GgufConfigReader::real(std::string_view name, std::optional<double> otherwise) {
  if (otherwise && !has(name)) return *otherwise;
  const float value = file.metadata.at<float>(key(name));
  if (!std::isfinite(value) || value < 0)
    fail("expected {} to be a positive number, found {}", key(name), value);
  return as_written(value);
}

bool GgufConfigReader::flag(std::string_view name, bool otherwise) {
  const bool* value = file.metadata.find<bool>(key(name));
  return value != nullptr ? *value : otherwise;
}

Json GgufConfigReader::by_layer(std::string_view name, int64_t period, const Json& yes, const Json& no) {
  const int64_t layers = json["num_hidden_layers"];
  const auto entry = file.metadata.values.find(key(name));
  const auto* listed =
      entry == file.metadata.values.end() ? nullptr : std::get_if<std::vector<int32_t>>(&entry->second);
  if (listed != nullptr && std::ssize(*listed) != blocks)
    fail("expected {} to list {} layers, found {}", key(name), blocks, listed->size());
  if (listed == nullptr && entry != file.metadata.values.end()) period = count(name, 0);
  Json list;
  for (int64_t i = 0; i < layers; ++i)
    list.push_back((listed != nullptr ? (*listed)[i] != 0 : period == 0 || (i + 1) % period != 0) ? yes : no);
  return list;
}

void GgufConfigReader::read_biases() {
  json["attention_bias"] = file.tensors.contains("blk.0.attn_q.bias");
  json["mlp_bias"] = file.tensors.contains("blk.0.ffn_up.bias");
}

void GgufConfigReader::read_experts(const char* used_key, const char* width_key) {
  json["num_experts"] = count("expert_count");
  json[used_key] = count("expert_used_count");
  const int64_t width = count("expert_feed_forward_length", json["intermediate_size"].get<int64_t>());
  json[width_key] = width;
}

void GgufConfigReader::read_soft_cap(const char* name, double otherwise) {
  const double value = real(name, otherwise);
  json[name] = value > 0 ? Json(value) : Json();
}

void GgufConfigReader::read_query_scalar(const GgufArchitecture& architecture) {
  const int64_t scalar = json["num_hidden_layers"] == architecture.layers_of_wide_scale
                             ? count("embedding_length") / count("attention.head_count")
                             : json["head_dim"].get<int64_t>();
  json["query_pre_attn_scalar"] = scalar;
}

void GgufConfigReader::read_windows(int64_t window, int64_t period) {
  json["sliding_window"] = window > 0 ? window : count("context_length");
  const Json types = by_layer("attention.sliding_window_pattern", period,
                              window > 0 ? "sliding_attention" : "full_attention", "full_attention");
  json["layer_types"] = types;
}

void GgufConfigReader::refuse_unread_keys() {
  // These say nothing that is used: the embeddings give the vocabulary, and no norm here is a LayerNorm.
  for (const char* name :
       {"vocab_size", "rope.scaling.finetuned", "tensor_data_layout", "attention.layer_norm_epsilon"})
    key(name);
  for (const auto& [name, value] : file.metadata.values) {
    if (name.starts_with(prefix_) && !read_.contains(name) && !is_unset(value))
      fail(
          "the key {:?} may change the model's mathematics, and Temper does not apply it; use the original "
          "checkpoint",
          name);
  }
}

void GgufKeys::list(const char* name, int64_t layers, const std::function<int64_t(int64_t)>& of_layer) {
  std::vector<int32_t> values(layers);
  for (int64_t layer = 0; layer < layers; ++layer) values[layer] = static_cast<int32_t>(of_layer(layer));
  set(name, std::move(values));
}

}  // namespace temper
