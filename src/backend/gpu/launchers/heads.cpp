#include <array>
#include <bit>

#include "backend/gpu/kernels/heads.h"
#include "backend/gpu/launchers/launcher.h"

namespace temper::gpu {
namespace {

constexpr int kHeadThreads = 128;

// Vectors of fewer than eight values need no alignment. With seven, any head of an odd size fits in 32 lanes.
HeadsParams heads_params(const std::array<int64_t, 3>& strides, const Tensor& x, int64_t head_size,
                         float epsilon, const Tensor& table) {
  const int64_t pairs = table.cols / 2;
  const int64_t vec_size = head_size % 8 == 0 && pairs % 8 == 0 ? 8 : 7;
  const int64_t lanes = ceil_div(pairs, vec_size) + ceil_div(head_size - 2 * pairs, 2 * vec_size);
  return {.stride = {strides[0], strides[1], strides[2]},
          .table_stride = table.stride,
          .rows = static_cast<int>(x.rows),
          .heads = static_cast<int>(x.cols / head_size),
          .head_size = static_cast<int>(head_size),
          .pairs = static_cast<int>(pairs),
          .vec_size = static_cast<int>(vec_size),
          .lane_bits = static_cast<int>(std::bit_width(static_cast<unsigned>(lanes - 1))),
          .epsilon = epsilon};
}

Dispatch over_heads(std::string_view function, const HeadsParams& params) {
  const int64_t threads = int64_t{params.rows} * (params.heads + 2 * params.kv_heads) << params.lane_bits;
  return {{"heads.h", function, kHeadThreads}, {ceil_div(threads, kHeadThreads)}, 128 * threads};
}

}  // namespace

void launch_op(Queue& queue, const ops::HeadNorm& op) {
  const HeadsParams params =
      heads_params({op.x.stride, op.out.stride}, op.x, op.weight.cols, op.epsilon, op.table);
  queue.launch(over_heads("head_norm", params), params,
               {in(op.x), in(op.weight), in(either(op.table, op.weight)),
                in(either(op.positions, retyped(op.x, DType::kI32))), out(op.out)});
}

// Metal assumes that a kernel's buffers do not overlap, so in place there is only one for both gradients.
void launch_op(Queue& queue, const ops::HeadNormBackward& op) {
  HeadsParams params = heads_params({op.x.stride, op.grad_out.stride, op.grad_x.stride}, op.x, op.weight.cols,
                                    op.epsilon, op.table);
  const bool in_place = starts_at(op.grad_x, op.grad_out);
  params.in_place = in_place;
  queue.launch(over_heads("head_norm_backward", params), params,
               {in(op.x), in(op.weight), in(either(op.table, op.weight)),
                in(either(op.positions, retyped(op.x, DType::kI32))), in(in_place ? op.x : op.grad_out),
                out(op.grad_x)});
}

void launch_op(Queue& queue, const ops::Rope& op) {
  const int pairs = static_cast<int>(op.table.cols / 2);
  const bool adjacent = op.pairing == ops::Pairing::kAdjacent;
  const bool aligned = op.head_size % 8 == 0 && (adjacent || pairs % 8 == 0);
  const RopeParams params{.rows = op.x.rows,
                          .x_stride = op.x.stride,
                          .table_stride = op.table.stride,
                          .heads = static_cast<int>(op.x.cols / op.head_size),
                          .head_size = static_cast<int>(op.head_size),
                          .pairs = pairs,
                          .vec_size = (aligned ? 8 : 4) / (adjacent ? 2 : 1),
                          .adjacent = adjacent,
                          .sign = op.inverse ? -1.0F : 1.0F};
  queue.launch(over_threads("heads.h", "rope", op.x.rows * params.heads * ceil_div(pairs, params.vec_size)),
               params, {out(op.x), in(op.table), in(op.positions)});
}

void launch_op(Queue& queue, const ops::StoreKeys& op) {
  HeadsParams params =
      heads_params({op.q.stride, op.k.stride, op.v.stride}, op.q, op.head_size, op.epsilon, op.table);
  const Tensor& q_table = either(op.q_table, op.table);
  params.q_table_stride = q_table.stride;
  params.keys_stride = op.keys.stride;
  params.values_stride = op.values.stride;
  params.kv_heads = static_cast<int>(op.k.cols / op.head_size);
  params.has_norm = static_cast<bool>(op.q_norm);
  queue.launch(over_heads("store_keys", params), params,
               {out(op.q), in(op.k), in(op.v), in(floats_or_unread(op.q_norm, op.slots)),
                in(floats_or_unread(op.k_norm, op.slots)), in(floats_or_unread(op.table, op.slots)),
                in(floats_or_unread(q_table, op.slots)), in(either(op.positions, op.slots)), in(op.slots),
                out(op.keys), out(op.values)});
}

void launch_op(Queue& queue, const ops::SplitHeads& op) {
  const SplitHeadsParams params{.rows = op.even.rows,
                                .joined_stride = op.joined.stride,
                                .even_stride = op.even.stride,
                                .odd_stride = op.odd.stride,
                                .heads = static_cast<int>(op.even.cols / op.head_size),
                                .head_size = static_cast<int>(op.head_size),
                                .vec_size = op.head_size % 8 == 0 ? 8 : 4};
  queue.launch(over_threads("heads.h", op.inverse ? "join_heads" : "split_heads",
                            op.even.rows * params.heads * ceil_div(op.head_size, params.vec_size)),
               params, {{&op.joined, op.inverse}, {&op.even, !op.inverse}, {&op.odd, !op.inverse}});
}

}  // namespace temper::gpu
