#include "ops/recurrent.h"

#include <fmt/format.h>

#include "ops/heads.h"

namespace temper::ops {
namespace {

bool is_delta_head_size(int64_t size) {
  return size > 0 && size <= kMaxDeltaHeadSize && size % kRowAlignment == 0;
}

void describe_gates(Signature& s, DeltaGates& gates, const DeltaHeads& heads, int64_t tokens) {
  if (const std::string fault = heads.fault(); !fault.empty()) s.refuse("{}", {std::string_view(fault)});
  s.in("b", gates.b, s.act, {tokens, heads.value_heads});
  s.in("a", gates.a, s.act, gates.b);
  s.in("a_log", gates.a_log, kF32, {1, heads.value_heads});
  s.in("dt_bias", gates.dt_bias, kF32, gates.a_log);
}

}  // namespace

void CausalConv::describe_inputs(Signature& s) {
  s.in("x", x, s.act);
  if (x.cols % kRowAlignment != 0) s.refuse("wanted a multiple of {} channels, got {}", {kRowAlignment, x});
  if (in_gate || out_gate) {
    s.in("in_gate", in_gate, s.act, x);
    s.in("out_gate", out_gate, s.act, x);
  }
  s.in("weight", weight, kF32, {1, weight.cols});
  if (weight.cols % x.cols != 0 || taps() < 2 || taps() > kMaxConvTaps)
    s.refuse("wanted 2 to {} taps for each of {} channels, got {}", {kMaxConvTaps, x.cols, weight});
  if (bias) s.in("bias", bias, kF32, {1, x.cols});
  s.in("positions", positions, kI32, {1, x.rows});
}

void CausalConv::describe_state(Signature& s, std::string_view name) {
  s.in("rows", rows, kI32, positions);
  s.in_out(name, state, kF32, {state.rows, weight.cols - x.cols});
}

void CausalConv::describe(Signature& s) {
  describe_inputs(s);
  if (rows || state) describe_state(s, "state");
  s.out("out", out, s.act, x);
}

void CausalConvBackward::describe(Signature& s) {
  forward.describe_inputs(s);
  if (forward.state) s.refuse("cannot take a state");
  s.in("grad_out", grad_out, s.act, forward.x);
  s.out("grad_x", grad_x, s.act, forward.x);
  if (!forward.in_gate) return;
  s.out("grad_in_gate", grad_in_gate, s.act, forward.x);
  s.out("grad_out_gate", grad_out_gate, s.act, forward.x);
}

std::string DeltaHeads::fault() const {
  if (key_heads <= 0 || value_heads < key_heads || value_heads % key_heads != 0 || group() > kMaxDeltaGroup) {
    return fmt::format("wanted 1 to {} value heads for each key head, got {} for {}", kMaxDeltaGroup,
                       value_heads, key_heads);
  }
  if (is_delta_head_size(key_size) && is_delta_head_size(value_size)) return "";
  return fmt::format("wanted heads of a multiple of {} up to {}, got keys of {} and values of {}",
                     kRowAlignment, kMaxDeltaHeadSize, key_size, value_size);
}

void DeltaRule::describe_inputs(Signature& s) {
  describe_gates(s, gates, heads, qkv.rows);
  s.in("qkv", qkv, s.act, {qkv.rows, heads.qkv_width()});
  if (positions && state) s.refuse("wanted positions or a state, got both");
  if (!state) s.in("positions", positions, kI32, {1, qkv.rows});
}

void DeltaRule::describe(Signature& s) {
  describe_inputs(s);
  if (state) s.in_out("state", state, kF32, {1, heads.state_width()});
  s.out("out", out, s.act, {qkv.rows, heads.value_width()});
}

void DeltaRuleBackward::describe(Signature& s) {
  forward.describe_inputs(s);
  if (forward.state) s.refuse("cannot take a state");
  s.in("grad_out", grad_out, s.act, {forward.qkv.rows, forward.heads.value_width()});
  s.out("grad_qkv", grad_qkv, s.act, forward.qkv);
  s.out("grad_b", grad_b, s.act, forward.gates.b);
  s.out("grad_a", grad_a, s.act, forward.gates.b);
}

void GatedNorm::describe_inputs(Signature& s) {
  describe_normed_heads(s, x, weight);
  if (!is_delta_head_size(weight.cols))
    s.refuse("wanted heads of a multiple of {} up to {}, got {}",
             {kRowAlignment, kMaxDeltaHeadSize, weight.cols});
  s.in("gate", gate, s.act, x);
}

void GatedNorm::describe(Signature& s) {
  describe_inputs(s);
  s.out("out", out, s.act, x);
}

void GatedNormBackward::describe(Signature& s) {
  forward.describe_inputs(s);
  s.in("grad_out", grad_out, s.act, forward.x);
  s.out("grad_x", grad_x, s.act, forward.x);
  s.out("grad_gate", grad_gate, s.act, forward.x);
}

void DeltaNetStep::describe(Signature& s) {
  conv.describe_inputs(s);
  if (conv.in_gate || conv.bias) s.refuse("its convolution cannot take gates or a bias");
  conv.describe_state(s, "conv_state");
  describe_gates(s, gates, heads, conv.x.rows);
  if (conv.x.cols != heads.qkv_width())
    s.refuse("wanted x with {} columns for these heads, got {}", {heads.qkv_width(), conv.x});
  s.in_out("state", state, kF32, {conv.state.rows, heads.state_width()});
  s.in("z", z, s.act, {conv.x.rows, heads.value_width()});
  s.in("norm_weight", norm_weight, kF32, {1, heads.value_size});
  s.out("out", out, s.act, z);
}

}  // namespace temper::ops
