#include "checkpoints/adapter_layout.h"

#include <fmt/ranges.h>

#include <charconv>
#include <numbers>

#include "base/error.h"
#include "checkpoints/module_weights.h"
#include "quant/rows.h"

namespace temper {
namespace {

// Of the values taken as a matrix of so many rows.
HostTensor transposed_as(const HostTensor& tensor, int64_t rows, std::vector<int64_t> shape) {
  return reshaped(transposed_matrices(reshaped(tensor, {1, rows, tensor.count() / rows})), std::move(shape));
}

HostTensor with_rows(const HostTensor& matrix, const std::vector<int64_t>& order) {
  return order.empty() ? matrix : select_rows(matrix, order);
}

HostTensor with_columns(const HostTensor& matrix, const std::vector<int64_t>& order) {
  if (order.empty()) return matrix;
  const int64_t rows = matrix.shape[0], cols = matrix.shape[1];
  return transposed_as(select_rows(transposed_as(matrix, rows, {cols, rows}), order), cols, matrix.shape);
}

bool differs_in_peft(const Adapter& adapter, const Module& module) {
  return (module.experts > 0 || module.gguf.in_use) && adapter.adapts(module);
}

HostTensor take_out(Adapter& adapter, const std::string& key, const std::vector<int64_t>& shape) {
  TensorMap one;
  if (auto entry = adapter.tensors.extract(key)) one.insert(std::move(entry));
  return stored_weights(std::move(one), adapter.source)->take(key, shape);
}

// The number of experts that have modules of their own, by the path of their list.
std::map<std::string, int64_t> listed_experts(const Adapter& adapter) {
  constexpr std::string_view kList = ".experts.";
  const size_t prefix = adapter_key("", 'A').find("..") + 1;
  std::map<std::string, int64_t> counts;
  for (const auto& [key, tensor] : adapter.tensors) {
    const size_t at = key.find(kList);
    uint16_t number = 0;
    if (at == std::string::npos || at < prefix ||
        std::from_chars(key.data() + at + kList.size(), key.data() + key.size(), number).ec != std::errc())
      continue;
    int64_t& count = counts[key.substr(prefix, at + kList.size() - 1 - prefix)];
    count = std::max<int64_t>(count, number + 1);
  }
  return counts;
}

// The projections' A matrices are stacked, and their B matrices lie along a diagonal. If the adapter has only
// one of two projections, the other gets its A and no B.
void stack_projections(Adapter& adapter, const std::string& list, int64_t experts,
                       const std::vector<const char*>& projections, const std::string& path) {
  const int64_t rank = adapter.rank, parts = std::ssize(projections);
  const auto key = [&](int64_t expert, int64_t part, char matrix) {
    return adapter_key(fmt::format("{}.{}.{}", list, expert, projections[part]), matrix);
  };
  const auto has = [&](int64_t part) {
    return adapter.tensors.contains(key(0, part, 'A')) || adapter.tensors.contains(key(0, part, 'B'));
  };
  const int64_t first = has(0) ? 0 : parts - 1;
  const bool lacks_one = !has(0) || !has(parts - 1);
  const auto size = [&](char matrix) {
    const auto found = adapter.tensors.find(key(0, first, matrix));
    if (found == adapter.tensors.end()) fail("the tensor {} is missing", key(0, first, matrix));
    return found->second.count() / rank;
  };
  const int64_t in = size('A'), out = size('B');
  // Twice the rank and alpha would raise rsLoRA's scale.
  const float factor = parts == 2 && adapter.rank_stabilised ? 1 / std::numbers::sqrt2_v<float> : 1;
  std::vector<HostTensor> a, b;
  for (int64_t i = 0; i < experts * parts; ++i) {
    const int64_t expert = i / parts, part = i % parts;
    a.push_back(lacks_one && part > 0 ? a.back()
                                      : take_out(adapter, key(expert, first + part, 'A'), {rank, in}));
    b.push_back(lacks_one && part != first
                    ? HostTensor::from_floats(std::vector<float>(out * rank), {out, rank})
                    : take_out(adapter, key(expert, part, 'B'), {out, rank}));
  }
  const int64_t width = parts * rank * experts;
  std::vector<float> diagonal(parts * out * width);
  for (int64_t i = 0; i < experts * parts; ++i) {
    const std::vector<float> values = b[i].to_floats();
    for (int64_t at = 0; at < out * rank; ++at)
      diagonal[(i % parts * out + at / rank) * width + (i % parts * rank + at % rank) * experts + i / parts] =
          factor * values[at];
  }
  adapter.tensors[adapter_key(path, 'A')] = stack_rows(a);
  adapter.tensors[adapter_key(path, 'B')] =
      HostTensor::from_floats(std::move(diagonal), {parts * out, width});
}

}  // namespace

std::string path_in_peft(const Adapter& adapter, const Module& module) {
  if (module.experts == 0) return module.name;
  const bool is_inner = module.is_gate_up() && adapter.adapts_parameter(module.parent() + ".down_proj");
  return module.parent() + (is_inner ? ".base_layer" : "");
}

Adapter in_model_layout(Adapter adapter, const std::vector<Module>& modules, bool values) {
  TensorMap changed;
  for (const Module& module : modules) {
    if (!differs_in_peft(adapter, module)) continue;
    const std::string path = path_in_peft(adapter, module);
    const int64_t rank = adapter.rank_of(module), experts = std::max<int64_t>(module.experts, 1);
    const HostTensor a = take_out(adapter, adapter_key(path, 'A'), {experts * rank, module.in});
    const HostTensor b = take_out(adapter, adapter_key(path, 'B'), {module.out, rank * experts});
    const std::vector<int64_t> b_shape{module.all_rows(), rank};
    changed[adapter_key(module.name, 'A')] = values ? with_columns(a, module.column_sources(true)) : a;
    changed[adapter_key(module.name, 'B')] =
        values ? with_rows(transposed_as(b, module.out * rank, b_shape), module.row_sources(true))
               : reshaped(b, b_shape);
  }
  adapter.tensors.merge(changed);
  return adapter;
}

Adapter in_peft_layout(Adapter adapter, const std::vector<Module>& modules) {
  TensorMap changed;
  for (const Module& module : modules) {
    if (!differs_in_peft(adapter, module)) continue;
    const std::string path = path_in_peft(adapter, module);
    const int64_t rank = adapter.rank_of(module), experts = std::max<int64_t>(module.experts, 1);
    const HostTensor a = take_out(adapter, adapter_key(module.name, 'A'), {experts * rank, module.in});
    const HostTensor b = take_out(adapter, adapter_key(module.name, 'B'), {module.all_rows(), rank});
    changed[adapter_key(path, 'A')] = with_columns(a, module.column_sources(false));
    changed[adapter_key(path, 'B')] =
        transposed_as(with_rows(b, module.row_sources(false)), experts, {module.out, rank * experts});
  }
  adapter.tensors.merge(changed);
  return adapter;
}

void stack_expert_loras(Adapter& adapter) {
  for (const auto& [list, experts] : listed_experts(adapter)) {
    const auto has = [&](const char* projection) {
      return adapter.tensors.contains(adapter_key(fmt::format("{}.0.{}", list, projection), 'A'));
    };
    const bool has_down = has("down_proj");
    if (has("gate_proj") || has("up_proj")) {
      stack_projections(adapter, list, experts, {"gate_proj", "up_proj"},
                        has_down ? list + ".base_layer" : list);
      adapter.parameters.insert(list + ".gate_up_proj");
      adapter.doubles_gate_up = true;
    }
    if (has_down) {
      stack_projections(adapter, list, experts, {"down_proj"}, list);
      adapter.parameters.insert(list + ".down_proj");
    }
    // The router was a linear layer too.
    const std::string router = list.substr(0, list.rfind('.')) + ".gate";
    if (adapter.tensors.contains(adapter_key(router, 'A'))) adapter.parameters.insert(router + ".weight");
  }
}

}  // namespace temper
