#include "backend/ops.h"

#include <array>

namespace temper::ops {
namespace {

using enum Access;
using Operands = std::vector<Operand>;

Operands list(Copy& op) {
  return {{"from", &op.from, kRead}, {"to", &op.to, op.accumulate ? kReadWrite : kWrite}};
}

Operands list(Clear& op) { return {{"out", &op.out, kWrite}}; }

Operands list(GatherRows& op) {
  return {{"table", &op.table, kRead}, {"index", &op.index, kRead}, {"out", &op.out, kWrite}};
}

Operands list(GatherRowsBackward& op) {
  return {{"grad_out", &op.grad_out, kRead},
          {"index", &op.index, kRead},
          {"grad_table", &op.grad_table, kReadWrite}};
}

Operands list(Matmul& op) {
  return {{"a", &op.a, kRead},
          {"b", &op.b, kRead},
          {"extra_a", &op.extra_a, kRead},
          {"extra_b", &op.extra_b, kRead},
          {"addend", &op.addend, kRead},
          {"out", &op.out, op.accumulate ? kReadWrite : kWrite}};
}

Operands list(RmsNorm& op) {
  return {{"x", &op.x, kRead},
          {"residual", &op.residual, kRead},
          {"weight", &op.weight, kRead},
          {"sum", &op.sum, kWrite},
          {"out", &op.out, kWrite}};
}

Operands list(RmsNormBackward& op) {
  return {{"sum", &op.sum, kRead},
          {"weight", &op.weight, kRead},
          {"grad_out", &op.grad_out, kRead},
          {"grad_sum", &op.grad_sum, kRead},
          {"grad_x", &op.grad_x, kWrite}};
}

Operands list(Rope& op) {
  return {{"x", &op.x, kReadWrite}, {"table", &op.table, kRead}, {"positions", &op.positions, kRead}};
}

Operands list(Attention& op, Access results = kWrite) {
  return {{"q", &op.q, kRead},
          {"k", &op.k, kRead},
          {"v", &op.v, kRead},
          {"key_begin", &op.key_begin, kRead},
          {"key_end", &op.key_end, kRead},
          {"out", &op.out, results},
          {"log_sum_exp", &op.log_sum_exp, results},
          {"segments", &op.segments, kRead}};
}

Operands list(AttentionBackward& op) {
  Operands operands = list(op.forward, kRead);
  operands.insert(operands.end(), {{"grad_out", &op.grad_out, kRead},
                                   {"grad_q", &op.grad_q, kWrite},
                                   {"grad_k", &op.grad_k, kWrite},
                                   {"grad_v", &op.grad_v, kWrite}});
  return operands;
}

Operands list(LoraBackward& op) {
  return {{"grad_out", &op.grad_out, kRead},
          {"lora.b", &op.lora.b, kRead},
          {"lora.t", &op.lora.t, kRead},
          {"lora.u", &op.lora.u, kWrite},
          {"lora.grad_b", &op.lora.grad_b, kReadWrite}};
}

Operands list(SwiGlu& op) {
  return {{"gate", &op.gate, kRead},
          {"up", &op.up, kRead},
          {"out", &op.out, kWrite},
          {"of_out.a", &op.of_out.a, kRead},
          {"of_out.t", &op.of_out.t, kWrite}};
}

Operands list(SwiGluBackward& op) {
  return {{"gate", &op.gate, kRead},
          {"up", &op.up, kRead},
          {"grad_out", &op.grad_out, kRead},
          {"grad_gate", &op.grad_gate, kWrite},
          {"grad_up", &op.grad_up, kWrite},
          {"of_grad_gate.b", &op.of_grad_gate.b, kRead},
          {"of_grad_gate.t", &op.of_grad_gate.t, kRead},
          {"of_grad_gate.u", &op.of_grad_gate.u, kWrite},
          {"of_grad_gate.grad_b", &op.of_grad_gate.grad_b, kReadWrite},
          {"of_grad_up.b", &op.of_grad_up.b, kRead},
          {"of_grad_up.t", &op.of_grad_up.t, kRead},
          {"of_grad_up.u", &op.of_grad_up.u, kWrite},
          {"of_grad_up.grad_b", &op.of_grad_up.grad_b, kReadWrite},
          {"of_out.u", &op.of_out.u, kRead},
          {"of_out.grad_a", &op.of_out.grad_a, kReadWrite}};
}

Operands list(CrossEntropy& op) {
  return {{"logits", &op.logits, op.gradient_scales ? kReadWrite : kRead},
          {"labels", &op.labels, kRead},
          {"losses", &op.losses, kWrite},
          {"gradient_scales", &op.gradient_scales, kRead}};
}

Operands list(SumOfSquares& op) { return {{"x", &op.x, kRead}, {"out", &op.out, kWrite}}; }

Operands list(AdamW& op) {
  return {{"values", &op.values, kReadWrite},
          {"grads", &op.grads, kReadWrite},
          {"first_moment", &op.first_moment, kReadWrite},
          {"second_moment", &op.second_moment, kReadWrite},
          {"moment_scales", &op.moment_scales, kReadWrite},
          {"working", &op.working, kReadWrite},  // a skipped step leaves it alone
          {"norm_squared", &op.norm_squared, kRead}};
}

}  // namespace

std::string_view name_of(const Op& op) {
  constexpr std::array kNames{"copy",
                              "clear",
                              "gather_rows",
                              "gather_rows_backward",
                              "matmul",
                              "rms_norm",
                              "rms_norm_backward",
                              "rope",
                              "attention",
                              "attention_backward",
                              "lora_backward",
                              "swiglu",
                              "swiglu_backward",
                              "cross_entropy",
                              "sum_of_squares",
                              "adamw"};
  static_assert(kNames.size() == std::variant_size_v<Op>);
  return kNames[op.index()];
}

std::vector<Operand> operands_of(Op& op) {
  Operands operands = std::visit([](auto& each) { return list(each); }, op);
  std::erase_if(operands, [](const Operand& operand) { return !*operand.tensor; });
  return operands;
}

}  // namespace temper::ops
