#include "checkpoints/module_weights.h"

#include <fmt/format.h>

#include <cstring>
#include <numeric>

#include "base/error.h"
#include "base/integers.h"
#include "quant/rows.h"
#include "system/parallel_for.h"

namespace temper {
namespace {

std::vector<std::string> projections_in(const Module& module) {
  if (module.is_gate_up()) return {"gate_proj", "up_proj"};
  return {module.name.substr(module.parent().size() + 1)};
}

HostTensor as_rows(HostTensor tensor, int64_t rows) {
  tensor.shape = {rows, tensor.count() / rows};
  return tensor;
}

// Quantised stacks stay one matrix.
HostTensor shaped(HostTensor tensor, std::vector<int64_t> shape) {
  if (!is_quantized(tensor.type)) tensor.shape = std::move(shape);
  return tensor;
}

// Renames the tensors of a module, such as its weight and its scales.
void rename_module(TensorMap& tensors, const std::string& from, const std::string& to) {
  const std::string prefix = from + ".";
  TensorMap renamed;
  for (auto at = tensors.lower_bound(prefix); at != tensors.end() && at->first.starts_with(prefix);) {
    auto entry = tensors.extract(at++);
    entry.key().replace(0, from.size(), to);
    renamed.insert(std::move(entry));
  }
  tensors.merge(renamed);
}

// Experts are parameters to Transformers, but Granite's checkpoints and MLX's have them as modules, with a
// ".weight". Those get the experts' own path here.
void settle_names(TensorMap& tensors, const Module& module) {
  if (!module.stored_name.empty()) rename_module(tensors, module.stored_name, module.name);
  if (module.experts == 0) return;
  const std::string experts = module.parent(), block = experts.substr(0, experts.rfind('.'));
  for (const std::string& projection : projections_in(module)) {
    for (const std::string& in_mlx : {block + ".switch_mlp.", experts + ".switch_glu."})
      rename_module(tensors, in_mlx + projection, fmt::format("{}.{}", experts, projection));
  }
}

// MLX has a convolution as [channels, taps, 1], and where it has made one so, it has added the norms'
// offsets.
void undo_mlx_changes(TensorMap& tensors, const std::vector<Module>& modules) {
  bool is_mlx = false;
  for (const Module& module : modules) {
    const std::vector<int64_t>& shape = module.stored_shape;
    const auto found = tensors.find(module.weight_name());
    if (!module.is_convolution() || shape[2] == 1 || found == tensors.end() ||
        found->second.shape != std::vector{shape[0], shape[2], shape[1]})
      continue;
    found->second.shape = shape;
    is_mlx = true;
  }
  for (const Module& module : modules) {
    const auto found = is_mlx && module.offset != 0 ? tensors.find(module.weight_name()) : tensors.end();
    if (found == tensors.end() || !is_float(found->second.type)) continue;
    std::vector<float> values = found->second.to_floats();
    for (float& value : values) value -= module.offset;
    found->second = HostTensor::from_floats(std::move(values), found->second.shape);
  }
}

class CheckpointWeights final : public Weights {
 public:
  CheckpointWeights(std::unique_ptr<Weights> stored, const std::vector<Module>& modules)
      : stored_(std::move(stored)) {
    for (const Module& module : modules) {
      if (module.experts == 0) continue;
      note(module);
      if (!module.is_gate_up()) continue;
      for (const Module& half : module.halves()) note_as_module(half);
    }
  }

  bool has(const std::string& name) const override { return experts_.contains(name) || stored_->has(name); }

  DType type_of(const std::string& name) const override {
    const auto found = experts_.find(name);
    if (found == experts_.end()) return stored_->type_of(name);
    const DType type = stored_->type_of(found->second.sources.front());
    return found->second.sources.size() > 1 ? stacked_type(type) : type;
  }

  HostTensor take(const std::string& name, const std::vector<int64_t>& shape) override {
    const auto found = experts_.find(name);
    if (found == experts_.end()) return stored_->take(name, shape);
    const auto& [sources, gpt_oss] = found->second;
    if (sources.size() > 1) return shaped(take_one_by_one(name, sources, shape), shape);
    if (!gpt_oss) return stored_->take(sources.front(), shape);
    const bool is_transposed = shape.size() == 3 && is_float(stored_->type_of(name));
    const HostTensor stored =
        stored_->take(name, is_transposed ? std::vector{shape[0], shape[2], shape[1]} : shape);
    HostTensor tensor = is_transposed ? transposed_matrices(stored) : stored;
    if (const auto order = gpt_oss->row_sources(true); !order.empty())
      tensor = select_rows(as_rows(tensor, gpt_oss->all_rows()), order);
    if (tensor.data != stored.data) release_pages(stored);
    return shaped(tensor, shape);
  }

  void finish() override { stored_->finish(); }

 private:
  struct Stored {
    std::vector<std::string> sources;
    std::optional<Module> gpt_oss;
  };

  bool note_as_module(const Module& module) {
    if (!stored_->has(module.name + ".weight")) return false;
    experts_[module.weight_name()] = {{module.name + ".weight"}};
    if (module.has_bias) experts_[module.bias_name()] = {{module.name + ".bias"}};
    return true;
  }

  void note(const Module& module) {
    if (note_as_module(module)) return;
    if (stored_->has(module.name)) {
      if (module.storage != ExpertStorage::kGptOss) return;
      experts_[module.weight_name()] = {{module.weight_name()}, module};
      experts_[module.bias_name()] = {{module.bias_name()}, module};
      return;
    }
    const std::vector<std::string> sources = expert_weight_names(module);
    if (stored_->has(sources.front())) experts_[module.name] = {sources};
  }

  HostTensor take_one_by_one(const std::string& name, const std::vector<std::string>& sources,
                             const std::vector<int64_t>& shape) {
    std::vector<HostTensor> matrices;
    matrices.reserve(sources.size());
    for (const std::string& source : sources)
      matrices.push_back(stored_->take(source, {shape[0] * shape[1] / std::ssize(sources), shape[2]}));
    HostTensor stack = naming(name, [&] { return stack_rows(matrices); });
    for (const HostTensor& matrix : matrices) release_pages(matrix);
    return stack;
  }

  std::unique_ptr<Weights> stored_;
  std::map<std::string, Stored> experts_;  // those that are not stored as the model has them
};

}  // namespace

std::vector<Module> stored_parts(const Weights& weights, const Module& module) {
  if (!module.is_gate_up() || weights.has(module.weight_name())) return {module};
  std::vector<Module> halves = module.halves();
  return weights.has(halves.front().weight_name()) ? halves : std::vector{module};
}

HostTensor take_weight(Weights& weights, const Module& module) {
  std::vector<HostTensor> parts;
  for (const Module& part : stored_parts(weights, module))
    parts.push_back(weights.take(part.weight_name(), part.shape()));
  return parts.size() == 1 ? parts[0] : shaped(joined_halves(module, parts[0], parts[1]), module.shape());
}

HostTensor take_bias(Weights& weights, const Module& module) {
  std::vector<HostTensor> parts;
  for (const Module& part : stored_parts(weights, module))
    parts.push_back(weights.take(part.bias_name(), part.bias_shape()));
  return parts.size() == 1 ? parts[0]
                           : shaped(joined_halves(module, parts[0], parts[1]), module.bias_shape());
}

void check_modules(Weights& weights, const std::vector<Module>& modules) {
  for (const Module& module : modules) {
    for (const Module& part : stored_parts(weights, module)) {
      release_pages(weights.take(part.weight_name(), part.shape()));
      if (part.has_bias) weights.take(part.bias_name(), part.bias_shape());
    }
  }
  weights.finish();
}

HostTensor reshaped(HostTensor tensor, std::vector<int64_t> shape) {
  tensor.shape = std::move(shape);
  return tensor;
}

HostTensor transposed_matrices(const HostTensor& stack) {
  constexpr int64_t kTile = 32;
  const int64_t rows = stack.shape[1], cols = stack.shape[2], strips = ceil_div(rows, kTile);
  HostTensor result{stack.type, {stack.shape[0], cols, rows}};
  char* const to = result.allocate();
  const auto transpose = [&]<class Value>(Value /*zero*/) {
    parallel_for(stack.shape[0] * strips, threads_for(stack.count()), [&](int64_t task) {
      const int64_t matrix = task / strips * rows * cols, first = task % strips * kTile;
      for (int64_t col = 0; col < cols; ++col) {
        for (int64_t row = first; row < std::min(rows, first + kTile); ++row)
          reinterpret_cast<Value*>(to)[matrix + col * rows + row] =
              value_at<Value>(stack.data, matrix + row * cols + col);
      }
    });
  };
  size_of(stack.type) == 2 ? transpose(uint16_t{}) : transpose(uint32_t{});
  return result;
}

std::unique_ptr<Weights> checkpoint_weights(TensorMap tensors, const std::vector<Module>& modules,
                                            const Path& source) {
  for (const Module& module : modules) settle_names(tensors, module);
  undo_mlx_changes(tensors, modules);
  return std::make_unique<CheckpointWeights>(stored_weights(std::move(tensors), source), modules);
}

bool has_copied_experts(const TensorMap& tensors, const std::vector<Module>& modules) {
  return std::ranges::any_of(modules, [&](const Module& module) {
    return module.experts > 0 && (module.storage == ExpertStorage::kGptOss ||
                                  tensors.contains(module.parent() + ".0.down_proj.weight"));
  });
}

std::vector<std::string> expert_weight_names(const Module& module) {
  std::vector<std::string> names;
  for (int64_t expert = 0; expert < module.experts; ++expert) {
    for (const std::string& projection : projections_in(module))
      names.push_back(fmt::format("{}.{}.{}.weight", module.parent(), expert, projection));
  }
  return names;
}

HostTensor joined_halves(const Module& module, const HostTensor& gate, const HostTensor& up) {
  const int64_t rows = module.all_rows() / 2;
  std::array halves{as_rows(gate, rows), as_rows(up, rows)};
  for (HostTensor& half : halves) {
    if (gate.type != up.type) half = HostTensor::from_floats(decoded(half).to_floats(), half.shape);
  }
  std::vector<int64_t> order(2 * rows);
  for (int64_t half = 0, row = 0; half < 2; ++half) {
    for (const int64_t place : module.rows_of_half(half)) order[place] = row++;
  }
  return select_rows(stack_rows(halves), order);
}

}  // namespace temper
