// The decoder's tensors, by their names in Hugging Face checkpoints.

#include "base/error.h"
#include "base/log.h"
#include "models/decoder.h"

namespace temper {
namespace {

struct Loader {
  Backend& backend;
  Weights& weights;

  Tensor norm(const std::string& module, int64_t width) const {
    const HostTensor stored = weights.take(module + ".weight", {width});
    Tensor tensor = backend.allocate(DType::kF32, 1, width);
    backend.write(tensor, stored.type, stored.data);
    return tensor;
  }

  // Each output is a module's name below `parent` and its width.
  nn::Linear linear(const std::string& parent, int64_t in,
                    std::initializer_list<std::pair<const char*, int64_t>> outputs) const {
    nn::Linear layer;
    for (const auto& [name, out] : outputs) {
      const std::string module = parent + name;
      layer.projections.push_back({module, backend.load_weight(weights.take(module + ".weight", {out, in}))});
    }
    return layer;
  }
};

}  // namespace

Decoder::Decoder(Backend& backend, const DecoderConfig& config, Weights& weights)
    : backend_(backend), config_(config) {
  const Loader load{backend, weights};
  const int64_t width = config.width;
  const int64_t q_width = config.heads * config.head_size;
  const int64_t kv_width = config.kv_heads * config.head_size;

  const HostTensor embedding = weights.take("model.embed_tokens.weight", {config.vocabulary, width});
  embedding_ = head_ = backend.load_weight(embedding);
  if (!config.tied_embeddings || weights.differs("lm_head.weight", embedding)) {
    if (config.tied_embeddings)
      warn("the configuration ties the head to the embeddings, but lm_head.weight differs; using it");
    head_ = backend.load_weight(weights.take("lm_head.weight", embedding.shape));
  }
  for (int64_t i = 0; i < config.layers; ++i) {
    const std::string layer = fmt::format("model.layers.{}.", i);
    layers_.push_back({
        load.norm(layer + "input_layernorm", width),
        load.norm(layer + "post_attention_layernorm", width),
        load.linear(layer + "self_attn.", width,
                    {{"q_proj", q_width}, {"k_proj", kv_width}, {"v_proj", kv_width}}),
        load.linear(layer + "self_attn.", q_width, {{"o_proj", width}}),
        load.linear(layer + "mlp.", width, {{"gate_proj", config.mlp_width}, {"up_proj", config.mlp_width}}),
        load.linear(layer + "mlp.", config.mlp_width, {{"down_proj", width}}),
    });
  }
  final_norm_ = load.norm("model.norm", width);
  weights.finish();
}

std::vector<nn::Linear*> Decoder::linears() {
  std::vector<nn::Linear*> all;
  for (Layer& layer : layers_)
    all.insert(all.end(), {&layer.qkv, &layer.attention_out, &layer.gate_up, &layer.down});
  return all;
}

void Decoder::attach(Adapter adapter, bool trained) {
  adapter_.emplace(backend_, linears(), std::move(adapter), trained);
}

void Decoder::allow_positions(int64_t count) {
  if (count <= rope_table_.rows) return;
  rope_table_ = backend_.allocate(DType::kF32, count, config_.head_size);
  backend_.write(rope_table_, rope_table(rope_frequencies(config_.rope, config_.head_size), count));
}

KvCache Decoder::make_cache(int64_t capacity) {
  const DType type = backend_.activation_type();
  const int64_t width = config_.kv_heads * config_.head_size;
  const int64_t bytes = 2 * config_.layers * capacity * width * size_of(type);
  if (const int64_t available = backend_.available_bytes(); bytes > available) {
    fail("a context of {} tokens needs {}, but {} has {} free: lower --context or -n", capacity,
         format_bytes(bytes), backend_.info().id, format_bytes(available));
  }
  allow_positions(capacity);
  KvCache cache;
  for (int64_t i = 0; i < config_.layers; ++i) {
    cache.keys.push_back(backend_.allocate(type, capacity, width));
    cache.values.push_back(backend_.allocate(type, capacity, width));
  }
  return cache;
}

}  // namespace temper
