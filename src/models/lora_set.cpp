#include "models/lora_set.h"

#include <fmt/ranges.h>

#include <cmath>

#include "base/error.h"
#include "base/integers.h"
#include "base/random.h"
#include "checkpoints/weights.h"
#include "nn/lora.h"

namespace temper {
namespace {

std::string ending_of(const std::string& module) { return module.substr(module.rfind('.') + 1); }

// An ending such as "q_proj" stands for that module in every layer, so whole paths are given where only some
// layers' are adapted.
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

}  // namespace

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

std::vector<Module> target_modules(std::vector<Module> modules, const std::set<std::string>& targets) {
  std::erase_if(modules, [](const Module& module) { return module.kind != ModuleKind::kProjection; });
  std::set<std::string> endings;
  std::set<std::string> unmatched = targets;
  for (const Module& module : modules) {
    endings.insert(ending_of(module.name));
    std::erase_if(unmatched, [&](const std::string& target) { return names_module(target, module.name); });
  }
  if (!unmatched.empty()) {
    fail(
        "--target-modules: this model has no projection '{}', only {}; its embeddings and head take "
        "--train-embeddings",
        *unmatched.begin(), fmt::join(endings, ", "));
  }
  const Adapter wanted{.targets = targets};
  std::erase_if(modules,
                [&](const Module& module) { return !targets.empty() && !wanted.adapts(module.name); });
  return modules;
}

int64_t trained_parameters(const Adapter& adapter) {
  TensorMap tensors = adapter.tensors;
  for (const std::string& module : adapter.frozen_modules) tensors.erase(whole_module_key(module));
  if (adapter.ties_whole_modules) tensors.erase(whole_module_key(kHeadModule));
  int64_t count = 0;
  for (const auto& [key, tensor] : tensors) count += tensor.count();
  return count;
}

LoraSet::LoraSet(Backend& backend, std::vector<nn::Linear*> linears, Adapter adapter, bool trained,
                 std::vector<nn::Table*> tables, bool tied_tables)
    : linears_(std::move(linears)),
      tables_(std::move(tables)),
      replacements_(tables_.size()),
      settings_(std::move(adapter)),
      trained_(trained),
      trainables_{backend} {
  settle_tables(tied_tables);
  lay_out();
  const auto stored = stored_weights(settings_.tensors, settings_.source);
  trainables_.write(*stored);
  load_frozen_tables(*stored);
  stored->finish();
  bind();
  settings_.targets = targets_of(linears_, settings_.for_images);  // whose paths may end in numbers
  settings_.excluded = settings_.layers = {};
  settings_.tensors.clear();
  if (settings_.targets.empty()) fail("{}: the adapter has no tensors for LoRA", settings_.source);
}

void LoraSet::settle_tables(bool tied) {
  // fit_tables() fits a base to its own adapter, but cannot do so for a further one.
  const std::string source = settings_.source.string();
  const int64_t vocabulary = tables_.empty() ? 0 : tables_.front()->entries;
  if (const auto rows = vocabulary_of(settings_); rows && *rows != vocabulary)
    fail("{}: the adapter has {} tokens and the model {}; use it as the only adapter", source, *rows,
         vocabulary);
  if (!settings_.token_rows.empty()) {
    if (settings_.tensors.contains(token_rows_key(settings_.token_rows.begin()->first)))
      fail("{}: an adapter with trainable_token_indices must be the only one", source);
    if (trained_)
      fail(
          "{}: Temper cannot train only the rows of trainable_token_indices; --train-embeddings trains all "
          "rows",
          source);
  }

  // PEFT stores a tied matrix under both keys, or under the first alone.
  TensorMap& tensors = settings_.tensors;
  const auto first = tied ? tensors.find(whole_module_key(tables_.front()->name)) : tensors.end();
  const auto second = tied ? tensors.find(whole_module_key(tables_.back()->name)) : tensors.end();
  settings_.ties_whole_modules &=
      first != tensors.end() && (second == tensors.end() || second->second.data == first->second.data ||
                                 are_equal(second->second, first->second));
  if (!settings_.ties_whole_modules) return;
  if (second != tensors.end()) tensors.erase(second);
  settings_.whole_modules = {tables_.front()->name, tables_.back()->name};
  const bool frozen = settings_.frozen_modules.contains(tables_.front()->name);
  settings_.frozen_modules = frozen ? settings_.whole_modules : std::set<std::string>();
}

bool LoraSet::trains(const nn::Table& table) const {
  return trained_ && !is_alias(table) && settings_.whole_modules.contains(table.name) &&
         !settings_.frozen_modules.contains(table.name);
}

// Checkpoints with 8-bit moments depend on the order in which the matrices are taken.
void LoraSet::lay_out() {
  using nn::ParameterGroup;
  const int64_t rank = round_up(settings_.rank, kRowAlignment);
  int64_t size = 0;
  for (const nn::Table* table : tables_)
    size += trains(*table) ? ParameterGroup::room_for(table->entries, table->width) : 0;
  for (const nn::Linear* linear : linears_) {
    for (const auto& [name, weight, columns, lora] : linear->projections) {
      if (settings_.adapts(name))
        size += ParameterGroup::room_for(rank, weight.cols) + ParameterGroup::room_for(weight.rows, rank);
    }
  }
  bindings_.resize(linears_.size());
  for (size_t i = 0; i < linears_.size(); ++i) bindings_[i].loras.resize(linears_[i]->projections.size());
  if (size == 0) return;

  ParameterGroup& group = trainables_.groups.emplace_back(trainables_.backend, size, trained_);
  uint32_t stream = 0;
  for (size_t i = 0; i < linears_.size(); ++i) {
    const std::vector<nn::Projection>& projections = linears_[i]->projections;
    auto& [stacked_a, loras] = bindings_[i];
    int64_t stacked = 0;
    for (size_t j = 0; j < loras.size(); ++j) {
      if (!settings_.adapts(projections[j].name)) continue;
      loras[j] = {{stacked, rank}, group.take(projections[j].weight.rows, rank), stream++};
      stacked += rank;
    }
    if (stacked > 0) stacked_a = group.take(stacked, linears_[i]->in());
    for (size_t j = 0; j < loras.size(); ++j) {
      if (!loras[j]) continue;
      group.name(adapter_key(projections[j].name, 'A'),
                 stacked_a.slice_rows(loras[j]->stacked.first, settings_.rank));
      group.name(adapter_key(projections[j].name, 'B'), loras[j]->b.slice_cols(0, settings_.rank));
    }
  }
  for (size_t i = 0; i < tables_.size(); ++i) {
    if (!trains(*tables_[i])) continue;
    replacements_[i] = group.take(tables_[i]->entries, tables_[i]->width);
    group.name(whole_module_key(tables_[i]->name), replacements_[i]);
  }
}

void LoraSet::load_frozen_tables(Weights& stored) {
  for (size_t i = 0; i < tables_.size(); ++i) {
    const nn::Table& table = *tables_[i];
    if (trains(table) || !settings_.whole_modules.contains(table.name)) continue;
    const std::string key = whole_module_key(table.name);
    if (is_alias(table)) {
      replacements_[i] = replacements_.front();
      if (trained_) trainables_.aliases[key] = whole_module_key(tables_.front()->name);
      continue;
    }
    const HostTensor values = stored.take(key, {table.entries, table.width});
    replacements_[i].working = trainables_.backend.load_weight(values);
    if (trained_) trainables_.constants[key] = values;
  }
}

Adapter LoraSet::with(TensorMap values) const {
  Adapter adapter = settings_;
  adapter.tensors = std::move(values);
  return adapter;
}

void LoraSet::write(const Adapter& adapter) const {
  for (const auto& [key, matrix] : trainables_.groups.front().named()) {
    const HostTensor& stored = adapter.tensors.at(key);
    TEMPER_ASSERT(stored.count() == matrix.value.rows * matrix.value.cols && !trained_);
    trainables_.backend.write(matrix.working, stored.type, stored.data);
  }
}

void LoraSet::bind() const {
  for (size_t i = 0; i < linears_.size(); ++i) {
    nn::Linear& linear = *linears_[i];
    linear.lora = {bindings_[i].stacked_a, settings_.scale(), static_cast<float>(settings_.dropout)};
    for (size_t j = 0; j < linear.projections.size(); ++j) linear.projections[j].lora = bindings_[i].loras[j];
  }
  for (size_t i = 0; i < tables_.size(); ++i) tables_[i]->replacement = replacements_[i];
}

void LoraSet::unbind() const {
  for (nn::Linear* linear : linears_) {
    linear->lora = {};
    for (nn::Projection& projection : linear->projections) projection.lora.reset();
  }
  for (nn::Table* table : tables_) table->replacement = {};
}

void LoraSet::reset_stored_b() const {
  for (nn::Linear* linear : linears_) nn::reset_stored_b(trainables_.backend, *linear, trained_);
}

}  // namespace temper
