#include "models/lora_set.h"

#include <cmath>

#include "base/error.h"
#include "base/integers.h"
#include "base/random.h"
#include "models/decoder_layer.h"

namespace temper {
namespace {

std::string ending_of(const std::string& module) { return module.substr(module.rfind('.') + 1); }

// An ending such as "q_proj" stands for that module in every layer, so whole paths are given where some lack
// it.
std::set<std::string> targets_of(const std::vector<nn::Linear*>& linears) {
  std::set<std::string> partly_adapted;
  for (const nn::Linear* linear : linears) {
    for (const nn::Projection& projection : linear->projections) {
      if (!projection.lora) partly_adapted.insert(ending_of(projection.name));
    }
  }
  std::set<std::string> targets;
  for (const nn::Linear* linear : linears) {
    for (const auto& [name, weight, columns, lora] : linear->projections) {
      if (lora) targets.insert(partly_adapted.contains(ending_of(name)) ? name : ending_of(name));
    }
  }
  return targets;
}

}  // namespace

Adapter new_adapter(const DecoderConfig& config, int64_t rank, double alpha, uint64_t seed) {
  Adapter adapter{.rank = rank, .alpha = alpha};
  Random random(seed);
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    for (const auto& group : projection_shapes(config, layer)) {
      for (const auto& [name, out, in] : group) {
        std::vector<float> a(rank * in);
        const float bound = 1 / std::sqrt(static_cast<float>(in));
        for (float& value : a) value = random.symmetric(bound);
        adapter.tensors[adapter_key(name, 'A')] = HostTensor::from_floats(std::move(a), {rank, in});
        adapter.tensors[adapter_key(name, 'B')] =
            HostTensor::from_floats(std::vector<float>(out * rank), {out, rank});
      }
    }
  }
  return adapter;
}

template <class Visit>
void LoraSet::for_each_matrix(Tensor nn::Parameter::* which, Visit visit) const {
  for (const nn::Linear* linear : linears_) {
    for (const auto& [name, weight, columns, lora] : linear->projections) {
      if (!lora) continue;
      visit(adapter_key(name, 'A'), (linear->a_of(*lora).*which).slice_rows(0, settings_.rank));
      visit(adapter_key(name, 'B'), (lora->b.*which).slice_cols(0, settings_.rank));
    }
  }
}

LoraSet::LoraSet(Backend& backend, std::vector<nn::Linear*> linears, Adapter adapter, bool trained)
    : backend_(backend), linears_(std::move(linears)), settings_(std::move(adapter)) {
  const int64_t rank = round_up(settings_.rank, kRowAlignment);
  int64_t size = 0;
  for (const nn::Linear* linear : linears_) {
    for (const nn::Projection& projection : linear->projections) {
      if (!settings_.adapts(projection.name)) continue;
      size += nn::Parameters::room_for(rank, projection.weight.cols) +
              nn::Parameters::room_for(projection.weight.rows, rank);
    }
  }
  if (size > 0) parameters_ = nn::Parameters(backend, size, trained);

  for (nn::Linear* linear : linears_) {
    int64_t stacked = 0;
    for (nn::Projection& projection : linear->projections) {
      projection.lora.reset();
      if (!settings_.adapts(projection.name)) continue;
      projection.lora = {{stacked, rank}, parameters_.take(projection.weight.rows, rank)};
      stacked += rank;
    }
    linear->stacked_a = stacked > 0 ? parameters_.take(stacked, linear->in()) : nn::Parameter();
    linear->scale = settings_.scale();
  }
  settings_.targets = targets_of(linears_);
  settings_.excluded = settings_.layers = {};

  const auto weights = stored_weights(std::exchange(settings_.tensors, {}), settings_.source);
  for_each_matrix(&nn::Parameter::value, [&](const std::string& key, const Tensor& matrix) {
    const HostTensor stored = weights->take(key, {matrix.rows, matrix.cols});
    backend.write(matrix, stored.type, stored.data);
    count_ += stored.count();
  });
  weights->finish();
  if (size == 0) fail("{}: the adapter has no tensors", settings_.source.string());
  parameters_.refresh_working_copy(backend);
}

std::map<std::string, Tensor> LoraSet::matrices() const {
  std::map<std::string, Tensor> views;
  for_each_matrix(&nn::Parameter::value,
                  [&](const std::string& key, const Tensor& matrix) { views[key] = matrix; });
  return views;
}

Adapter LoraSet::read(Tensor nn::Parameter::* which) const {
  Adapter adapter = settings_;
  for_each_matrix(which, [&](const std::string& key, const Tensor& matrix) {
    adapter.tensors[key] = HostTensor::from_floats(backend_.read_floats(matrix), {matrix.rows, matrix.cols});
  });
  return adapter;
}

}  // namespace temper
