#include "ops/experts.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/integers.h"

namespace temper::ops {
namespace {

DType type_of_weight(const Signature& s, const Tensor& weight) {
  return is_quantized(weight.type) ? weight.type : s.weight_type(weight);
}

}  // namespace

void ExpertRows::describe(Signature& s, std::string_view name, Tensor& wide, int64_t m) {
  s.in("starts", starts, kI32, {1, starts.cols});
  check_expert_count(s, experts());
  if (tokens) s.in("tokens", tokens, kI32, {1, m});
  s.in(name, wide, s.act, {tokens ? wide.rows : m, wide.cols});
}

void ExpertMatmul::describe(Signature& s) {
  if (layout == Layout::kTN) s.refuse("cannot take the layout {}", {name_of(layout)});
  s.add(accumulate ? kReadWrite : kWrite, "out", out, s.act);
  rows.describe(s, "a", a, out.rows);
  const int64_t experts = rows.experts();
  const auto b_shape = [&](int64_t depth, int64_t width) {
    return layout == Layout::kNT ? Shape(experts * width, depth) : Shape(experts * depth, out.cols);
  };
  s.in("b", b, type_of_weight(s, b), b_shape(a.cols, out.cols));
  if (bias) s.in("bias", bias, kF32, {experts, out.cols});
  if (!extra_a && !extra_b) return;
  s.in("extra_a", extra_a, s.act, {out.rows, extra_a.cols});
  s.in("extra_b", extra_b, s.act,
       b_shape(extra_a.cols, std::max(expert_rows_of(extra_b), extra_offset + out.cols)));
}

std::string ExpertMatmul::kind() const {
  return fmt::format("{} n={} k={} {}", name_of(layout), out.cols, a.cols, temper::name_of(b.type));
}

void ExpertLoraGradient::describe(Signature& s) {
  s.in("thin", thin, s.act);
  rows.describe(s, "wide", wide, thin.rows);
  const int64_t experts = rows.experts();
  s.in_out("grad", grad, kF32,
           of_b ? Shape(experts * wide.cols, thin.cols) : Shape(experts * thin.cols, wide.cols));
}

void ExpertSwiGluBackward::describe(Signature& s) {
  s.in("rows", rows, kI32);
  s.in("weights", weights, kF32, rows);
  s.in_out("hidden", hidden, s.act, {rows.rows * rows.cols, round_up(hidden.cols, kRowAlignment)});
  s.in_out("gate_up", gate_up, s.act, {hidden.rows, 2 * hidden.cols});
  if (lora_down) s.in_out("lora_down", lora_down, s.act, {hidden.rows, lora_down.cols});
  s.out("grad_weights", grad_weights, kF32, rows);
}

void ExpertProject::describe(Signature& s) {
  check_expert_count(s, experts);
  s.in("choices", choices, kI32);
  const int64_t routes = choices.rows * choices.cols;
  s.in("x", x, s.act, {x.rows == routes ? routes : choices.rows, x.cols});
  if (norm_weight) s.in("norm_weight", norm_weight, kF32, {1, x.cols});
  s.out("out", out, s.act, {routes, out.cols});
  if (weights[1] && !gate) s.refuse("takes two weights only with a gate");
  const Shape shape(experts * (weights[1] ? out.cols : outputs()), x.cols);
  s.in("weights[0]", weights[0], type_of_weight(s, weights[0]), shape);
  if (weights[1]) s.in("weights[1]", weights[1], type_of_weight(s, weights[1]), shape);
  if (bias) s.in("bias", bias, kF32, {experts, outputs()});
  if (!lora_down && !lora_b) return;
  s.in("lora_down", lora_down, s.act, {routes, round_up(lora_down.cols, kRowAlignment)});
  s.in("lora_b", lora_b, s.act, {experts * outputs(), lora_down.cols});
}

// As if the routes went to as many experts as they can.
Cost ExpertProject::cost() const {
  Cost cost{product_operations(out, x.cols + lora_down.cols) * (gate ? 2 : 1)};
  for (const Tensor* each : {&weights[0], &weights[1], &lora_b, &bias}) {
    if (*each) cost.skipped_bytes += unused_bytes(*each, out.rows * (each->rows / experts));
  }
  return cost;
}

std::string ExpertProject::kind() const {
  return fmt::format("n={} k={} {}", outputs(), x.cols, temper::name_of(weights[0].type));
}

}  // namespace temper::ops
