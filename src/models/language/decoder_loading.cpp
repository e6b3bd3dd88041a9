// What the decoder keeps in memory.

#include <algorithm>

#include "base/integers.h"
#include "checkpoints/merged_tensor.h"
#include "models/language/decoder.h"
#include "nn/lora.h"

namespace temper {
namespace {

// For a device that computes in bf16. A merged model in f16 or f32 has its tune in the bits that bf16 lacks,
// so rounding to nearest would give back much of the base.
class WeightsInBf16 final : public Weights {
 public:
  explicit WeightsInBf16(Weights& source) : source_(source) {}

  DType type_of(const std::string& name) const override { return source_.type_of(name); }
  HostTensor take(const std::string& name, const std::vector<int64_t>& shape) override {
    HostTensor stored = source_.take(name, shape);
    if (shape.size() < 2 || (stored.type != DType::kF16 && stored.type != DType::kF32)) return stored;
    return MergedTensor{.name = name, .base = std::move(stored), .stochastic = true}.as(DType::kBF16, 0);
  }

 private:
  Weights& source_;
};

}  // namespace

Decoder::Decoder(Backend& backend, const DecoderConfig& config, Weights& weights, const Placement& placement)
    : backend_(backend), config_(config), placement_(placement) {
  if (backend.has_matmul_library()) {
    margin_ = nn::spare_columns_for(3 * round_up(placement.lora_rank, kRowAlignment));
    placement_.decode_ahead = true;
  }
  WeightsInBf16 in_bf16(weights);
  const bool rounds = backend.activation_type() == DType::kBF16 && !placement.quantize;
  const WeightLoader load{backend, rounds ? in_bf16 : weights, config, placement};
  const auto table = [&](const HostTensor& stored) {
    Tensor tensor = backend.load_weight(stored);
    release_pages(stored);
    return tensor;
  };
  const HostTensor embedding =
      load.take(std::string(kEmbeddingModule) + ".weight", {config.vocabulary, config.width});
  head_ = table(config.tied_embeddings ? embedding
                                       : load.take(std::string(kHeadModule) + ".weight", embedding.shape));
  if (config.tied_embeddings) {
    embedding_ = head_;
  } else if (placement.embedding_on_host) {
    host_embedding_ = embedding;
  } else {
    embedding_ = table(embedding);
  }
  for (int64_t i = 0; i < config.layers; ++i) layers_.push_back(load.layer(i));
  final_norm_ = load.norm({.name = kFinalNormModule, .out = config.width});
  if (!backend.counting_only()) weights.finish();
}

// Of files, only the rows in use of a separate embedding table are read.
int64_t Decoder::mapped_bytes(bool in_files) const {
  if (!backend_.maps_weights()) return 0;
  return head_.extent() + (in_files || config_.tied_embeddings ? 0 : embedding_.extent()) +
         mapped_bytes_of(layers_, placement_.streamed_layers);
}

nn::RecomputedLayers Decoder::first_layers(int64_t recomputed) const {
  nn::RecomputedLayers first;
  for (int64_t i = 0; i < std::max(recomputed, placement_.streamed_layers); ++i)
    first.weights.push_back(layers_[i].block);
  return first;
}

std::shared_ptr<const DecoderLayer> Decoder::arrived(size_t index, const Tensor& block) const {
  return temper::arrived(layers_, placement_.streamed_layers, index, block);
}

std::vector<nn::Linear*> Decoder::linears() {
  std::vector<nn::Linear*> all;
  for (DecoderLayer& layer : layers_) {
    for (nn::Linear* linear : layer.linears()) all.push_back(linear);
  }
  return all;
}

void Decoder::attach(Adapter adapter, bool trained) {
  adapters_.clear();
  const LoraSet& adapter_in_use =
      adapters_.emplace_back(backend_, linears(), std::move(adapter), trained, config_);
  use_adapter(0);
  backend_.prepare([&] { adapter_in_use.reset_stored_b(); });
  adapter_in_use.reset_stored_b();
}

void Decoder::add_adapter(Adapter adapter) {
  if (adapters_.empty()) return attach(std::move(adapter), false);
  adapters_.emplace_back(backend_, linears(), std::move(adapter), false, config_);
  for (nn::Linear* linear : linears()) linear->stored_b = nn::StoredB::kUnknown;
  use_adapter(adapters_.size() - 1);
}

void Decoder::use_adapter(std::optional<size_t> index) {
  in_use_ = index;
  if (index) return adapters_.at(*index).bind();
  if (!adapters_.empty()) adapters_.front().unbind();
}

nn::Parameter Decoder::embedding() const {
  return in_use_ && adapter().embedding().working ? adapter().embedding()
                                                  : nn::Parameter{.working = embedding_};
}

nn::Parameter Decoder::head() const {
  return in_use_ && adapter().head().working ? adapter().head() : nn::Parameter{.working = head_};
}

void Decoder::allow_positions(int64_t count) {
  if (count <= positions_) return;
  positions_ = count;
  const auto table_of = [&](const RopeConfig& rope) {
    const int64_t size = config_.rotated_size();
    const int64_t short_rows = rope.long_rope ? std::min(count, rope.long_rope->original_context) : count;
    Tensor table = backend_.allocate(DType::kF32, short_rows < count ? short_rows + count : count, size);
    if (backend_.counting_only()) return table;
    backend_.write(table.slice_rows(0, short_rows),
                   rope_table(rope_frequencies(rope, size), short_rows, rope.magnitude));
    if (short_rows < count)
      backend_.write(table.slice_rows(short_rows, count),
                     rope_table(rope_frequencies(rope, size, true), count, rope.magnitude));
    return table;
  };
  rope_table_ = table_of(config_.rope);
  if (config_.window_rope) window_rope_table_ = table_of(*config_.window_rope);
}

KvCache Decoder::make_cache(int64_t capacity) const {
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

Tensor Decoder::make_offload_buffer(int64_t capacity, int64_t layers) const {
  return backend_.allocate_on_host(backend_.activation_type(), layers * capacity,
                                   nn::ActivationLayout{capacity, margin_}.stride_for(config_.width));
}

}  // namespace temper
