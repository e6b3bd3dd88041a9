#include "backend/gpu/kernels/routing.h"

#include "backend/gpu/launchers/launcher.h"

namespace temper::gpu {
namespace {

static_assert(kMostExperts == ops::kMaxExperts);

Dispatch over_tokens(std::string_view function, const Tensor& logits) {
  return {{"routing.h", function, 128}, {logits.rows}, logits.rows * logits.cols * logits.cols};
}

RouteParams route_params(const ops::Route& op) {
  return {.logits_stride = op.logits.stride,
          .choices_stride = op.choices.stride,
          .weights_stride = op.weights.stride,
          .experts = static_cast<int>(op.logits.cols),
          .used = static_cast<int>(op.choices.cols),
          .renormalize = op.renormalize,
          .has_scales = static_cast<bool>(op.scales)};
}

}  // namespace

void launch_op(Queue& queue, const ops::Route& op) {
  queue.launch(over_tokens("route", op.logits), route_params(op),
               {in(op.logits), in(either(op.scales, op.logits)), out(op.choices), out(op.weights)});
}

void launch_op(Queue& queue, const ops::RouteBackward& op) {
  const ops::Route& forward = op.forward;
  RouteParams params = route_params(forward);
  params.weights_stride = op.grad_weights.stride;
  params.by_expert_stride = op.grad_by_expert.stride;
  params.grad_stride = op.grad_logits.stride;
  params.has_by_expert = static_cast<bool>(op.grad_by_expert);
  queue.launch(over_tokens("route_backward", forward.logits), params,
               {in(forward.logits), in(either(forward.scales, forward.logits)), in(forward.choices),
                in(op.grad_weights), in(either(op.grad_by_expert, forward.logits)), out(op.grad_logits)});
}

void launch_op(Queue& queue, const ops::SortRoutes& op) {
  const int64_t experts = op.starts.cols - 1;
  queue.launch({{"routing.h", "sort_routes", kThreads}, {experts}, 2 * experts * op.tokens.cols},
               SortRoutesParams{op.choices.stride, op.rows.stride, static_cast<int>(op.choices.rows),
                                static_cast<int>(op.choices.cols), static_cast<int>(experts)},
               {in(op.choices), out(op.starts), out(op.tokens), out(op.rows)});
}

void launch_op(Queue& queue, const ops::CombineExperts& op) {
  const CombineParams params{.rows = op.out.rows,
                             .cols = op.out.cols,
                             .outputs_stride = op.outputs.stride,
                             .rows_stride = op.rows.stride,
                             .weights_stride = op.weights.stride,
                             .shared_stride = op.shared.stride,
                             .logits_stride = op.shared_logits.stride,
                             .addend_stride = op.addend.stride,
                             .out_stride = op.out.stride,
                             .used = static_cast<int>(op.used()),
                             .has_rows = static_cast<bool>(op.rows),
                             .has_weights = static_cast<bool>(op.weights),
                             .has_shared = static_cast<bool>(op.shared),
                             .has_addend = static_cast<bool>(op.addend)};
  queue.launch(
      over_vecs("routing.h", "combine_experts", op.out), params,
      {in(op.outputs), in(either(op.rows, retyped(op.outputs, DType::kI32))),
       in(floats_or_unread(op.weights, op.outputs)), in(either(op.shared, op.outputs)),
       in(floats_or_unread(op.shared_logits, op.outputs)), in(either(op.addend, op.outputs)), out(op.out)});
}

void launch_op(Queue& queue, const ops::SharedExpertBackward& op) {
  queue.launch(over_rows("routing.h", "shared_expert_backward", op.shared),
               SharedExpertParams{op.shared.cols, op.shared.stride, op.logits.stride, op.grad_out.stride,
                                  op.grad_shared.stride, op.grad_logits.stride},
               {in(op.shared), in(op.logits), in(op.grad_out), out(op.grad_shared), out(op.grad_logits)});
}

}  // namespace temper::gpu
