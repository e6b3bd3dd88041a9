#include "ops/project.h"

#include <fmt/format.h>

#include "base/integers.h"

namespace temper::ops {

void Project::check(const ShapeCheck& c) const {
  c.want(x, c.act);
  if (norm_weight) c.want(norm_weight, DType::kF32, 1, x.cols);
  size_t count = 1;
  for (size_t p = 1; p < weights.size(); ++p) count = weights[p] || lora_b[p] ? p + 1 : count;
  int64_t outs = 0, ranks = 0;
  for (size_t p = 0; p < count; ++p) {
    const Tensor &w = weights[p], &b = lora_b[p];
    c.want(w, is_quantized(w.type) ? w.type : c.weight(w), w.rows, x.cols);
    outs += w.rows;
    if (!b) continue;
    c.want(b, c.act, w.rows, round_up(b.cols, kRowAlignment));
    ranks += b.cols;
  }
  if (lora_down || ranks > 0) c.want(lora_down, c.act, x.rows, ranks);
  if (bias) c.want(bias, DType::kF32, 1, outs);
  if (gate && addend) c.refuse("cannot take both a gate and an addend");
  if (gate && (count == 3 || outs % 2 != 0 || (count == 2 && weights[0].rows != outs / 2))) {
    c.refuse("a gate wants two equal halves, got {} weights of {}, {} and {} rows",
             {static_cast<int64_t>(count), weights[0].rows, weights[1].rows, weights[2].rows});
  }
  c.want(out, c.act_or_f32(out), x.rows, gate ? outs / 2 : outs);
  if (addend) c.want(addend, c.act, out);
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
