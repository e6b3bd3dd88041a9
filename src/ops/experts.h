#pragma once

#include <array>
#include <optional>

#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/routing.h"

#define TEMPER_EXPERTS_OPS(X) X(ExpertMatmul) X(ExpertLoraGradient) X(ExpertSwiGluBackward) X(ExpertProject)

// The experts' products. The matrices of all experts lie one under the other, as one matrix. Activations have
// a row for each of the m = n * k routes.
namespace temper::ops {

// Which rows are whose, as SortRoutes gives it.
struct ExpertRows {
  Tensor starts;  // i32 [1, experts + 1], rising from 0 to m
  Tensor tokens;  // optional, i32 [1, m]: the wide input has a row for each token, and these are read

  int64_t experts() const { return starts.cols - 1; }
  void describe(Signature& s, std::string_view name, Tensor& wide, int64_t m);
};

// A grouped Matmul: in each expert's rows, out = scale * (a b + extra_a extra_b + bias) with that expert's b,
// extra_b and bias, or out += that.
struct ExpertMatmul {
  static constexpr OpInfo kInfo{"expert_matmul", kHeavy};
  Layout layout = Layout::kNT;  // or kNN
  ExpertRows rows;
  Tensor a;        // act [m or n, depth]
  Tensor b;        // weight, act or quantised: [experts * width, depth], or in kNN [experts * depth, width]
  Tensor extra_a;  // optional, act [m, rank]
  Tensor extra_b;  // act, laid out like b
  Tensor bias;     // optional, f32 [experts, width]
  Tensor out;      // act [m, width]
  float scale = 1;
  bool accumulate = false;
  // In kNT, each expert may have more rows of extra_b than `width`. These many come before those in use.
  int64_t extra_offset = 0;

  int64_t expert_rows_of(const Tensor& matrix) const { return matrix.rows / rows.experts(); }
  void describe(Signature& s);
  Cost cost() const { return {product_operations(out, a.cols + extra_a.cols)}; }
  std::string kind() const;
};

// For each expert and its rows: grad += thin^T wide, which is the gradient of LoRA's A, or grad += wide^T
// thin, which is that of B.
struct ExpertLoraGradient {
  static constexpr OpInfo kInfo{"expert_lora_gradient", kLight};
  ExpertRows rows;
  Tensor wide;  // act [m or n, width]
  Tensor thin;  // act [m, rank]
  Tensor grad;  // f32 [experts * rank, width], or for B [experts * width, rank]
  bool of_b = false;

  void describe(Signature& s);
  Cost cost() const { return {product_operations(thin, wide.cols)}; }
};

// The backward pass of SwiGlu and of the routes' weights at once, all in place. `hidden` comes as the
// gradient d that SwiGlu's result h would have with a weight w of 1. Then w's gradient is d . h, so the
// experts' outputs need not be kept for it. `gate_up` becomes its gradient, `hidden` becomes w h, and
// `lora_down` is multiplied by w, as the gradients of the down projection's LoRA want them.
struct ExpertSwiGluBackward {
  static constexpr OpInfo kInfo{"expert_swiglu_backward", kLight};
  Tensor gate_up;       // act [m, 2 * width], the gate first; the width is a multiple of kRowAlignment
  Tensor hidden;        // act [m, width]
  Tensor lora_down;     // optional, act [m, rank]
  Tensor rows;          // i32 [n, k], as from SortRoutes
  Tensor weights;       // f32 [n, k]
  Tensor grad_weights;  // like weights
  Activation activation = Activation::kSilu;

  void describe(Signature& s);
};

// Project for a mixture, with no sorting: row i * k + j of `out` is that of the expert choices[i, j]. It is
// for at most Backend::max_projected_rows() tokens.
struct ExpertProject {
  static constexpr OpInfo kInfo{"expert_project", kHeavy};
  Tensor x;                       // act [n, in] or, with a row for each route, [m, in]
  Tensor norm_weight;             // optional, f32 [1, in]
  Tensor choices;                 // i32 [n, k]
  std::array<Tensor, 2> weights;  // one, or a gate's two halves: each [experts * its outputs, in]
  Tensor lora_down;               // optional, act [m, rank], a multiple of kRowAlignment
  Tensor lora_b;                  // act [experts * outputs(), rank]
  Tensor bias;                    // optional, f32 [experts, outputs()]
  Tensor out;                     // act [m, outputs()], or half as wide with a gate
  int64_t experts = 0;
  float epsilon = 0;
  float lora_scale = 1;
  std::optional<Activation> gate;

  int64_t outputs() const { return out.cols * (gate ? 2 : 1); }
  int64_t routes_of_input() const { return out.rows / x.rows; }
  void describe(Signature& s);
  Cost cost() const;
  std::string kind() const;
};

}  // namespace temper::ops
