#include "backend/gpu/launchers/project.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "backend/gpu/compile/tuner.h"
#include "backend/gpu/launchers/matmul.h"

namespace temper::gpu {
namespace {

constexpr int kRowWaves = 2;  // in a group whose waves take whole rows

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

void launch_in_shape(Queue& queue, const ops::Project& op, const ProjectShape& shape) {
  const auto [dispatch, params, weights, lora_b] = project_launch(queue.chip, op, shape);
  queue.launch(
      dispatch, params,
      {in(op.x), in(floats_or_unread(op.norm_weight, op.x)), in(retyped(weights[0], DType::kU8)),
       in(retyped(weights[1], DType::kU8)), in(retyped(weights[2], DType::kU8)),
       in(either(op.lora_down, op.x)), in(lora_b[0]), in(lora_b[1]), in(lora_b[2]),
       in(floats_or_unread(op.bias, op.x)), in(either(op.addend, op.x)), out(retyped(op.out, DType::kU8))});
}

std::string name_of_contest(bool single, bool quantized) {
  return fmt::format("project {} {}", single, quantized);
}

// One row or four, by 60 MB of weights. Q4_K stands for all quantised types. The
// shapes add in different orders, and tiles round the weights.
Contest contest_of_projections(const Chip& chip, bool single, bool quantized, bool plain_tiles) {
  const auto shapes = project_shapes(chip, single, plain_tiles);
  const auto launch = [=](Queue& queue, Problem& problem, size_t index) {
    constexpr int64_t kWidth = 4096;
    const int64_t rows = single ? 1 : 4, outputs = quantized ? 25600 : 7168;
    launch_in_shape(queue,
                    {.x = problem.input(DType::kBF16, rows, kWidth),
                     .weights = {problem.input(quantized ? DType::kQ4K : DType::kBF16, outputs, kWidth)},
                     .out = problem.output(DType::kF32, rows, outputs)},
                    shapes[index]);
  };
  return {name_of_contest(single, quantized), shapes.size(), launch, 1.0F / 128};
}

}  // namespace

// The choice holds for any size, and so the self-check's small cases run the chosen shape too.
ProjectShape choose_project_shape(const Queue& queue, bool single, DType weight) {
  const auto shapes = project_shapes(queue.chip, single, queue.plain_tiles);
  if (const auto forced = forced_shape(queue, "TEMPER_DECODE_SHAPE", shapes.size())) return shapes[*forced];
  // An op that has fallen back to plain tiles is not worth another contest.
  if (shapes.size() == 1 || queue.gpu == nullptr || queue.plain_tiles == queue.chip.matrix_unit)
    return shapes[0];
  const bool quantized = is_quantized(weight);
  return shapes[tuned_shape(*queue.gpu, name_of_contest(single, quantized), [&] {
    return std::vector{contest_of_projections(queue.chip, true, quantized, queue.plain_tiles),
                       contest_of_projections(queue.chip, false, quantized, queue.plain_tiles)};
  })];
}

ProjectLaunch project_launch(const Chip& chip, const ops::Project& op, const ProjectShape& shape,
                             int64_t experts, int64_t copies) {
  const bool by_rows = shape.wave_rows > 0;
  // Groups on a compute unit, as far as registers allow. 0 leaves it to the compiler.
  const int resident = by_rows ? 0 : shape.tokens == 2 ? 1 : 2;
  const int64_t token_groups = ceil_div(op.x.rows, shape.tokens);
  const int64_t group_rows =
      by_rows ? int64_t{shape.wave_rows} * kRowWaves / (op.gate ? 2 : 1)
              : rows_of_groups(
                    op.out.cols,
                    std::max<int64_t>(1, int64_t{resident} * chip.compute_units / (token_groups * copies)),
                    shape.on_tiles ? 16 : 4);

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
  const KernelSpec kernel{shape.on_tiles ? "project_tiles.h" : "project_lanes.h",
                          "project",
                          by_rows ? kRowWaves * chip.wave : kThreads,
                          {{"TOKENS", shape.tokens},
                           {"WAVE_ROWS", shape.wave_rows},
                           {"HOLDS_SCALE_TABLE", !by_rows},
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
  const ProjectShape shape = choose_project_shape(queue, op.x.rows == 1, op.weights[0].type);
  with_norm(queue, op, shape, [&](const ops::Project& rest) { launch_in_shape(queue, rest, shape); });
}

}  // namespace temper::gpu
