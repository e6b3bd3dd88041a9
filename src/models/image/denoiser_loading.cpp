// What an image transformer keeps in memory.

#include <algorithm>

#include "base/integers.h"
#include "models/image/denoiser.h"
#include "nn/lora.h"

namespace temper {

std::vector<nn::Linear*> Denoiser::Layer::linears() {
  std::vector<nn::Linear*> all;
  for (Branch& branch : branches) {
    for (nn::Linear& linear : branch.linears) all.push_back(&linear);
  }
  return all;
}

bool Denoiser::Layer::is_adapted() const {
  return std::any_of(branches.begin(), branches.end(), [](const Branch& branch) {
    return std::any_of(branch.linears.begin(), branch.linears.end(),
                       [](const nn::Linear& linear) { return linear.lora.rank() > 0; });
  });
}

std::vector<nn::Linear*> Denoiser::end_linears() {
  std::vector<nn::Linear*> all(end_.size());
  std::transform(end_.begin(), end_.end(), all.begin(), [](nn::Linear& linear) { return &linear; });
  return all;
}

Denoiser::Layer Denoiser::load_layer(const TensorLoader& load, int64_t index) const {
  Layer layer;
  std::vector<std::vector<Module>> projections;
  for (const BranchModules& modules : branch_modules(config_, index)) {
    Branch& branch = layer.branches.emplace_back();
    branch.q_norm = load.norm(modules.q_norm);
    branch.k_norm = load.norm(modules.k_norm);
    for (size_t i = 0; i < branch.norms.size(); ++i) branch.norms[i] = load.norm(modules.norms[i]);
    projections.insert(projections.end(), modules.projections.begin(), modules.projections.end());
  }
  static_cast<WeightBlock&>(layer) =
      load.block(projections, layer.linears(), index < placement_.streamed_layers);
  return layer;
}

Denoiser::Denoiser(Backend& backend, const DenoiserConfig& config, Weights& weights,
                   const Placement& placement)
    : backend_(backend), config_(config), placement_(placement) {
  if (backend.has_matmul_library()) {
    margin_ = nn::spare_columns_for(3 * round_up(placement.lora_rank, kRowAlignment));
    placement_.decode_ahead = true;
  }
  for (int64_t i = 0; i < config.layers(); ++i)
    layers_.push_back(load_layer({backend, weights, placement}, i));

  // These are small, and every token or every layer depends on them, so they are never quantised.
  const Placement whole;
  const TensorLoader load{backend, weights, whole};
  const EndModules modules = end_modules(config);
  ends_ = load.block(modules.projections, end_linears(), false);
  text_norm_ = load.norm(modules.text_norm);
  if (!config.is_flux()) {
    image_pad_ = backend.load_weight(load.take("x_pad_token", {1, config.width}));
    text_pad_ = backend.load_weight(load.take("cap_pad_token", {1, config.width}));
    no_modulation_ = backend.allocate(backend.activation_type(), 1, 4 * config.width);
  }
  if (!backend.counting_only()) weights.finish();
}

const LoraSet& Denoiser::add_adapter(Adapter adapter, bool trained) {
  std::vector<nn::Linear*> all = trained ? std::vector<nn::Linear*>() : end_linears();
  for (Layer& layer : layers_) {
    const std::vector<nn::Linear*> linears = layer.linears();
    all.insert(all.end(), linears.begin(), linears.end());
  }
  if (!adapters_.empty()) adapters_.back().unbind();
  const LoraSet& added = adapters_.emplace_back(backend_, std::move(all), std::move(adapter), trained);
  backend_.prepare([&] { added.reset_stored_b(); });
  added.reset_stored_b();
  return added;
}

void Denoiser::use_adapter(const LoraSet& adapter) {
  for (const LoraSet& each : adapters_) each.unbind();
  adapter.bind();
  adapter.reset_stored_b();
}

Tensor Denoiser::make_offload_buffer(int64_t capacity, int64_t layers) const {
  return backend_.allocate_on_host(backend_.activation_type(), layers * capacity,
                                   make_tape(false).layout().stride_for(config_.width));
}

}  // namespace temper
