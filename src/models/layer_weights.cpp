#include "models/layer_weights.h"

#include "base/error.h"
#include "base/integers.h"
#include "nn/lora.h"
#include "quant/quantize.h"

namespace temper {
namespace {

constexpr int64_t kWeightAlignment = 256;

// Where a backend uses weights as they lie in their files, it does so with these.
bool lies_in_file(DType type) { return !is_quantized(type) || is_gguf_type(type); }

// Gives the weights their types, shapes and offsets in a block, whose size so far is `block_bytes`.
nn::Linear lay_out(const TensorLoader& load, const std::vector<Module>& modules, int64_t& block_bytes) {
  const auto place = [&](Tensor& tensor) {
    tensor.offset = std::exchange(block_bytes, round_up(block_bytes + tensor.extent(), kWeightAlignment));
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

void fill(const TensorLoader& load, nn::Projection& projection, WeightBlock& layer) {
  const std::string name = projection.name + ".weight";
  Tensor& weight = projection.weight;
  const HostTensor stored = load.take(name, {weight.rows, weight.cols});
  if (lies_in_file(weight.type) && load.backend.maps_weights()) {
    weight = load.backend.load_weight(stored);
    layer.mapped.push_back(stored);
    layer.mapped_bytes += stored.bytes();
    return;
  }
  if (load.backend.counting_only()) return;
  const bool as_stored = is_quantized(stored.type) || !is_quantized(weight.type);
  load.backend.write_weight(weight,
                            as_stored ? stored : naming(name, [&] { return quantize(stored, weight.type); }));
  release_pages(stored);
}

void load_bias(const TensorLoader& load, nn::Linear& linear) {
  linear.bias = load.backend.allocate(DType::kF32, 1, linear.out());
  for (const nn::Projection& projection : linear.projections) {
    const HostTensor stored = load.take(projection.name + ".bias", {projection.columns.count});
    load.backend.write(projection.columns.of(linear.bias), stored.type, stored.data);
  }
}

}  // namespace

void WeightBlock::move_to(const Tensor& copy, std::span<nn::Linear* const> linears) {
  const auto move = [&](Tensor& tensor) {
    tensor.buffer = copy.buffer;
    tensor.offset += copy.offset - block.offset;
    tensor.on_host = copy.on_host;
  };
  for (nn::Linear* linear : linears) {
    if (linear->augmented) move(linear->augmented);
    for (nn::Projection& projection : linear->projections) {
      if (mapped.empty() || !lies_in_file(projection.weight.type)) move(projection.weight);
    }
  }
  block = copy;
}

HostTensor TensorLoader::take(const std::string& name, const std::vector<int64_t>& shape) const {
  return backend.counting_only() ? HostTensor{weights.type_of(name), shape} : weights.take(name, shape);
}

Tensor TensorLoader::norm(const Module& module, float addend) const {
  if (module.name.empty()) return {};
  const HostTensor stored = take(module.name + ".weight", module.shape());
  Tensor tensor = backend.allocate(DType::kF32, 1, module.out);
  if (backend.counting_only()) return tensor;
  std::vector<float> values = stored.to_floats();
  if (addend != 0) {
    for (float& value : values) value += addend;
  }
  backend.write(tensor, values);
  return tensor;
}

WeightBlock TensorLoader::block(std::span<const std::vector<Module>> modules,
                                std::span<nn::Linear* const> linears, bool on_host) const {
  int64_t bytes = 0;
  for (size_t i = 0; i < modules.size(); ++i) {
    if (modules[i].empty()) continue;
    *linears[i] = lay_out(*this, modules[i], bytes);
    if (modules[i].front().has_bias) load_bias(*this, *linears[i]);
  }
  WeightBlock loaded;
  if (bytes > 0) {
    loaded.move_to(
        on_host ? backend.allocate_on_host(DType::kU8, 1, bytes) : backend.allocate(DType::kU8, 1, bytes),
        linears);
  }
  for (nn::Linear* linear : linears) {
    for (nn::Projection& projection : linear->projections) fill(*this, projection, loaded);
  }
  return loaded;
}

}  // namespace temper
