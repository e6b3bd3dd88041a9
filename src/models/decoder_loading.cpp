// What the decoder keeps in memory.

#include <algorithm>

#include "base/integers.h"
#include "models/decoder.h"

namespace temper {

Decoder::Decoder(Backend& backend, const DecoderConfig& config, Weights& weights, const Placement& placement)
    : backend_(backend), config_(config), placement_(placement) {
  if (backend.has_matmul_library()) {
    margin_ = nn::margin_for(3 * round_up(placement.lora_rank, kRowAlignment));
    placement_.decode_ahead = true;
  }
  const WeightLoader load{backend, weights, config, placement};
  const auto table = [&](const HostTensor& stored) {
    Tensor tensor = backend.load_weight(stored);
    release_pages(stored);
    return tensor;
  };
  const HostTensor embedding = load.take("model.embed_tokens.weight", {config.vocabulary, config.width});
  head_ = table(config.tied_embeddings ? embedding : load.take("lm_head.weight", embedding.shape));
  if (config.tied_embeddings) {
    embedding_ = head_;
  } else if (placement.embedding_on_host) {
    host_embedding_ = embedding;
  } else {
    embedding_ = table(embedding);
  }
  for (int64_t i = 0; i < config.layers; ++i) layers_.push_back(load.layer(i));
  final_norm_ = load.norm("model.norm");
  if (!backend.measuring()) weights.finish();
}

// Of files, only the rows in use of a separate embedding table are read, and two streamed layers at a time.
int64_t Decoder::mapped_bytes(bool in_files) const {
  if (!backend_.maps_weights()) return 0;
  int64_t bytes = head_.extent() + (in_files || config_.tied_embeddings ? 0 : embedding_.extent());
  for (size_t i = std::max<int64_t>(placement_.streamed_layers - 2, 0); i < layers_.size(); ++i)
    bytes += layers_[i].mapped_bytes;
  return bytes;
}

void Decoder::attach(Adapter adapter, bool trained) {
  std::vector<nn::Linear*> linears;
  for (DecoderLayer& layer : layers_) {
    for (nn::Linear* linear : layer.linears()) linears.push_back(linear);
  }
  adapter_.emplace(backend_, linears, std::move(adapter), trained);
  const auto reset_borders = [&] {
    for (nn::Linear* linear : linears) linear->reset_border(backend_, trained);
  };
  backend_.prepare(reset_borders);
  reset_borders();
}

void Decoder::allow_positions(int64_t count) {
  if (count <= rope_table_.rows) return;
  rope_table_ = backend_.allocate(DType::kF32, count, config_.head_size);
  if (backend_.measuring()) return;
  backend_.write(rope_table_, rope_table(rope_frequencies(config_.rope, config_.head_size), count));
}

KvCache Decoder::make_cache(int64_t capacity) {
  allow_positions(capacity);
  const auto room = [&] {
    return backend_.allocate(backend_.activation_type(), capacity, config_.kv_heads * config_.head_size);
  };
  KvCache cache;
  for (int64_t i = 0; i < config_.layers; ++i) {
    cache.keys.push_back(room());
    cache.values.push_back(room());
  }
  return cache;
}

Tensor Decoder::make_parking(int64_t capacity, int64_t layers) const {
  return backend_.allocate_on_host(backend_.activation_type(), layers * capacity,
                                   nn::Room{capacity, margin_}.stride_for(config_.width));
}

}  // namespace temper
