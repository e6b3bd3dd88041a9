#include "ops/project.h"

#include <fmt/format.h>

#include "base/integers.h"

namespace temper::ops {

void Project::describe(Signature& s) {
  constexpr std::array kWeights{"weights[0]", "weights[1]", "weights[2]"};
  constexpr std::array kLoras{"lora_b[0]", "lora_b[1]", "lora_b[2]"};
  s.in("x", x, s.act);
  if (norm_weight) s.in("norm_weight", norm_weight, kF32, {1, x.cols});
  int64_t count = 1, outs = 0, ranks = 0;
  for (int64_t p = 1; p < std::ssize(weights); ++p) count = weights[p] || lora_b[p] ? p + 1 : count;
  for (int64_t p = 0; p < count; ++p) {
    Tensor &w = weights[p], &b = lora_b[p];
    s.in(kWeights[p], w, is_quantized(w.type) ? w.type : s.weight_type(w), {w.rows, x.cols});
    if (b) s.in(kLoras[p], b, s.act, {w.rows, round_up(b.cols, kRowAlignment)});
    outs += w.rows;
    ranks += b ? b.cols : 0;
  }
  if (lora_down || ranks > 0) s.in("lora_down", lora_down, s.act, {x.rows, ranks});
  if (bias) s.in("bias", bias, kF32, {1, outs});
  if (gate && addend) s.refuse("cannot take both a gate and an addend");
  if (gate && (count == 3 || outs % 2 != 0 || (count == 2 && weights[0].rows != outs / 2))) {
    s.refuse("a gate wants two equal halves, got {} weights of {}, {} and {} rows",
             {count, weights[0].rows, weights[1].rows, weights[2].rows});
  }
  s.out("out", out, s.act_or_f32(out), {x.rows, gate ? outs / 2 : outs});
  if (addend) s.in("addend", addend, s.act, out);
}

Cost Project::cost() const {
  Cost cost;
  for (size_t p = 0; p < weights.size(); ++p)
    cost.operations += product_operations(weights[p], x.rows) + product_operations(lora_b[p], x.rows);
  return cost;
}

std::string Project::kind() const {
  std::string text = fmt::format("n={} k={}", out.cols * (gate ? 2 : 1), x.cols);
  for (const Tensor& weight : weights) text += weight ? fmt::format(" {}", temper::name_of(weight.type)) : "";
  return text;
}

}  // namespace temper::ops
