#include "nn/project_many.h"

#include <algorithm>

#include "nn/fp8.h"

namespace temper::nn {
namespace {

constexpr size_t kProjectedAtOnce = std::tuple_size_v<decltype(ops::Project::weights)>;

// Some neighbouring projections as a layer of their own.
Linear some_projections(const Linear& layer, size_t first, size_t end) {
  Linear part{.projections = {layer.projections.begin() + first, layer.projections.begin() + end},
              .keeps_precision = true};
  const int64_t first_column = part.projections.front().columns.first;
  Columns ranks;
  for (Projection& projection : part.projections) {
    projection.columns.first -= first_column;
    if (!projection.lora) continue;
    if (ranks.count == 0) ranks.first = projection.lora->stacked.first;
    projection.lora->stacked.first -= ranks.first;
    ranks.count += projection.lora->stacked.count;
  }
  if (layer.bias) part.bias = layer.bias.slice_cols(first_column, part.out());
  if (ranks.count > 0) part.lora = {layer.lora.a.slice_rows(ranks.first, ranks.count), layer.lora.scale};
  return part;
}

}  // namespace

Tensor project_many(Tape& tape, const Linear& layer, const Tensor& x, const Tensor& norm_weight,
                    float epsilon) {
  Fusions fusions{.norm_weight = norm_weight, .epsilon = epsilon};
  if (x.rows > tape.backend().max_projected_rows() || uses_fp8(tape, layer, x))
    return project(tape, layer, x, fusions);
  if (layer.augmented && layer.lora.rank() == 0) {
    const Tensor joined = layer.augmented.slice_rows(0, layer.out()).slice_cols(0, layer.in());
    return project(tape, {{{"", joined, {0, layer.out()}}}, layer.bias}, x, fusions);
  }

  Tensor out = tape.activation(x.rows, layer.out());
  const auto& all = layer.projections;
  for (size_t first = 0, end = 0; first < all.size(); first = end) {
    // The op leaves no gaps between its projections' columns.
    end = first + 1;
    while (end < std::min(all.size(), first + kProjectedAtOnce) &&
           all[end - 1].columns.end() == all[end].columns.first)
      ++end;
    const Linear part = some_projections(layer, first, end);
    fusions.out = out.slice_cols(all[first].columns.first, part.out());
    project(tape, part, x, fusions);
  }
  return out;
}

}  // namespace temper::nn
