#include "ops/ops.h"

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
          {"lora.down", &op.lora.down, kRead},
          {"lora.grad_down", &op.lora.grad_down, kWrite},
          {"lora.grad_b", &op.lora.grad_b, kReadWrite}};
}

Operands list(SwiGlu& op) {
  return {{"gate", &op.gate, kRead},
          {"up", &op.up, kRead},
          {"out", &op.out, kWrite},
          {"out_lora.a", &op.out_lora.a, kRead},
          {"out_lora.down", &op.out_lora.down, kWrite}};
}

Operands list(SwiGluBackward& op) {
  return {{"gate", &op.gate, kRead},
          {"up", &op.up, kRead},
          {"grad_out", &op.grad_out, kRead},
          {"grad_gate", &op.grad_gate, kWrite},
          {"grad_up", &op.grad_up, kWrite},
          {"gate_lora.b", &op.gate_lora.b, kRead},
          {"gate_lora.down", &op.gate_lora.down, kRead},
          {"gate_lora.grad_down", &op.gate_lora.grad_down, kWrite},
          {"gate_lora.grad_b", &op.gate_lora.grad_b, kReadWrite},
          {"up_lora.b", &op.up_lora.b, kRead},
          {"up_lora.down", &op.up_lora.down, kRead},
          {"up_lora.grad_down", &op.up_lora.grad_down, kWrite},
          {"up_lora.grad_b", &op.up_lora.grad_b, kReadWrite},
          {"out_lora.grad_down", &op.out_lora.grad_down, kRead},
          {"out_lora.grad_a", &op.out_lora.grad_a, kReadWrite}};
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

Operands list(HeadNorm& op) {
  return {{"x", &op.x, kRead}, {"weight", &op.weight, kRead}, {"out", &op.out, kWrite}};
}

Operands list(HeadNormBackward& op) {
  return {{"x", &op.x, kRead},
          {"weight", &op.weight, kRead},
          {"grad_out", &op.grad_out, kRead},
          {"grad_x", &op.grad_x, kWrite}};
}

Operands list(ScaleBiasCap& op) { return {{"x", &op.x, kReadWrite}, {"bias", &op.bias, kRead}}; }

Operands list(Dropout& op) {
  return {
      {"x", &op.x, kRead}, {"keys", &op.keys, kRead}, {"out", &op.out, op.accumulate ? kReadWrite : kWrite}};
}

Operands list(Project& op) {
  auto& [w0, w1, w2] = op.weights;
  auto& [b0, b1, b2] = op.lora_b;
  return {{"x", &op.x, kRead},           {"norm_weight", &op.norm_weight, kRead},
          {"weights[0]", &w0, kRead},    {"weights[1]", &w1, kRead},
          {"weights[2]", &w2, kRead},    {"lora_down", &op.lora_down, kRead},
          {"lora_b[0]", &b0, kRead},     {"lora_b[1]", &b1, kRead},
          {"lora_b[2]", &b2, kRead},     {"bias", &op.bias, kRead},
          {"addend", &op.addend, kRead}, {"out", &op.out, kWrite}};
}

Operands list(StoreKeys& op) {
  return {{"q", &op.q, kReadWrite},
          {"k", &op.k, kRead},
          {"v", &op.v, kRead},
          {"q_norm", &op.q_norm, kRead},
          {"k_norm", &op.k_norm, kRead},
          {"table", &op.table, kRead},
          {"positions", &op.positions, kRead},
          {"slots", &op.slots, kRead},
          {"keys", &op.keys, kReadWrite},
          {"values", &op.values, kReadWrite}};
}

Operands list(CachedAttention& op) {
  return {{"q", &op.q, kRead},
          {"keys", &op.keys, kRead},
          {"values", &op.values, kRead},
          {"key_begin", &op.key_begin, kRead},
          {"key_end", &op.key_end, kRead},
          {"out", &op.out, kWrite}};
}

Operands list(Modulate& op) {
  return {{"x", &op.x, kRead},         {"weight", &op.weight, kRead}, {"bias", &op.bias, kRead},
          {"scale", &op.scale, kRead}, {"shift", &op.shift, kRead},   {"addend", &op.addend, kRead},
          {"out", &op.out, kWrite}};
}

Operands list(ModulateBackward& op) {
  return {{"x", &op.forward.x, kRead},
          {"weight", &op.forward.weight, kRead},
          {"scale", &op.forward.scale, kRead},
          {"grad_out", &op.grad_out, kRead},
          {"grad_other", &op.grad_other, kRead},
          {"grad_x", &op.grad_x, kWrite},
          {"grad_scale", &op.grad_scale, kWrite},
          {"grad_shift", &op.grad_shift, kWrite}};
}

Operands list(Activate& op) { return {{"x", &op.x, kRead}, {"out", &op.out, kWrite}}; }

Operands list(ActivateBackward& op) {
  return {{"x", &op.x, kRead}, {"grad_out", &op.grad_out, kRead}, {"grad_x", &op.grad_x, kWrite}};
}

Operands list(Softmax& op) {
  return {{"x", &op.x, kRead}, {"bias", &op.bias, kRead}, {"out", &op.out, kWrite}};
}

Operands list(GroupNorm& op) {
  return {{"x", &op.x, kRead},
          {"weight", &op.weight, kRead},
          {"bias", &op.bias, kRead},
          {"out", &op.out, kWrite}};
}

Operands list(LogitPenalty& op) {
  return {{"logits", &op.logits, kReadWrite},
          {"ids", &op.ids, kRead},
          {"divisors", &op.divisors, kRead},
          {"shifts", &op.shifts, kRead}};
}

Operands list(Sample& op) {
  return {{"logits", &op.logits, kRead}, {"settings", &op.settings, kRead}, {"tokens", &op.tokens, kWrite}};
}

bool continues(const Tensor& main, const Tensor& extra, bool below) {
  // By owner, since in a dry run the addresses may all be null.
  const bool one_block = !main.buffer.owner_before(extra.buffer) && !extra.buffer.owner_before(main.buffer);
  const int64_t next = main.offset + (below ? main.rows * main.stride : main.cols) * size_of(main.type);
  return extra && one_block && extra.type == main.type && extra.offset == next &&
         extra.stride == main.stride && (below || main.cols + extra.cols <= main.stride);
}

}  // namespace

bool Matmul::joins_a() const { return continues(a, extra_a, layout == Layout::kTN); }
bool Matmul::joins_b() const { return continues(b, extra_b, layout != Layout::kNT); }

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
                              "adamw",
                              "head_norm",
                              "head_norm_backward",
                              "adjust",
                              "dropout",
                              "project",
                              "store_keys",
                              "cached_attention",
                              "penalize",
                              "sample",
                              "modulate",
                              "modulate_backward",
                              "activate",
                              "activate_backward",
                              "softmax",
                              "group_norm"};
  static_assert(kNames.size() == std::variant_size_v<Op>);
  return kNames[op.index()];
}

std::vector<Operand> operands_of(Op& op) {
  Operands operands = std::visit([](auto& each) { return list(each); }, op);
  std::erase_if(operands, [](const Operand& operand) { return !*operand.tensor; });
  return operands;
}

}  // namespace temper::ops
