#include <algorithm>
#include <cmath>
#include <utility>

#include "backend/gpu/kernels/causal_conv.h"
#include "backend/gpu/kernels/delta_gradients.h"
#include "backend/gpu/kernels/delta_step.h"
#include "backend/gpu/kernels/gated_norm.h"
#include "backend/gpu/launchers/launcher.h"

namespace temper::gpu {
namespace {

static_assert(kLargestDeltaHead == ops::kMaxDeltaHeadSize && kLargestDeltaGroup == ops::kMaxDeltaGroup);

constexpr int kConvThreads = 128;
constexpr int64_t kConvBatchesOfStrip = 8;  // with the tokens that a thread reads beyond the strip
constexpr int kScanWaves = 4;
constexpr int64_t kMostScanParts = 16;

int64_t conv_groups(const ops::CausalConv& op, int64_t items) {
  return ceil_div(op.x.cols, int64_t{8} * kConvLanes) * ceil_div(items, kConvThreads / kConvLanes);
}

// `overrun` is how many tokens a thread reads beyond its strip.
ConvParams conv_params(const ops::CausalConv& op, int64_t overrun) {
  const int64_t strip = kConvBatchesOfStrip * kConvBatch - overrun;
  return {.x_stride = op.x.stride,
          .in_gate_stride = op.in_gate.stride,
          .out_gate_stride = op.out_gate.stride,
          .out_stride = op.out.stride,
          .state_stride = op.state.stride,
          .tokens = static_cast<int>(op.x.rows),
          .channels = static_cast<int>(op.x.cols),
          .strip = static_cast<int>(strip),
          .strip_groups = static_cast<int>(conv_groups(op, ceil_div(op.x.rows, strip))),
          .has_bias = static_cast<bool>(op.bias),
          .has_state = static_cast<bool>(op.state)};
}

Dispatch conv_dispatch(std::string_view function, const ops::CausalConv& op, int64_t groups) {
  return {
      {"causal_conv.h", function, kConvThreads, {{"TAPS", op.taps()}, {"CONV_GATES", op.in_gate ? 1 : 0}}},
      {groups},
      16 * op.x.rows * op.x.cols};
}

GatedNormParams gated_norm_params(const ops::GatedNorm& op) {
  return {.rows = op.x.rows,
          .x_stride = op.x.stride,
          .gate_stride = op.gate.stride,
          .out_stride = op.out.stride,
          .heads = static_cast<int>(op.x.cols / op.weight.cols),
          .head_size = static_cast<int>(op.weight.cols),
          .epsilon = op.epsilon};
}

Dispatch over_teams(std::string_view function, const GatedNormParams& params) {
  return over_threads("gated_norm.h", function, params.rows * params.heads * kTeamLanes);
}

DeltaHeadParams delta_head_params(const ops::DeltaHeads& heads, const ops::DeltaGates& gates) {
  return {.b_stride = gates.b.stride,
          .a_stride = gates.a.stride,
          .key_heads = static_cast<int>(heads.key_heads),
          .group = static_cast<int>(heads.group()),
          .key_size = static_cast<int>(heads.key_size),
          .value_size = static_cast<int>(heads.value_size),
          .key_step = static_cast<int>(heads.value_head(1, 0)),
          .member_step = static_cast<int>(heads.value_head(0, 1)),
          .query_scale = 1 / std::sqrt(static_cast<float>(heads.key_size)),
          .l2_epsilon = ops::kL2NormEpsilon};
}

// The launches of a DeltaRule or of its backward pass, and their scratch memory. A small chip is filled by a
// few heads, so it takes them in rounds, which share that memory.
class DeltaLaunches {
 public:
  DeltaLaunches(Queue& queue, const ops::DeltaRule& op, bool backward)
      : params{.heads = delta_head_params(op.heads, op.gates),
               .qkv_stride = op.qkv.stride,
               .out_stride = op.out.stride,
               .tokens = static_cast<int>(op.qkv.rows),
               .chunks = static_cast<int>(ceil_div(op.qkv.rows, kChunkTokens)),
               .matrices = backward ? kChunkMatrices : kScoreMatrix + 1,
               .has_state = static_cast<bool>(op.state)},
        positions(op.positions ? op.positions : retyped(op.gates.a_log, DType::kI32)),
        queue_(queue),
        op_(op),
        scan_groups_(op.heads.group() * ceil_div(op.heads.value_size, int64_t{16} * kScanWaves)),
        round_heads_(
            std::min(op.heads.key_heads, ceil_div(int64_t{4} * queue.chip.compute_units, scan_groups_))) {
    params.parts = op.state ? 1 : static_cast<int>(std::min(kMostScanParts, ceil_div(params.chunks, 2)));
    const int64_t items = round_heads_ * op.heads.group() * params.chunks;
    const int64_t of_matrices = items * params.matrices * kChunkPairs;
    const int64_t of_factors = items * kChunkFactors * kChunkTokens * 2;
    const int64_t of_states = items * op.heads.key_size * round_up(op.heads.value_size, 16);
    const int64_t of_updates = items * kChunkTokens * op.heads.value_size;
    const Tensor all = queue.scratch(DType::kBF16, 1,
                                     of_matrices + of_factors + (backward ? 2 * of_states + of_updates : 0));
    int64_t used = 0;
    const auto take = [&](int64_t count) { return all.slice_cols(std::exchange(used, used + count), count); };
    matrices = take(of_matrices);
    factors = retyped(take(of_factors), DType::kF32);
    if (!backward) return;
    states = take(of_states);
    grad_states = take(of_states);
    updates = take(of_updates);
  }

  // Launches delta_prepare for the next heads, if there are any.
  bool start_round() {
    params.first_key_head += params.key_heads;
    params.key_heads = static_cast<int>(std::min(round_heads_, op_.heads.key_heads - params.first_key_head));
    if (params.key_heads == 0) return false;
    const ops::DeltaGates& gates = op_.gates;
    queue_.launch({{"delta_chunks.h", "delta_prepare", 128, constants()},
                   {int64_t{params.chunks} * params.key_heads},
                   operations()},
                  params,
                  {in(op_.qkv), in(gates.b), in(gates.a), in(gates.a_log), in(gates.dt_bias), in(positions),
                   out(matrices), out(factors)});
    return true;
  }

  Dispatch scan(std::string_view function) const {
    return {{"delta_scan.h", function, kScanWaves * queue_.chip.wave, constants()},
            {scan_groups_ * params.key_heads * params.parts},
            3 * operations()};
  }

  Dispatch gradients() const {
    KernelSpec kernel{"delta_gradients.h", "delta_gradients", kGradientWaves * queue_.chip.wave, constants()};
    kernel.constants.push_back({"RESIDENT_GROUPS", 2});
    return {kernel, {int64_t{params.chunks} * params.key_heads}, 4 * operations()};
  }

  DeltaParams params;
  Tensor positions;  // with a state, a stand-in that is not read
  Tensor matrices, factors, states, grad_states, updates;

 private:
  std::vector<Constant> constants() const {
    const bool asynchronous = queue_.chip.family == Family::kNvidia && !queue_.plain_tiles;
    return {{"KEY_SIZE", op_.heads.key_size}, {"STAGES", asynchronous ? 2 : 1}};
  }

  // Of one product with the states of the round's heads.
  int64_t operations() const {
    return op_.qkv.rows * params.key_heads * op_.heads.state_width() / op_.heads.key_heads;
  }

  Queue& queue_;
  const ops::DeltaRule& op_;
  int64_t scan_groups_;  // for one key head and one part
  int64_t round_heads_;  // key heads
};

}  // namespace

void launch_op(Queue& queue, const ops::CausalConv& op) {
  const ConvParams params = conv_params(op, op.taps() - 1);
  Dispatch dispatch =
      conv_dispatch("causal_conv", op, params.strip_groups + (op.state ? conv_groups(op, op.x.rows) : 0));
  queue.launch(dispatch, params,
               {in(op.x), in(either(op.in_gate, op.x)), in(either(op.out_gate, op.x)), in(op.weight),
                in(either(op.bias, op.weight)), in(op.positions), in(either(op.rows, op.positions)),
                out(floats_or_unread(op.state, op.out)), out(op.out)});
}

void launch_op(Queue& queue, const ops::CausalConvBackward& op) {
  const ops::CausalConv& forward = op.forward;
  ConvParams params = conv_params(forward, 2 * (forward.taps() - 1));
  params.out_stride = op.grad_out.stride;
  params.grad_x_stride = op.grad_x.stride;
  params.grad_in_gate_stride = op.grad_in_gate.stride;
  params.grad_out_gate_stride = op.grad_out_gate.stride;
  queue.launch(
      conv_dispatch("causal_conv_backward", forward, params.strip_groups), params,
      {in(forward.x), in(either(forward.in_gate, forward.x)), in(either(forward.out_gate, forward.x)),
       in(forward.weight), in(either(forward.bias, forward.weight)), in(forward.positions), in(op.grad_out),
       out(op.grad_x), out(either(op.grad_in_gate, op.grad_x)), out(either(op.grad_out_gate, op.grad_x))});
}

void launch_op(Queue& queue, const ops::DeltaRule& op) {
  DeltaLaunches delta(queue, op, /*backward=*/false);
  while (delta.start_round()) {
    queue.launch(delta.scan("delta_scan"), delta.params,
                 {in(op.qkv), in(delta.positions), in(delta.matrices), in(delta.factors),
                  out(floats_or_unread(op.state, op.out)), out(op.out)});
  }
}

void launch_op(Queue& queue, const ops::DeltaRuleBackward& op) {
  const Tensor& qkv = op.forward.qkv;
  const ops::DeltaGates& gates = op.forward.gates;
  DeltaLaunches delta(queue, op.forward, /*backward=*/true);
  delta.params.out_stride = op.grad_out.stride;
  delta.params.grad_qkv_stride = op.grad_qkv.stride;
  delta.params.grad_b_stride = op.grad_b.stride;
  delta.params.grad_a_stride = op.grad_a.stride;
  while (delta.start_round()) {
    queue.launch(delta.scan("delta_scan_again"), delta.params,
                 {in(qkv), in(delta.positions), in(delta.matrices), in(delta.factors), out(delta.states),
                  out(delta.updates)});
    queue.launch(delta.scan("delta_scan_backward"), delta.params,
                 {in(qkv), in(delta.positions), in(delta.matrices), in(delta.factors), in(op.grad_out),
                  out(delta.grad_states), out(op.grad_qkv)});
    queue.launch(delta.gradients(), delta.params,
                 {in(qkv), in(gates.b), in(gates.a), in(gates.a_log), in(gates.dt_bias), in(delta.positions),
                  in(delta.matrices), in(delta.factors), in(delta.states), in(delta.grad_states),
                  in(delta.updates), in(op.grad_out), out(op.grad_qkv), out(op.grad_b), out(op.grad_a)});
  }
}

void launch_op(Queue& queue, const ops::GatedNorm& op) {
  const GatedNormParams params = gated_norm_params(op);
  queue.launch(over_teams("gated_norm", params), params, {in(op.x), in(op.gate), in(op.weight), out(op.out)});
}

void launch_op(Queue& queue, const ops::GatedNormBackward& op) {
  const ops::GatedNorm& forward = op.forward;
  GatedNormParams params = gated_norm_params(forward);
  params.out_stride = op.grad_out.stride;
  params.grad_x_stride = op.grad_x.stride;
  params.grad_gate_stride = op.grad_gate.stride;
  queue.launch(over_teams("gated_norm_backward", params), params,
               {in(forward.x), in(forward.gate), in(forward.weight), in(op.grad_out), out(op.grad_x),
                out(op.grad_gate)});
}

void launch_op(Queue& queue, const ops::DeltaNetStep& op) {
  const ops::CausalConv& conv = op.conv;
  const DeltaStepParams params{.heads = delta_head_params(op.heads, op.gates),
                               .x_stride = conv.x.stride,
                               .z_stride = op.z.stride,
                               .out_stride = op.out.stride,
                               .conv_state_stride = conv.state.stride,
                               .state_stride = op.state.stride,
                               .tokens = static_cast<int>(conv.x.rows),
                               .channels = static_cast<int>(conv.x.cols),
                               .epsilon = op.epsilon};
  // On an H200, one token is a fifth faster with the larger group.
  const int threads = queue.chip.family == Family::kNvidia ? 2 * kThreads : kThreads;
  queue.launch({{"delta_step.h", "delta_net_step", threads, {{"TAPS", conv.taps()}}},
                {conv.x.rows, op.heads.key_heads},
                8 * conv.x.rows * op.heads.state_width()},
               params,
               {in(conv.x), in(conv.weight), in(conv.positions), in(conv.rows), in(op.gates.b),
                in(op.gates.a), in(op.gates.a_log), in(op.gates.dt_bias), in(op.z), in(op.norm_weight),
                out(conv.state), out(op.state), out(op.out)});
}

}  // namespace temper::gpu
