#include "backend/gpu/kernels/experts.h"

#include "backend/gpu/kernels/expert_matmul.h"
#include "backend/gpu/kernels/expert_project.h"
#include "backend/gpu/kernels/expert_swiglu.h"
#include "backend/gpu/kernels/expert_warpgroups.h"
#include "backend/gpu/launchers/matmul.h"
#include "backend/gpu/launchers/project.h"
#include "base/error.h"

namespace temper::gpu {
namespace {

// With no more rows than this for the average expert, a product is bound by reading the weights.
constexpr int64_t kFewExpertRows = 32;

template <class Params>
void launch_product(Queue& queue, const ops::ExpertMatmul& op, Dispatch dispatch, const Params& params) {
  queue.launch(std::move(dispatch), params,
               {in(op.a), in(op.b), in(either(op.extra_a, op.a)), in(either(op.extra_b, op.a)),
                in(floats_or_unread(op.bias, op.a)), in(op.rows.starts),
                in(either(op.rows.tokens, op.rows.starts)), out(op.out)});
}

void launch_in_blocks(Queue& queue, const ops::ExpertMatmul& op, MatmulKind kind, bool runs) {
  const auto shapes = matmul_shapes(queue.chip, kind, queue.plain_tiles);
  const MatmulShape& shape = shapes[forced_matmul_shape(queue, shapes.size()).value_or(0)];
  const int64_t experts = op.rows.experts();
  const ExpertMatmulParams params{.each = {.codes = codes_params(op.b),
                                           .a_stride = op.a.stride,
                                           .b_stride = op.b.stride,
                                           .extra_a_stride = op.extra_a.stride,
                                           .extra_b_stride = op.extra_b.stride,
                                           .out_stride = op.out.stride,
                                           .n = static_cast<int>(op.out.cols),
                                           .k = static_cast<int>(op.a.cols),
                                           .extra_k = static_cast<int>(op.extra_a.cols),
                                           .accumulate = op.accumulate,
                                           .scale = op.scale},
                                  .bias_stride = op.bias.stride,
                                  .experts = static_cast<int>(experts),
                                  .b_rows = static_cast<int>(op.expert_rows_of(op.b)),
                                  .extra_b_rows = static_cast<int>(op.expert_rows_of(op.extra_b)),
                                  .extra_offset = static_cast<int>(op.extra_offset),
                                  .has_tokens = static_cast<bool>(op.rows.tokens),
                                  .has_bias = static_cast<bool>(op.bias)};
  KernelSpec kernel{"expert_matmul.h", "expert_matmul", shape.waves_m * shape.waves_n * queue.chip.wave,
                    matmul_constants(shape, op.layout, op.b.type)};
  kernel.constants.push_back({"GATHERS_A", 1});
  const int64_t blocks = (op.out.rows / shape.block_m + experts) * ceil_div(op.out.cols, shape.block_n);
  launch_product(queue, op, {kernel, {runs ? blocks : 0}, blocks * shape.block_m * shape.block_n * op.a.cols},
                 params);
}

void launch_on_warpgroups(Queue& queue, const ops::ExpertMatmul& op, bool runs) {
  const WideExpertParams params{.a_stride = op.a.stride,
                                .b_stride = op.b.stride,
                                .extra_a_stride = op.extra_a.stride,
                                .extra_b_stride = op.extra_b.stride,
                                .bias_stride = op.bias.stride,
                                .out_stride = op.out.stride,
                                .n = static_cast<int>(op.out.cols),
                                .k = static_cast<int>(op.a.cols),
                                .extra_k = static_cast<int>(op.extra_a.cols),
                                .experts = static_cast<int>(op.rows.experts()),
                                .groups = queue.chip.compute_units,
                                .b_rows = static_cast<int>(op.expert_rows_of(op.b)),
                                .extra_b_rows = static_cast<int>(op.expert_rows_of(op.extra_b)),
                                .extra_offset = static_cast<int>(op.extra_offset),
                                .has_tokens = static_cast<bool>(op.rows.tokens),
                                .has_bias = static_cast<bool>(op.bias),
                                .scale = op.scale};
  const KernelSpec kernel{"expert_warpgroups.h",
                          "wide_expert_matmul",
                          kWideThreads,
                          {{"B_K_FIRST", op.layout == ops::Layout::kNN}}};
  launch_product(queue, op, {kernel, {runs ? params.groups : 0}, op.out.rows * op.out.cols * op.a.cols},
                 params);
}

void launch_routes(Queue& queue, const ops::ExpertProject& op, const ProjectShape& shape) {
  const ProjectLaunch first = project_launch(queue.chip,
                                             {.x = op.x.slice_rows(0, 1),
                                              .norm_weight = op.norm_weight,
                                              .weights = {op.weights[0], op.weights[1]},
                                              .lora_down = op.lora_down,
                                              .lora_b = {op.lora_b, op.weights[1] ? op.lora_b : Tensor()},
                                              .bias = op.bias,
                                              .out = op.out,
                                              .epsilon = op.epsilon,
                                              .lora_scale = op.lora_scale,
                                              .gate = op.gate},
                                             shape, op.experts, op.out.rows);
  ExpertProjectParams params{.each = first.params,
                             .choices_stride = op.choices.stride,
                             .bias_stride = op.bias.stride,
                             .used = static_cast<int>(op.choices.cols),
                             .routes_of_input = static_cast<int>(op.routes_of_input()),
                             .weight_rows = static_cast<int>(op.weights[0].rows / op.experts),
                             .outputs = static_cast<int>(op.outputs())};
  params.each.part_1.first_rank = 0;
  Dispatch dispatch = first.dispatch;
  dispatch.kernel.file = "expert_project.h";
  dispatch.kernel.function = "expert_project";
  queue.launch(
      dispatch, params,
      {in(op.x), in(floats_or_unread(op.norm_weight, op.x)), in(op.choices),
       in(retyped(op.weights[0], DType::kU8)), in(retyped(either(op.weights[1], op.weights[0]), DType::kU8)),
       in(either(op.lora_down, op.x)), in(either(op.lora_b, op.x)), in(floats_or_unread(op.bias, op.x)),
       out(retyped(op.out, DType::kU8))});
}

}  // namespace

void launch_op(Queue& queue, const ops::ExpertMatmul& op) {
  if (op.a.extent() / 16 > UINT32_MAX) fail("{} is too large for a GPU's experts", op.a.describe());
  if (op.out.cols <= 64) return launch_in_blocks(queue, op, MatmulKind::kExpertLora, true);
  const bool has_few_rows = op.out.rows <= kFewExpertRows * op.rows.experts();
  launch_in_blocks(queue, op, MatmulKind::kFewRows, has_few_rows);
  if (queue.chip.warpgroups && !queue.plain_tiles && !is_quantized(op.b.type) && !op.accumulate &&
      op.out.cols % 8 == 0)
    return launch_on_warpgroups(queue, op, !has_few_rows);
  launch_in_blocks(queue, op, MatmulKind::kLarge, !has_few_rows);
}

void launch_op(Queue& queue, const ops::ExpertLoraGradient& op) {
  const int64_t experts = op.rows.experts();
  const ExpertLoraParams params{.wide_stride = op.wide.stride,
                                .thin_stride = op.thin.stride,
                                .expert_step = op.grad.rows / experts * op.grad.stride,
                                .rank_step = op.of_b ? 1 : op.grad.stride,
                                .column_step = op.of_b ? op.grad.stride : 1,
                                .width = static_cast<int>(op.wide.cols),
                                .rank = static_cast<int>(op.thin.cols),
                                .has_tokens = static_cast<bool>(op.rows.tokens)};
  queue.launch({{"experts.h",
                 "expert_lora_gradient",
                 kLoraGradientWaves * queue.chip.wave,
                 {{"LORA_STAGES", queue.chip.family == Family::kNvidia ? 4 : 2}}},
                {ceil_div(op.wide.cols, kLoraStrip), experts, ceil_div(op.thin.cols, 16)},
                op.thin.rows * op.wide.cols * round_up(op.thin.cols, 16)},
               params,
               {in(op.wide), in(op.thin), in(op.rows.starts), in(either(op.rows.tokens, op.rows.starts)),
                out(op.grad)});
}

void launch_op(Queue& queue, const ops::ExpertSwiGluBackward& op) {
  const ExpertSwiGluParams params{.gate_up_stride = op.gate_up.stride,
                                  .hidden_stride = op.hidden.stride,
                                  .down_stride = op.lora_down.stride,
                                  .rows_stride = op.rows.stride,
                                  .weights_stride = op.weights.stride,
                                  .grad_stride = op.grad_weights.stride,
                                  .routes = static_cast<int>(op.hidden.rows),
                                  .used = static_cast<int>(op.rows.cols),
                                  .width = static_cast<int>(op.hidden.cols),
                                  .rank = static_cast<int>(op.lora_down.cols)};
  // A buffer that is written may lend its slot to none, so without LoRA that one is scratch.
  const Tensor down = op.lora_down ? op.lora_down : queue.scratch(op.hidden.type, 1, kRowAlignment);
  Dispatch dispatch = over_threads("expert_swiglu.h", "expert_swiglu_backward",
                                   op.hidden.rows * queue.chip.wave, {constant_for(op.activation)});
  dispatch.operations = 32 * op.hidden.rows * op.hidden.cols;
  queue.launch(
      dispatch, params,
      {out(op.gate_up), out(op.hidden), out(down), in(op.rows), in(op.weights), out(op.grad_weights)});
}

void launch_op(Queue& queue, const ops::ExpertProject& op) {
  const ProjectShape shape = choose_project_shape(queue, true, op.weights[0].type);
  with_norm(queue, op, shape, [&](const ops::ExpertProject& rest) { launch_routes(queue, rest, shape); });
}

}  // namespace temper::gpu
