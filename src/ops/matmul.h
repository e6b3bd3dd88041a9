#pragma once

#include "ops/op.h"

#define TEMPER_MATMUL_OPS(X) X(Matmul)

namespace temper::ops {

// How the two factors of an [m, n] product over k are stored. T is for transposed, as in BLAS.
enum class Layout {
  kNT,  // a [m, k], b [n, k]: a layer's output
  kNN,  // a [m, k], b [k, n]: the gradient of its input
  kTN,  // a [k, m], b [k, n]: the gradient of its weight
};

inline std::string_view name_of(Layout layout) {
  return layout == Layout::kNT ? "nt" : layout == Layout::kNN ? "nn" : "tn";
}

// out = scale * (a b + extra_a extra_b), or out += that. The optional second product has the same layout and
// a k of its own: it fuses LoRA's update with the frozen weight's product.
struct Matmul {
  static constexpr OpInfo kInfo{"matmul", kHeavy};
  Layout layout = Layout::kNT;
  Tensor a;        // act
  Tensor b;        // weight or act; except in kTN, also quantised, with its values rounded to act
  Tensor extra_a;  // act
  Tensor extra_b;  // act
  Tensor out;      // act or f32 [m, n]
  float scale = 1;
  bool accumulate = false;
  Tensor addend;  // optional, like `out`: what `accumulate` would find there, for a result in another place

  int64_t depth() const { return layout == Layout::kTN ? a.rows : a.cols; }
  int64_t extra_depth() const { return layout == Layout::kTN ? extra_a.rows : extra_a.cols; }
  // Whether an extra factor continues its main one in memory, so that the two are one matrix.
  bool joins_a() const;
  bool joins_b() const;
  void describe(Signature& s);
  Cost cost() const { return {product_operations(out, depth() + extra_depth())}; }
  std::string kind() const;
};

}  // namespace temper::ops
