#include "backend/gpu/launchers/project.h"

#include <algorithm>
#include <set>

#include "backend/gpu/launchers/matmul.h"

namespace temper::gpu {
namespace {

struct Part {
  Tensor weight, lora_b;
  ProjectedPart place;
};

// A gate's two halves are two parts, even of one weight.
std::vector<Part> parts_of(const ops::Project& op, int64_t experts) {
  std::vector<Part> parts;
  int first_col = 0;
  int first_rank = 0;
  for (size_t p = 0; p < op.weights.size() && op.weights[p]; ++p) {
    const Tensor& weight = op.weights[p];
    const ProjectedPart place{.codes = codes_params(weight),
                              .lora_stride = op.lora_b[p].stride,
                              .type = weight_type(weight.type),
                              .first_row = 0,
                              .rows = static_cast<int>(weight.rows / experts),
                              .first_col = first_col,
                              .first_rank = first_rank,
                              .rank = static_cast<int>(op.lora_b[p].cols)};
    parts.push_back({weight, either(op.lora_b[p], op.x), place});
    first_col += place.rows;
    first_rank += place.rank;
  }
  if (op.gate && parts.size() == 1) {
    const int half = parts[0].place.rows /= 2;
    parts.push_back(parts[0]);
    parts[1].place.first_row = parts[1].place.first_col = half;
  }
  return parts;
}

// The groups fill the chip a whole number of times.
int64_t rows_of_groups(int64_t rows, int64_t resident, int64_t step_rows) {
  const int64_t rounds = ceil_div(rows, kMostProjectedRows * resident);
  return round_up(ceil_div(rows, rounds * resident), step_rows);
}

}  // namespace

ProjectLaunch project_launch(const Queue& queue, const ops::Project& op, int64_t experts, int64_t copies) {
  const Chip& chip = queue.chip;
  const bool single = op.x.rows == 1;
  // Apple's tiles are no faster than its multiply-adds.
  const bool on_tiles = !single && !queue.plain_tiles && chip.family != Family::kApple;
  const int tokens = on_tiles ? 8 : single ? 1 : 2;
  const int resident = tokens == 2 ? 1 : 2;  // groups on a compute unit, as far as registers allow
  const int64_t token_groups = ceil_div(op.x.rows, tokens);
  const int64_t group_rows = rows_of_groups(
      op.out.cols, std::max<int64_t>(1, int64_t{resident} * chip.compute_units / (token_groups * copies)),
      on_tiles ? 16 : 4);

  std::vector<Part> parts = parts_of(op, experts);
  std::set<int> distinct;
  for (const Part& part : parts) distinct.insert(part.place.type);
  std::vector<int> types(distinct.begin(), distinct.end());
  types.resize(3, *distinct.rbegin());
  std::array<int, 3> ends{};
  for (size_t p = 0, end = 0; p < ends.size(); ++p) {
    if (p < (op.gate ? 1 : parts.size())) end += ceil_div(parts[p].place.rows, group_rows);
    ends[p] = static_cast<int>(end);
  }
  parts.resize(ends.size(), Part(parts[0]));

  const ProjectParams params{.part_0 = parts[0].place,
                             .part_1 = parts[1].place,
                             .part_2 = parts[2].place,
                             .x_stride = op.x.stride,
                             .down_stride = op.lora_down.stride,
                             .addend_stride = op.addend.stride,
                             .out_stride = op.out.stride,
                             .first_group_1 = ends[0],
                             .first_group_2 = ends[1],
                             .group_rows = static_cast<int>(group_rows),
                             .token_groups = static_cast<int>(token_groups),
                             .tokens = static_cast<int>(op.x.rows),
                             .width = static_cast<int>(op.x.cols),
                             .normed = static_cast<bool>(op.norm_weight),
                             .gated = op.gate.has_value(),
                             .activation = static_cast<int>(op.gate.value_or(ops::Activation::kSilu)),
                             .has_bias = static_cast<bool>(op.bias),
                             .has_addend = static_cast<bool>(op.addend),
                             .out_is_f32 = op.out.type == DType::kF32,
                             .epsilon = op.epsilon,
                             .lora_scale = op.lora_scale};
  const KernelSpec kernel{on_tiles ? "project_tiles.h" : "project_lanes.h",
                          "project",
                          kThreads,
                          {{"TOKENS", tokens},
                           {"WEIGHT_TYPE_0", types[0]},
                           {"WEIGHT_TYPE_1", types[1]},
                           {"WEIGHT_TYPE_2", types[2]},
                           {"RESIDENT_GROUPS", resident}}};
  return {{kernel, {ends[2] * token_groups, copies}, 8 * op.out.rows * op.x.cols * op.out.cols},
          params,
          {parts[0].weight, parts[1].weight, parts[2].weight},
          {parts[0].lora_b, parts[1].lora_b, parts[2].lora_b}};
}

void launch_op(Queue& queue, const ops::Project& op) {
  if (op.norm_weight && (op.x.rows > 1 || !can_fuse_norm(op.x.cols))) return launch_after_norm(queue, op);
  const auto [dispatch, params, weights, lora_b] = project_launch(queue, op);
  queue.launch(
      dispatch, params,
      {in(op.x), in(floats_or_unread(op.norm_weight, op.x)), in(retyped(weights[0], DType::kU8)),
       in(retyped(weights[1], DType::kU8)), in(retyped(weights[2], DType::kU8)),
       in(either(op.lora_down, op.x)), in(lora_b[0]), in(lora_b[1]), in(lora_b[2]),
       in(floats_or_unread(op.bias, op.x)), in(either(op.addend, op.x)), out(retyped(op.out, DType::kU8))});
}

}  // namespace temper::gpu
