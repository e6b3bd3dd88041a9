#include "models/layer_weights.h"

#include "base/error.h"
#include "base/integers.h"
#include "checkpoints/merged_tensor.h"
#include "checkpoints/module_weights.h"
#include "nn/lora.h"
#include "quant/quantize.h"

namespace temper {
namespace {

constexpr int64_t kWeightAlignment = 256;

// The types that a backend which maps weights uses as they lie in their files.
bool lies_in_file(DType type) { return !is_quantized(type) || is_gguf_type(type); }

// The modules of a linear layer as the weights have them.
std::vector<Module> parts_of(const WeightLoader& load, const std::vector<Module>& modules) {
  return modules.size() == 1 ? stored_parts(load.weights, modules.front()) : modules;
}

// Gives the weights their types, shapes and offsets in a buffer, whose size so far is `buffer_bytes`.
nn::Linear lay_out(const WeightLoader& load, const std::vector<Module>& modules, int64_t& buffer_bytes) {
  const auto place = [&](Tensor& tensor) {
    tensor.offset = std::exchange(buffer_bytes, round_up(buffer_bytes + tensor.extent(), kWeightAlignment));
  };
  const DType dense = load.backend.activation_type();
  nn::Linear linear{.experts = modules.front().experts, .keeps_precision = !modules.front().is_quantizable()};
  int64_t column = 0;
  bool all_dense = true;
  for (const Module& module : parts_of(load, modules)) {
    const int64_t in = module.in;
    const DType stored = load.weights.type_of(module.weight_name());
    const DType wanted = module.is_quantizable() ? load.placement.quantize.value_or(dense) : dense;
    const DType type = is_quantized(stored) ? stored : wanted;
    const Tensor weight{nullptr,           0,  type,
                        module.all_rows(), in, is_quantized(type) ? in : round_up(in, kRowAlignment)};
    linear.projections.push_back(
        {linear.experts > 0 ? modules.front().name : module.name, weight, {column, module.out}});
    column += round_up(module.out, kRowAlignment);
    all_dense &= !is_quantized(type);
  }
  if (all_dense && linear.experts == 0 && linear.is_contiguous() && !load.backend.maps_weights()) {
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

void fill_weight(const WeightLoader& load, const Module& module, Tensor& weight, LayerWeights& layer) {
  const std::string name = module.weight_name();
  HostTensor stored = load.take(name, module.shape());
  stored.shape = {weight.rows, weight.cols};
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

void fill(const WeightLoader& load, const std::vector<Module>& modules, nn::Linear& linear,
          LayerWeights& layer) {
  if (modules.front().has_bias)
    linear.bias = load.backend.allocate(DType::kF32, std::max<int64_t>(linear.experts, 1), linear.out());
  const std::vector<Module> parts = parts_of(load, modules);
  for (size_t i = 0; i < parts.size(); ++i) {
    nn::Projection& projection = linear.projections[i];
    fill_weight(load, parts[i], projection.weight, layer);
    if (!linear.bias || load.backend.counting_only()) continue;
    const HostTensor stored = load.weights.take(parts[i].bias_name(), parts[i].bias_shape());
    load.backend.write(projection.columns.of(linear.bias), stored.type, stored.data);
  }
}

// From one buffer to another. Weights that are `mapped` from their files stay there.
void move_linear(nn::Linear& linear, const Tensor& from, const Tensor& to, bool mapped) {
  const auto move = [&](Tensor& tensor) {
    tensor.buffer = to.buffer;
    tensor.offset += to.offset - from.offset;
    tensor.on_host = to.on_host;
  };
  if (linear.augmented) move(linear.augmented);
  for (nn::Projection& projection : linear.projections) {
    if (!mapped || !lies_in_file(projection.weight.type)) move(projection.weight);
  }
}

void move_experts(LayerWeights& layer, const Tensor& to) {
  for (nn::Linear* linear : layer.linears()) {
    if (linear->experts > 0) move_linear(*linear, {}, to, false);
  }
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
  for (nn::Linear* linear : linears()) {
    if (linear->experts == 0 || !experts_apart) move_linear(*linear, buffer, copy, !mapped.empty());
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
  if (module.out == 0) return {};
  BlockWeights::Norm norm{backend.allocate(DType::kF32, 1, module.out)};
  if (module.has_bias) norm.bias = backend.allocate(DType::kF32, 1, module.bias_shape().front());
  if (backend.counting_only()) return norm;
  std::vector<float> values(module.out, 1);
  if (!module.name.empty()) {
    values = weights.take(module.weight_name(), module.shape()).to_floats();
    for (float& value : values) value = (value + module.offset) * module.factor;
  }
  backend.write(norm.weight, values);
  if (values.size() == 1) norm.scalar = values.front();
  if (norm.bias) backend.write(norm.bias, weights.take(module.bias_name(), module.bias_shape()).to_floats());
  return norm;
}

LayerWeights WeightLoader::layer(const Layer& blocks, bool on_host, bool experts_on_host) const {
  LayerWeights loaded{.experts_apart = experts_on_host};
  int64_t bytes = 0, expert_bytes = 0;
  for (const auto& modules : blocks) {
    BlockWeights& block = loaded.blocks.emplace_back();
    for (const Module& module : modules->norms()) block.norms.push_back(norm(module));
    for (const std::vector<Module>& projections : modules->linears())
      block.linears.push_back(lay_out(
          *this, projections, experts_on_host && projections.front().experts > 0 ? expert_bytes : bytes));
  }
  if (bytes > 0)
    loaded.move_to(on_host ? backend.allocate_on_host(DType::kU8, 1, bytes)
                           : backend.allocate(DType::kU8, 1, bytes));
  const Tensor experts = expert_bytes > 0 ? backend.allocate_on_host(DType::kU8, 1, expert_bytes) : Tensor();
  if (experts) move_experts(loaded, experts);
  for (size_t i = 0; i < blocks.size(); ++i) {
    for (size_t j = 0; j < blocks[i]->linears().size(); ++j)
      fill(*this, blocks[i]->linears()[j], loaded.blocks[i].linears[j], loaded);
  }
  if (experts) move_experts(loaded, backend.readable_view(experts));
  return loaded;
}

}  // namespace temper
