#include "models/lora_set.h"

#include <fmt/ranges.h>

#include <cmath>

#include "base/error.h"
#include "base/integers.h"
#include "base/random.h"
#include "checkpoints/adapter_layout.h"
#include "checkpoints/weights.h"
#include "nn/lora.h"

namespace temper {
namespace {

std::string ending_of(const std::string& module) { return module.substr(module.rfind('.') + 1); }

// An ending such as "q_proj" stands for that module in every layer, so whole paths are given where only some
// layers' are adapted, and where PEFT would take the ending for the experts' too.
std::set<std::string> targets_of(const std::vector<nn::Linear*>& linears, const Adapter& settings) {
  std::set<std::string> ambiguous;
  for (const nn::Linear* linear : linears) {
    if (linear->experts > 0) ambiguous.insert({"gate_proj", "up_proj", "down_proj"});
    for (const nn::Projection& projection : linear->projections) {
      // Images' paths may end in numbers.
      if (!projection.lora || settings.for_images) ambiguous.insert(ending_of(projection.name));
    }
  }
  std::set<std::string> targets;
  for (const nn::Linear* linear : linears) {
    for (const auto& [name, weight, columns, lora] : linear->projections) {
      if (lora && linear->experts == 0 && !settings.adapts_parameter(name + ".weight"))
        targets.insert(ambiguous.contains(ending_of(name)) ? name : ending_of(name));
    }
  }
  return targets;
}

bool is_named_by(const std::string& target, const Module& module) {
  if (names_module(target, module.name)) return true;
  return module.is_gate_up() && std::ranges::any_of(module.halves(), [&](const Module& half) {
           return names_module(target, half.name);
         });
}

}  // namespace

Adapter new_adapter(const std::vector<Module>& modules, int64_t rank, double alpha, uint64_t seed) {
  Adapter adapter{.rank = rank, .alpha = alpha};
  Random random(seed);
  for (const Module& module : modules) {
    if (module.is_parameter) adapter.parameters.insert(module.weight_name());
  }
  for (const Module& module : modules) {
    const int64_t ranks = std::max<int64_t>(module.experts, 1) * rank;
    std::vector<float> a(ranks * module.in);
    const float bound = 1 / std::sqrt(static_cast<float>(module.in));
    for (float& value : a) value = random.symmetric(bound);
    const std::string path = path_in_peft(adapter, module);
    adapter.tensors[adapter_key(path, 'A')] = HostTensor::from_floats(std::move(a), {ranks, module.in});
    adapter.tensors[adapter_key(path, 'B')] =
        HostTensor::from_floats(std::vector<float>(module.out * ranks), {module.out, ranks});
  }
  return adapter;
}

std::vector<Module> target_modules(std::vector<Module> modules, const std::set<std::string>& targets) {
  std::erase_if(modules, [](const Module& module) { return !module.is_linear(); });
  std::set<std::string> endings;
  std::set<std::string> unmatched = targets;
  for (const Module& module : modules) {
    endings.insert(ending_of(module.name));
    std::erase_if(unmatched, [&](const std::string& target) { return is_named_by(target, module); });
  }
  if (!unmatched.empty()) {
    fail(
        "--target-modules: this model has no projection '{}', only {}; its embeddings and head take "
        "--train-embeddings",
        *unmatched.begin(), fmt::join(endings, ", "));
  }
  std::erase_if(modules, [&](const Module& module) {
    if (targets.empty()) return module.kind == ModuleKind::kAuxiliary;
    return std::ranges::none_of(targets,
                                [&](const std::string& target) { return is_named_by(target, module); });
  });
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
                 std::vector<nn::Table*> tables, bool tied_tables, std::vector<Module> modules)
    : linears_(std::move(linears)),
      modules_(std::move(modules)),
      tables_(std::move(tables)),
      replacements_(tables_.size()),
      settings_(in_model_layout(std::move(adapter), modules_, !backend.counting_only())),
      trained_(trained),
      trainables_{backend} {
  for (size_t i = 0; i < modules_.size(); ++i) module_numbers_[modules_[i].name] = i;
  if (trained && has_dropout() && !settings_.parameters.empty()) {
    fail(
        "--dropout cannot go with LoRA on experts or routers, as PEFT would not load the adapter: leave it "
        "out, or "
        "name other projections with --target-modules");
  }
  settle_tables(tied_tables);
  lay_out();
  const auto stored = stored_weights(settings_.tensors, settings_.source);
  trainables_.write(*stored);
  load_frozen_tables(*stored);
  stored->finish();
  bind();
  settings_.targets = targets_of(linears_, settings_);
  settings_.excluded = settings_.layers = {};
  settings_.tensors.clear();
  if (std::ranges::none_of(bindings_, [](const Binding& each) { return bool(each.stacked_a.value); }))
    fail("{}: the adapter has no tensors for LoRA", settings_.source);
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

Module LoraSet::module_of(const nn::Projection& projection) const {
  const auto found = module_numbers_.find(projection.name);
  if (found != module_numbers_.end()) return modules_[found->second];
  return {.name = projection.name, .kind = ModuleKind::kProjection};
}

void LoraSet::lay_out(nn::ParameterGroup& group, const nn::Linear& linear, Binding& binding,
                      uint32_t& stream) const {
  const int64_t rank = round_up(settings_.rank, kRowAlignment);
  const std::vector<nn::Projection>& projections = linear.projections;
  auto& [stacked_a, scale, loras] = binding;
  scale = settings_.scale();
  int64_t stacked = 0;
  for (size_t j = 0; j < loras.size(); ++j) {
    if (!settings_.adapts(module_of(projections[j]))) continue;
    loras[j] = {{stacked, rank}, group.take(projections[j].weight.rows, rank), stream++};
    stacked += rank;
  }
  if (stacked > 0) stacked_a = group.take(stacked, linear.in());
  for (size_t j = 0; j < loras.size(); ++j) {
    if (!loras[j]) continue;
    group.name(adapter_key(projections[j].name, 'A'),
               stacked_a.slice_rows(loras[j]->stacked.first, settings_.rank));
    group.name(adapter_key(projections[j].name, 'B'), loras[j]->b.slice_cols(0, settings_.rank));
  }
}

// Their ops take any rank, so only B's rows are padded.
void LoraSet::lay_out_experts(nn::ParameterGroup& group, const nn::Linear& linear, Binding& binding) const {
  const Module module = module_of(linear.projections.front());
  if (!settings_.adapts(module)) return;
  const int64_t rank = settings_.rank_of(module);
  const nn::Parameter b = group.take(module.all_rows(), rank);
  binding.loras.front() = {{0, rank}, b};
  binding.stacked_a = group.take(module.experts * rank, module.in);
  binding.scale = settings_.scale_of(module);
  group.name(adapter_key(module.name, 'A'), binding.stacked_a);
  group.name(adapter_key(module.name, 'B'), b);
}

// Checkpoints with 8-bit moments depend on the order in which the matrices are taken.
void LoraSet::lay_out() {
  using nn::ParameterGroup;
  int64_t size = 0;
  for (const nn::Table* table : tables_)
    size += trains(*table) ? ParameterGroup::room_for(table->entries, table->width) : 0;
  for (const nn::Linear* linear : linears_) {
    for (const nn::Projection& projection : linear->projections) {
      const Module module = module_of(projection);
      if (!settings_.adapts(module) || (linear->experts > 0 && projection.columns.first > 0)) continue;
      const int64_t rank = settings_.rank_of(module);
      size +=
          ParameterGroup::room_for(
              linear->experts > 0 ? linear->experts * rank : round_up(rank, kRowAlignment), linear->in()) +
          ParameterGroup::room_for(linear->experts > 0 ? module.all_rows() : projection.weight.rows, rank);
    }
  }
  bindings_.resize(linears_.size());
  for (size_t i = 0; i < linears_.size(); ++i) bindings_[i].loras.resize(linears_[i]->projections.size());
  if (size == 0) return;

  ParameterGroup& group = trainables_.groups.emplace_back(trainables_.backend, size, trained_);
  uint32_t stream = 0;
  for (size_t i = 0; i < linears_.size(); ++i) {
    const nn::Linear& linear = *linears_[i];
    linear.experts > 0 ? lay_out_experts(group, linear, bindings_[i])
                       : lay_out(group, linear, bindings_[i], stream);
  }
  for (size_t i = 0; i < tables_.size(); ++i) {
    if (!trains(*tables_[i])) continue;
    replacements_[i] = group.take(tables_[i]->entries, tables_[i]->width);
    group.name(whole_module_key(tables_[i]->name), replacements_[i]);
  }
}

void LoraSet::add_layer(const std::vector<nn::Linear*>& linears) {
  std::vector<int64_t>& ends = trainables_.layer_ends;
  ends.push_back(ends.empty() ? 0 : ends.back());
  for (const nn::Linear* linear : linears) {
    const nn::Parameter& a = linear->lora.a;  // the last that a linear layer takes
    if (a.grad) ends.back() = trainables_.groups.front().first_element(a) + a.grad.rows * a.grad.stride;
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
  return in_peft_layout(std::move(adapter), modules_);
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
    linear.lora = {bindings_[i].stacked_a, bindings_[i].scale, static_cast<float>(settings_.dropout)};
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
