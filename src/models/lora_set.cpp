#include "models/lora_set.h"

#include <fmt/ranges.h>

#include <cmath>

#include "base/error.h"
#include "base/integers.h"
#include "base/random.h"
#include "checkpoints/weights.h"
#include "models/language/decoder_config.h"
#include "nn/lora.h"

namespace temper {
namespace {

std::string ending_of(const std::string& module) { return module.substr(module.rfind('.') + 1); }

// An ending such as "q_proj" stands for that module in every layer, so whole paths are given where some lack
// it.
std::set<std::string> targets_of(const std::vector<nn::Linear*>& linears, bool whole_paths) {
  std::set<std::string> partly_adapted;
  for (const nn::Linear* linear : linears) {
    for (const nn::Projection& projection : linear->projections) {
      if (!projection.lora || whole_paths) partly_adapted.insert(ending_of(projection.name));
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

void check_targets(const DecoderConfig& config, const std::set<std::string>& targets) {
  std::set<std::string> endings;
  std::set<std::string> unmatched = targets;
  for (const Module& module : all_modules(config)) {
    if (module.kind != ModuleKind::kProjection) continue;
    endings.insert(ending_of(module.name));
    std::erase_if(unmatched, [&](const std::string& target) { return names_module(target, module.name); });
  }
  if (!unmatched.empty()) {
    fail(
        "--target-modules: this model has no projection '{}', only {}; its embeddings and head take "
        "--train-embeddings",
        *unmatched.begin(), fmt::join(endings, ", "));
  }
}

// PEFT stores a tied matrix under both keys, or under the first alone.
bool ties_tables(const Adapter& adapter, const DecoderConfig& config) {
  const auto embedding = adapter.tensors.find(whole_module_key(kEmbeddingModule));
  const auto head = adapter.tensors.find(whole_module_key(kHeadModule));
  if (!config.tied_embeddings || !adapter.ties_whole_modules || embedding == adapter.tensors.end())
    return false;
  return head == adapter.tensors.end() || head->second.data == embedding->second.data ||
         are_equal(head->second, embedding->second);
}

// fit_tables() fits a base to its adapter, which a further one beside it cannot have.
void check_tables(const Adapter& adapter, const DecoderConfig& config, bool trained) {
  const std::string source = adapter.source.string();
  if (const auto rows = vocabulary_of(adapter); rows && *rows != config.vocabulary)
    fail("{}: the adapter has {} tokens and the model {}; use it as the only adapter", source, *rows,
         config.vocabulary);
  if (adapter.token_rows.empty()) return;
  if (adapter.tensors.contains(token_rows_key(adapter.token_rows.begin()->first)))
    fail("{}: an adapter with trainable_token_indices must be the only one", source);
  if (trained)
    fail(
        "{}: Temper cannot train only the rows of trainable_token_indices; --train-embeddings trains all "
        "rows",
        source);
}

}  // namespace

Adapter new_adapter(const DecoderConfig& config, int64_t rank, double alpha, uint64_t seed,
                    const std::set<std::string>& targets) {
  check_targets(config, targets);
  const Adapter wanted{.targets = targets};
  std::vector<Module> modules = all_modules(config);
  std::erase_if(modules, [&](const Module& module) {
    return module.kind != ModuleKind::kProjection || !(targets.empty() || wanted.adapts(module.name));
  });
  Adapter adapter = new_adapter(modules, rank, alpha, seed);
  adapter.targets = targets;
  return adapter;
}

Adapter new_adapter(const std::vector<Module>& modules, int64_t rank, double alpha, uint64_t seed) {
  Adapter adapter{.rank = rank, .alpha = alpha};
  Random random(seed);
  for (const Module& module : modules) {
    std::vector<float> a(rank * module.in);
    const float bound = 1 / std::sqrt(static_cast<float>(module.in));
    for (float& value : a) value = random.symmetric(bound);
    adapter.tensors[adapter_key(module.name, 'A')] = HostTensor::from_floats(std::move(a), {rank, module.in});
    adapter.tensors[adapter_key(module.name, 'B')] =
        HostTensor::from_floats(std::vector<float>(module.out * rank), {module.out, rank});
  }
  return adapter;
}

template <class Visit>
void LoraSet::for_each_matrix(Tensor nn::Parameter::* which, Visit visit) const {
  for (size_t i = 0; i < linears_.size(); ++i) {
    const auto& [stacked_a, loras] = bindings_[i];
    for (size_t j = 0; j < loras.size(); ++j) {
      const std::optional<nn::Lora>& lora = loras[j];
      if (!lora) continue;
      const std::string& name = linears_[i]->projections[j].name;
      visit(adapter_key(name, 'A'), (stacked_a.*which).slice_rows(lora->stacked.first, settings_.rank));
      visit(adapter_key(name, 'B'), (lora->b.*which).slice_cols(0, settings_.rank));
    }
  }
  if (embedding_.value) visit(whole_module_key(kEmbeddingModule), embedding_.*which);
  if (head_.value && !settings_.ties_whole_modules) visit(whole_module_key(kHeadModule), head_.*which);
}

void LoraSet::lay_out(const DecoderConfig& config, bool trained) {
  const int64_t rank = round_up(settings_.rank, kRowAlignment);
  const auto is_trained = [&](const char* module) {
    return trained && settings_.whole_modules.contains(module) && !settings_.frozen_modules.contains(module);
  };
  const bool trains_embedding = is_trained(kEmbeddingModule);
  const bool trains_head = is_trained(kHeadModule) && !settings_.ties_whole_modules;
  int64_t size = ((trains_embedding ? 1 : 0) + (trains_head ? 1 : 0)) *
                 nn::Parameters::room_for(config.vocabulary, config.width);
  for (const nn::Linear* linear : linears_) {
    for (const nn::Projection& projection : linear->projections) {
      if (!settings_.adapts(projection.name)) continue;
      size += nn::Parameters::room_for(rank, projection.weight.cols) +
              nn::Parameters::room_for(projection.weight.rows, rank);
    }
  }
  if (size > 0) parameters_ = nn::Parameters(backend_, size, trained);

  uint32_t stream = 0;
  for (const nn::Linear* linear : linears_) {
    Binding& binding = bindings_.emplace_back();
    int64_t stacked = 0;
    for (const nn::Projection& projection : linear->projections) {
      std::optional<nn::Lora>& lora = binding.loras.emplace_back();
      if (!settings_.adapts(projection.name)) continue;
      lora = {{stacked, rank}, parameters_.take(projection.weight.rows, rank), stream++};
      stacked += rank;
    }
    if (stacked > 0) binding.stacked_a = parameters_.take(stacked, linear->in());
  }
  if (trains_embedding) embedding_ = parameters_.take(config.vocabulary, config.width);
  if (trains_head) head_ = parameters_.take(config.vocabulary, config.width);
}

LoraSet::LoraSet(Backend& backend, std::vector<nn::Linear*> linears, Adapter adapter, bool trained,
                 const DecoderConfig& config)
    : backend_(backend), linears_(std::move(linears)), settings_(std::move(adapter)) {
  check_tables(settings_, config, trained);
  settings_.multimodal = config.multimodal;
  settings_.ties_whole_modules = ties_tables(settings_, config);
  if (settings_.ties_whole_modules) {
    settings_.whole_modules = {kEmbeddingModule, kHeadModule};
    settings_.frozen_modules = settings_.frozen_modules.contains(kEmbeddingModule) ? settings_.whole_modules
                                                                                   : std::set<std::string>();
    settings_.tensors.erase(whole_module_key(kHeadModule));
  }
  lay_out(config, trained);
  bind();
  settings_.targets = targets_of(linears_, settings_.for_images);  // whose paths may end in numbers
  settings_.excluded = settings_.layers = {};

  const auto weights = stored_weights(std::exchange(settings_.tensors, {}), settings_.source);
  for_each_matrix(&nn::Parameter::value, [&](const std::string& key, const Tensor& matrix) {
    const HostTensor stored = weights->take(key, {matrix.rows, matrix.cols});
    backend.write(matrix, stored.type, stored.data);
    count_ += stored.count();
  });
  for (const auto& [module, table] : {std::pair{kEmbeddingModule, &embedding_}, {kHeadModule, &head_}}) {
    if (table == &head_ && settings_.ties_whole_modules) head_ = embedding_;
    if (table->working || !settings_.whole_modules.contains(module)) continue;
    const HostTensor stored = weights->take(whole_module_key(module), {config.vocabulary, config.width});
    table->working = backend.load_weight(stored);
    if (trained) settings_.tensors[whole_module_key(module)] = stored;
  }
  weights->finish();
  if (settings_.targets.empty()) fail("{}: the adapter has no tensors for LoRA", settings_.source.string());
  parameters_.refresh_working_copy(backend);
}

void LoraSet::write(const Adapter& adapter) const {
  for_each_matrix(&nn::Parameter::working, [&](const std::string& key, const Tensor& matrix) {
    const HostTensor& stored = adapter.tensors.at(key);
    TEMPER_ASSERT(stored.count() == matrix.rows * matrix.cols && !parameters_.all().grad);
    backend_.write(matrix, stored.type, stored.data);
  });
}

void LoraSet::reset_stored_b() const {
  for (nn::Linear* linear : linears_)
    nn::reset_stored_b(backend_, *linear, static_cast<bool>(parameters_.all().grad));
}

void LoraSet::bind() const {
  for (size_t i = 0; i < linears_.size(); ++i) {
    nn::Linear& linear = *linears_[i];
    linear.lora = {bindings_[i].stacked_a, settings_.scale(), static_cast<float>(settings_.dropout)};
    for (size_t j = 0; j < linear.projections.size(); ++j) linear.projections[j].lora = bindings_[i].loras[j];
  }
}

void LoraSet::unbind() const {
  for (nn::Linear* linear : linears_) {
    linear->lora = {};
    for (nn::Projection& projection : linear->projections) projection.lora.reset();
  }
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
  if (adapter.ties_whole_modules && adapter.tensors.contains(whole_module_key(kEmbeddingModule)))
    adapter.tensors[whole_module_key(kHeadModule)] = adapter.tensors.at(whole_module_key(kEmbeddingModule));
  return adapter;
}

}  // namespace temper
