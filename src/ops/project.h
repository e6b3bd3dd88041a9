#pragma once

#include <array>
#include <optional>

#include "ops/elementwise.h"

#define TEMPER_PROJECT_OPS(X) X(Project)

namespace temper::ops {

// For generation. On the CPU, a row's result never depends on the other rows.
//
// Up to three projections of one input, with the small steps around them, for at most
// Backend::max_projected_rows() rows. With h = x, or its RmsNorm as rounded to act, projection p gives
//   y[p] = h weights[p]^T + lora_scale * lora_down[p] lora_b[p]^T,
// and y is these side by side, plus the bias. Then out = y + addend or, with a gate, activation(first half of
// y) * second half. A backend may round h further, to 8 bits in blocks of 32 or 256, for a quantised weight.
struct Project {
  static constexpr OpInfo kInfo{"project", kHeavy};
  Tensor x;                       // act [n, in]
  Tensor norm_weight;             // optional, f32 [1, in]
  std::array<Tensor, 3> weights;  // the first one or more: weight, act or quantised, each [out of p, in]
  Tensor lora_down;               // act [n, the sum of the ranks of those lora_b that are given]
  std::array<Tensor, 3> lora_b;   // each optional, act [out of p, rank], a multiple of kRowAlignment
  Tensor bias;                    // optional, f32 [1, the sum of the outs]
  Tensor addend;                  // optional, act like `out`; not with a gate
  Tensor out;                     // act or f32
  float epsilon = 0;
  float lora_scale = 1;
  std::optional<Activation> gate;  // with one weight, or two of the same shape

  void describe(Signature& s);
  Cost cost() const;
  std::string kind() const;
};

}  // namespace temper::ops
