#include <algorithm>
#include <array>

#include "backend/gpu/kernels/dropped_product.h"
#include "backend/gpu/kernels/lora.h"
#include "backend/gpu/kernels/lora_sums.h"
#include "backend/gpu/launchers/launcher.h"

// kernels/lora.h says what strips, teams and products across and down are.
namespace temper::gpu {
namespace {

struct Pass {
  std::string_view function;
  int matrices;  // large ones that it reads or writes
  int across;    // products
  int down;
  bool has_grad_a = false;  // as the last of those
};

constexpr Pass kLoraDown{"lora_down", 1, 1, 0};
constexpr Pass kLoraDownBackward{"lora_down_backward", 1, 0, 1, true};
constexpr Pass kLoraBackward{"lora_backward", 1, 1, 1};
constexpr Pass kSwiGlu{"swiglu_with_lora", 3, 1, 0};
constexpr Pass kSwiGluBackward{"swiglu_backward_with_lora", 5, 2, 3, true};

struct Shape {
  int threads;
  int strip;
  int step;
  int groups_per_unit;
  int min_steps;  // a team with fewer costs more than it gains
};

// Wide strips leave fewer partial results, and take more registers, as does a second tile of the rank. The
// roomy shapes were timed on an H100. With 512 threads, SwiGLU's backward pass runs out of registers.
Shape shape_of(const Pass& pass, const Queue& queue, int rank_tiles) {
  const Chip& chip = queue.chip;
  const bool roomy = chip.family == Family::kNvidia && chip.group_memory >= 96 * kKiB && !queue.plain_tiles;
  if (pass.function == kSwiGluBackward.function) {
    if (roomy) return {384, 384 / rank_tiles, 16 * rank_tiles, 1, 2};
    // Four waves would each need more than half of a SIMD's registers. gfx908 has too few for eight.
    if (chip.family == Family::kCdna && chip.target != "gfx908" && rank_tiles > 1)
      return {512, 128, 32, 1, 2};
    return {256, chip.group_memory >= 64 * kKiB ? 256 / rank_tiles : 128, 16, 2, 2};
  }
  // Each group first loads its factor. At the lower clock of a real step, many short groups lose a fifth to
  // that.
  if (pass.function == kSwiGlu.function)
    return roomy && rank_tiles > 1 ? Shape{512, 512, 16, 8, 2} : Shape{256, 512 / rank_tiles, 16, 4, 2};
  if (roomy && pass.function != kLoraBackward.function) return {256, 256, 32, 3, 2};
  return roomy ? Shape{256, 256, 32, 2, 2} : Shape{256, 512 / rank_tiles, 16, 2, 4};
}

// Groups run `places` at a time and take equally long, so a few too many cost a whole round. This finds the
// fewest rounds that are four fifths full.
int64_t teams_to_fill(int64_t places, int64_t strips) {
  int64_t room = places;
  while (5 * (room % strips) > room) room += places;
  return room / strips;
}

int tiles_of(int64_t rank) { return static_cast<int>(ceil_div(rank, 16)); }

// How a pass over a matrix is cut up, and its partial results.
struct Cut {
  Pass pass;
  Dispatch dispatch;
  LoraParams params;  // without the strides
  Tensor partials;
};

Cut cut_up(Queue& queue, const Pass& pass, const Tensor& matrix, int64_t rank,
           const ops::DropoutMask& mask = {}, ops::Activation activation = {}, int64_t parts = 1) {
  const int rank_tiles = tiles_of(rank / parts);
  const Shape shape = shape_of(pass, queue, rank_tiles);
  const int64_t strips = ceil_div(matrix.cols, shape.strip);
  const int64_t steps = ceil_div(matrix.rows, shape.step);
  const int64_t teams =
      std::min(teams_to_fill(int64_t{shape.groups_per_unit} * queue.chip.compute_units, strips * parts),
               ceil_div(steps, shape.min_steps));
  const int64_t across_floats = strips * pass.across * matrix.rows * rank;
  const int64_t down_floats = teams * pass.down * round_up(matrix.cols, 16) * rank;

  const KernelSpec kernel{"lora.h",
                          pass.function,
                          shape.threads,
                          {{"LORAS", std::max(pass.across, pass.down)},
                           {"STRIP", shape.strip},
                           {"STEP", shape.step},
                           {"RANK_TILES", rank_tiles},
                           {"DROPS", mask.keys ? 1 : 0},
                           constant_for(activation)}};
  const int64_t per_value = 2 * int64_t{pass.matrices} + (pass.across + pass.down) * rank;
  return {pass,
          {kernel, {strips * parts, teams}, matrix.rows * matrix.cols * per_value},
          {.down_start = across_floats,
           .rows = static_cast<int>(matrix.rows),
           .cols = static_cast<int>(matrix.cols),
           .rank = static_cast<int>(rank / parts),
           .down_cols = static_cast<int>(round_up(matrix.cols, 16)),
           .parts = static_cast<int>(parts),
           .jump = static_cast<int>(teams * shape.step),
           .stream = mask.stream,
           .threshold = mask.threshold()},
          queue.scratch(DType::kF32, 1, across_floats + down_floats)};
}

// A product, and where its partial results are.
struct Result {
  Tensor to;
  PartialSum from{};
};

// The pass's product across for one of the kernel's LoRAs.
Result across(const Cut& cut, int lora, const Tensor& to, float scale) {
  const int64_t rank = int64_t{cut.params.parts} * cut.params.rank, size = cut.params.rows * rank;
  return {to,
          {.start = lora * size,
           .slice_stride = cut.pass.across * size,
           .from_stride = rank,
           .slices = static_cast<int>(cut.dispatch.grid.x / cut.params.parts),
           .scale = scale}};
}

Result down(const Cut& cut, int lora, const Tensor& to) {
  const int64_t rank = int64_t{cut.params.parts} * cut.params.rank, cols = cut.params.down_cols;
  return {to,
          {.start = cut.params.down_start + lora * cols * rank,
           .slice_stride = cut.pass.down * cols * rank,
           .from_stride = cut.pass.has_grad_a && lora + 1 == cut.pass.down ? cols : rank,
           .slices = static_cast<int>(cut.dispatch.grid.y),
           .scale = 1}};
}

using Results = std::array<Result, 3>;  // any may be absent

constexpr int kSlicesPerThread = 4;
constexpr int kMaxSharers = 32;  // a group still reads 128 adjacent bytes of each slice

void launch_sums(Queue& queue, const Cut& cut, const Results& thin, const Results& grads) {
  int groups = 0;
  const auto placed = [&](const Result& result) {
    const Tensor& to = result.to;
    PartialSum sum = result.from;
    sum.to_stride = to.stride;
    sum.rows = static_cast<int>(to.rows);
    sum.cols = static_cast<int>(to.cols);
    sum.sharers = 1;
    while (sum.sharers * kSlicesPerThread < sum.slices && sum.sharers < kMaxSharers) sum.sharers *= 2;
    sum.first_group = groups;
    groups += static_cast<int>(ceil_div(to.rows * ceil_div(to.cols, 4), kThreads / sum.sharers));
    sum.end_group = groups;
    return sum;
  };
  PartialSumsParams params{};
  for (size_t i = 0; i < thin.size(); ++i) params.across[i] = placed(thin[i]);
  for (size_t i = 0; i < grads.size(); ++i) params.down[i] = placed(grads[i]);
  const Tensor unused = retyped(cut.partials, DType::kBF16);
  queue.launch({{"lora_sums.h", "sum_partials", kThreads}, {groups}, 4 * cut.partials.cols}, params,
               {in(cut.partials), out(either(thin[0].to, unused)), out(either(thin[1].to, unused)),
                out(either(thin[2].to, unused)), out(either(grads[0].to, cut.partials)),
                out(either(grads[1].to, cut.partials)), out(either(grads[2].to, cut.partials))});
}

Tensor keys_or_unread(const ops::DropoutMask& mask, const Tensor& stand_in) {
  return mask.keys ? mask.keys : retyped(stand_in, DType::kI32);
}

}  // namespace

void launch_op(Queue& queue, const ops::LoraDown& op) {
  const ops::LoraInput& lora = op.lora;
  Cut cut = cut_up(queue, kLoraDown, op.x, lora.down.cols, lora.mask, {}, op.parts);
  cut.params.stride[0] = op.x.stride;
  cut.params.factor_stride[0] = lora.a.stride;
  queue.launch(cut.dispatch, cut.params,
               {in(op.x), in(lora.a), in(keys_or_unread(lora.mask, op.x)), out(cut.partials)});
  launch_sums(queue, cut, {across(cut, 0, lora.down, lora.scale)}, {});
}

void launch_op(Queue& queue, const ops::LoraDownBackward& op) {
  const ops::LoraInputGradient& lora = op.lora;
  Cut cut = cut_up(queue, kLoraDownBackward, op.x, lora.grad_down.cols, lora.mask, {}, op.parts);
  cut.params.stride[0] = op.x.stride;
  cut.params.thin_stride[0] = lora.grad_down.stride;
  queue.launch(cut.dispatch, cut.params,
               {in(op.x), in(lora.grad_down), in(keys_or_unread(lora.mask, op.x)), out(cut.partials)});
  launch_sums(queue, cut, {}, {down(cut, 0, lora.grad_a)});
}

void launch_op(Queue& queue, const ops::DroppedProduct& op) {
  static_assert(kDroppedParts == ops::DroppedProduct::kMaxParts);
  const DroppedProductParams params{.grad_down_stride = op.grad_down.stride,
                                    .a_stride = op.a.stride,
                                    .addend_stride = op.addend.stride,
                                    .out_stride = op.out.stride,
                                    .rows = static_cast<int>(op.out.rows),
                                    .cols = static_cast<int>(op.out.cols),
                                    .parts = static_cast<int>(op.parts),
                                    .rank = static_cast<int>(op.a.rows / op.parts),
                                    .stream = op.mask.stream,
                                    .threshold = op.mask.threshold(),
                                    .has_addend = static_cast<bool>(op.addend)};
  queue.launch({{"dropped_product.h", "dropped_product", kDroppedWaves * queue.chip.wave},
                {ceil_div(op.out.cols, kDroppedCols), ceil_div(op.out.rows, kDroppedRows)},
                op.out.rows * op.out.cols * op.a.rows},
               params,
               {in(op.grad_down), in(op.a), in(op.mask.keys), in(either(op.addend, op.a)), out(op.out)});
}

void launch_op(Queue& queue, const ops::LoraBackward& op) {
  const auto& [first, second, third] = op.parts;
  const int64_t rank = first.lora.down.cols, strip = shape_of(kLoraBackward, queue, tiles_of(rank)).strip;
  Tensor side_by_side{.rows = first.grad_out.rows};
  for (const auto& part : op.parts) side_by_side.cols += round_up(part.grad_out.cols, strip);
  Cut cut = cut_up(queue, kLoraBackward, side_by_side, rank);

  Results thin, grads;
  int strips = 0;
  for (size_t i = 0; i < op.parts.size(); ++i) {
    const auto& [grad_out, lora] = op.parts[i];
    cut.params.stride[i] = grad_out.stride;
    cut.params.factor_stride[i] = lora.b.stride;
    cut.params.thin_stride[i] = lora.down.stride;
    cut.params.cols_of[i] = static_cast<int>(grad_out.cols);
    cut.params.first_strip[i] = strips;
    thin[i] = across(cut, 0, lora.grad_down, lora.scale);
    thin[i].from.start = strips * thin[i].from.slice_stride;
    thin[i].from.slices = static_cast<int>(ceil_div(grad_out.cols, strip));
    grads[i] = down(cut, 0, lora.grad_b);
    grads[i].from.start += strips * strip * rank;
    strips += thin[i].from.slices;
  }
  const Tensor& unread = first.grad_out;
  queue.launch(cut.dispatch, cut.params,
               {in(first.grad_out), in(either(second.grad_out, unread)), in(either(third.grad_out, unread)),
                in(first.lora.b), in(either(second.lora.b, unread)), in(either(third.lora.b, unread)),
                in(first.lora.down), in(either(second.lora.down, unread)),
                in(either(third.lora.down, unread)), out(cut.partials)});
  launch_sums(queue, cut, thin, grads);
}

void launch_with_lora(Queue& queue, const ops::SwiGlu& op) {
  const ops::LoraInput& lora = op.out_lora;
  Cut cut = cut_up(queue, kSwiGlu, op.out, lora.down.cols, lora.mask, op.activation);
  std::ranges::copy(std::array{op.gate.stride, op.up.stride, op.out.stride}, cut.params.stride);
  cut.params.factor_stride[0] = lora.a.stride;
  queue.launch(cut.dispatch, cut.params,
               {in(op.gate), in(op.up), out(op.out), in(lora.a), in(keys_or_unread(lora.mask, lora.a)),
                out(cut.partials)});
  launch_sums(queue, cut, {across(cut, 0, lora.down, lora.scale)}, {});
}

void launch_with_lora(Queue& queue, const ops::SwiGluBackward& op) {
  const ops::LoraOutputGradient& gate = op.gate_lora;
  const ops::LoraOutputGradient& up = op.up_lora;
  Cut cut = cut_up(queue, kSwiGluBackward, op.grad_out, gate.down.cols, op.out_lora.mask, op.activation);
  std::ranges::copy(std::array{op.grad_gate.stride, op.grad_up.stride, op.grad_out.stride},
                    cut.params.stride);
  std::ranges::copy(std::array{gate.b.stride, up.b.stride}, cut.params.factor_stride);
  std::ranges::copy(std::array{gate.down.stride, up.down.stride, op.out_lora.grad_down.stride},
                    cut.params.thin_stride);
  queue.launch(
      cut.dispatch, cut.params,
      {out(op.grad_gate), out(op.grad_up), in(op.grad_out), in(gate.b), in(up.b), in(gate.down), in(up.down),
       in(op.out_lora.grad_down), in(keys_or_unread(op.out_lora.mask, gate.b)), out(cut.partials)});
  launch_sums(queue, cut,
              {across(cut, 0, gate.grad_down, gate.scale), across(cut, 1, up.grad_down, up.scale)},
              {down(cut, 0, gate.grad_b), down(cut, 1, up.grad_b), down(cut, 2, op.out_lora.grad_a)});
}

}  // namespace temper::gpu
