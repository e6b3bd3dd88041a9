#include "models/layer_weights.h"

#include "base/error.h"
#include "base/integers.h"
#include "checkpoints/merged_tensor.h"
#include "nn/lora.h"
#include "quant/quantize.h"

namespace temper {
namespace {

constexpr int64_t kWeightAlignment = 256;

// The types that a backend which maps weights uses as they lie in their files.
bool lies_in_file(DType type) { return !is_quantized(type) || is_gguf_type(type); }

// Gives the weights their types, shapes and offsets in a buffer, whose size so far is `buffer_bytes`.
nn::Linear lay_out(const WeightLoader& load, const std::vector<Module>& modules, int64_t& buffer_bytes) {
  const auto place = [&](Tensor& tensor) {
    tensor.offset = std::exchange(buffer_bytes, round_up(buffer_bytes + tensor.extent(), kWeightAlignment));
  };
  const DType dense = load.backend.activation_type();
  nn::Linear linear;
  int64_t column = 0;
  bool all_dense = true;
  for (const Module& module : modules) {
    const int64_t out = module.out;
    const int64_t in = module.in;
    const DType stored = load.weights.type_of(module.name + ".weight");
    const DType type = is_quantized(stored) ? stored : load.placement.quantize.value_or(dense);
    const Tensor weight{nullptr, 0, type, out, in, is_quantized(type) ? in : round_up(in, kRowAlignment)};
    linear.projections.push_back({module.name, weight, {column, out}});
    column += round_up(out, kRowAlignment);
    all_dense &= !is_quantized(type);
  }
  if (all_dense && linear.is_contiguous() && !load.backend.maps_weights()) {
    linear.augmented = nn::augmented_shape(
        linear, dense, std::ssize(modules) * round_up(load.placement.lora_rank, kRowAlignment));
    place(linear.augmented);
  }
  for (auto& [name, weight, columns, lora] : linear.projections) {
    if (linear.augmented) {
      weight = linear.augmented.slice_rows(columns.first, columns.count).slice_cols(0, weight.cols);
    } else if (!lies_in_file(weight.type) || !load.backend.maps_weights()) {
      place(weight);
    }
  }
  return linear;
}

void fill(const WeightLoader& load, nn::Projection& projection, LayerWeights& layer) {
  const std::string name = projection.name + ".weight";
  Tensor& weight = projection.weight;
  const HostTensor stored = load.take(name, {weight.rows, weight.cols});
  if (lies_in_file(weight.type) && load.backend.maps_weights()) {
    weight = load.backend.load_weight(stored);
    layer.mapped.push_back(stored);
    return;
  }
  if (load.backend.counting_only()) return;
  const bool as_stored = is_quantized(stored.type) || !is_quantized(weight.type);
  load.backend.write_weight(weight,
                            as_stored ? stored : naming(name, [&] { return quantize(stored, weight.type); }));
  release_pages(stored);
}

void load_bias(const WeightLoader& load, nn::Linear& linear) {
  linear.bias = load.backend.allocate(DType::kF32, 1, linear.out());
  for (const nn::Projection& projection : linear.projections) {
    const HostTensor stored = load.take(projection.name + ".bias", {projection.columns.count});
    load.backend.write(projection.columns.of(linear.bias), stored.type, stored.data);
  }
}

Tensor load_vector(const WeightLoader& load, const std::string& name, const std::vector<int64_t>& shape,
                   float offset) {
  const HostTensor stored = load.take(name, shape);
  Tensor tensor = load.backend.allocate(DType::kF32, 1, stored.count());
  if (load.backend.counting_only()) return tensor;
  std::vector<float> values = stored.to_floats();
  if (offset != 0) {
    for (float& value : values) value += offset;
  }
  load.backend.write(tensor, values);
  return tensor;
}

}  // namespace

std::vector<nn::Linear*> LayerWeights::linears() {
  std::vector<nn::Linear*> all;
  for (BlockWeights& block : blocks) {
    for (nn::Linear& linear : block.linears) all.push_back(&linear);
  }
  return all;
}

int64_t LayerWeights::mapped_bytes() const {
  int64_t bytes = 0;
  for (const HostTensor& weight : mapped) bytes += weight.bytes();
  return bytes;
}

void LayerWeights::move_to(const Tensor& copy) {
  const auto move = [&](Tensor& tensor) {
    tensor.buffer = copy.buffer;
    tensor.offset += copy.offset - buffer.offset;
    tensor.on_host = copy.on_host;
  };
  for (nn::Linear* linear : linears()) {
    if (linear->augmented) move(linear->augmented);
    for (nn::Projection& projection : linear->projections) {
      if (mapped.empty() || !lies_in_file(projection.weight.type)) move(projection.weight);
    }
  }
  buffer = copy;
}

HostTensor WeightLoader::take(const std::string& name, const std::vector<int64_t>& shape) const {
  if (backend.counting_only()) return {weights.type_of(name), shape};
  HostTensor stored = weights.take(name, shape);
  if (!rounds_to_bf16 || shape.size() < 2 || (stored.type != DType::kF16 && stored.type != DType::kF32))
    return stored;
  return MergedTensor{.name = name, .base = std::move(stored), .stochastic = true}.as(DType::kBF16, 0);
}

BlockWeights::Norm WeightLoader::norm(const Module& module) const {
  if (module.name.empty()) return {};
  const std::vector<int64_t> shape = module.shape();
  return {load_vector(*this, module.weight_name(), shape, module.offset),
          module.has_bias ? load_vector(*this, module.name + ".bias", {shape.front()}, 0) : Tensor()};
}

LayerWeights WeightLoader::layer(const Layer& blocks, bool on_host) const {
  LayerWeights loaded;
  int64_t bytes = 0;
  for (const auto& modules : blocks) {
    BlockWeights& block = loaded.blocks.emplace_back();
    for (const Module& module : modules->norms()) block.norms.push_back(norm(module));
    for (const std::vector<Module>& projections : modules->linears()) {
      nn::Linear& linear = block.linears.emplace_back(lay_out(*this, projections, bytes));
      if (projections.front().has_bias) load_bias(*this, linear);
    }
  }
  if (bytes > 0)
    loaded.move_to(on_host ? backend.allocate_on_host(DType::kU8, 1, bytes)
                           : backend.allocate(DType::kU8, 1, bytes));
  for (nn::Linear* linear : loaded.linears()) {
    for (nn::Projection& projection : linear->projections) fill(*this, projection, loaded);
  }
  return loaded;
}

}  // namespace temper
