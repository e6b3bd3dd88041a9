// A layer's tensors, by their names in Hugging Face checkpoints, and their places in memory.

#include "models/decoder_layer.h"

#include <algorithm>

#include "base/error.h"
#include "base/integers.h"
#include "base/quantize.h"

namespace temper {
namespace {

constexpr int64_t kWeightAlignment = 256;

std::string layer_name(int64_t layer) { return fmt::format("model.layers.{}.", layer); }

// Calls visit() for each of the layer's tensors that lies in its block.
template <class Visit>
void for_each_in_block(DecoderLayer& layer, bool floats_are_mapped, Visit visit) {
  for (nn::Linear* linear : layer.linears()) {
    if (linear->joined) visit(linear->joined);
    for (nn::Projection& projection : linear->projections) {
      if (!floats_are_mapped || is_quantized(projection.weight.type)) visit(projection.weight);
    }
  }
}

// Gives the weights their types, shapes and offsets in a block, whose size so far is `block_bytes`.
nn::Linear lay_out(const WeightLoader& load, const std::vector<ProjectionShape>& shapes,
                   int64_t& block_bytes) {
  const auto place = [&](Tensor& tensor) {
    tensor.offset = std::exchange(block_bytes, round_up(block_bytes + tensor.extent(), kWeightAlignment));
  };
  const DType dense = load.backend.activation_type();
  nn::Linear linear;
  int64_t column = 0;
  bool all_dense = true;
  for (const auto& [name, out, in] : shapes) {
    const DType stored = load.weights.type_of(name + ".weight");
    const DType type = is_quantized(stored) ? stored : load.placement.quantize.value_or(dense);
    const Tensor weight{nullptr, 0, type, out, in, is_quantized(type) ? in : round_up(in, kRowAlignment)};
    linear.projections.push_back({name, weight, {column, out}});
    column += round_up(out, kRowAlignment);
    all_dense &= !is_quantized(type);
  }
  if (all_dense && linear.can_be_joined() && !load.backend.maps_weights()) {
    linear.joined =
        linear.bordered_shape(dense, std::ssize(shapes) * round_up(load.placement.lora_rank, kRowAlignment));
    place(linear.joined);
  }
  for (auto& [name, weight, columns, lora] : linear.projections) {
    if (linear.joined) {
      weight = linear.joined.slice_rows(columns.first, columns.count).slice_cols(0, weight.cols);
    } else if (is_quantized(weight.type) || !load.backend.maps_weights()) {
      place(weight);
    }
  }
  return linear;
}

void fill(const WeightLoader& load, nn::Projection& projection, DecoderLayer& layer) {
  const std::string name = projection.name + ".weight";
  Tensor& weight = projection.weight;
  const HostTensor stored = load.take(name, {weight.rows, weight.cols});
  if (!is_quantized(weight.type) && load.backend.maps_weights()) {
    weight = load.backend.load_weight(stored);
    layer.mapped.push_back(stored);
    layer.mapped_bytes += stored.bytes();
    return;
  }
  if (load.backend.measuring()) return;
  const bool as_stored = is_quantized(stored.type) || !is_quantized(weight.type);
  load.backend.write_weight(weight,
                            as_stored ? stored : naming(name, [&] { return quantize(stored, weight.type); }));
  release_pages(stored);
}

}  // namespace

std::array<std::vector<ProjectionShape>, 4> projection_shapes(const DecoderConfig& config, int64_t layer) {
  const std::string attention = layer_name(layer) + "self_attn.";
  const std::string mlp = layer_name(layer) + "mlp.";
  const int64_t width = config.width;
  const int64_t q_width = config.heads * config.head_size;
  const int64_t kv_width = config.kv_heads * config.head_size;
  return {{{{attention + "q_proj", q_width, width},
            {attention + "k_proj", kv_width, width},
            {attention + "v_proj", kv_width, width}},
           {{attention + "o_proj", width, q_width}},
           {{mlp + "gate_proj", config.mlp_width, width}, {mlp + "up_proj", config.mlp_width, width}},
           {{mlp + "down_proj", width, config.mlp_width}}}};
}

DecoderLayer DecoderLayer::moved_to(const Tensor& copy) const {
  DecoderLayer moved = *this;
  moved.block = copy;
  for_each_in_block(moved, !mapped.empty(), [&](Tensor& tensor) {
    tensor.buffer = copy.buffer;
    tensor.offset += copy.offset - block.offset;
    tensor.on_host = copy.on_host;
  });
  return moved;
}

HostTensor WeightLoader::take(const std::string& name, const std::vector<int64_t>& shape) const {
  return backend.measuring() ? HostTensor{weights.type_of(name), shape} : weights.take(name, shape);
}

Tensor WeightLoader::norm(const std::string& module) const {
  const HostTensor stored = take(module + ".weight", {config.width});
  Tensor tensor = backend.allocate(DType::kF32, 1, config.width);
  backend.write(tensor, stored.type, stored.data);
  return tensor;
}

DecoderLayer WeightLoader::layer(int64_t index) const {
  DecoderLayer layer{norm(layer_name(index) + "input_layernorm"),
                     norm(layer_name(index) + "post_attention_layernorm")};
  const auto shapes = projection_shapes(config, index);
  int64_t bytes = 0;
  for (size_t i = 0; i < shapes.size(); ++i) *layer.linears()[i] = lay_out(*this, shapes[i], bytes);
  if (bytes > 0) {
    const bool on_host = index < placement.streamed_layers;
    layer = layer.moved_to(on_host ? backend.allocate_on_host(DType::kU8, 1, bytes)
                                   : backend.allocate(DType::kU8, 1, bytes));
  }
  for (nn::Linear* linear : layer.linears()) {
    for (nn::Projection& projection : linear->projections) fill(*this, projection, layer);
  }
  return layer;
}

}  // namespace temper
