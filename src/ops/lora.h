#pragma once

#include <array>

#include "ops/op.h"

#define TEMPER_LORA_OPS(X) X(LoraBackward)

namespace temper::ops {

// LoRA's thin products are bound by memory, so those that read the same matrix are fused into one pass over
// it, and into the op that makes the matrix where there is one. They read the matrix as rounded to act. Their
// rank r is a multiple of kRowAlignment, up to this:
constexpr int64_t kMaxFusedRank = 32;

// Returns `rank`. One of 0 is left to be reported as a missing tensor.
inline int64_t fused_rank(const Signature& s, int64_t rank) {
  if (rank % kRowAlignment != 0 || rank > kMaxFusedRank)
    s.refuse("wanted a rank that is a multiple of {} up to {}, got {}", {kRowAlignment, kMaxFusedRank, rank});
  return rank;
}

// For a layer's input x [n, in]: down = scale * x a^T.
struct LoraInput {
  Tensor a;     // act [r, in]
  Tensor down;  // act [n, r]
  float scale = 1;
};

// For a layer's input x [n, in]: grad_a += grad_down^T x.
struct LoraInputGradient {
  Tensor grad_down;  // act [n, r]
  Tensor grad_a;     // f32 [r, in]
};

// For the gradient dy [n, out] of a layer's output: grad_down = scale * dy b, and grad_b += dy^T down.
struct LoraOutputGradient {
  Tensor b;          // act [out, r]
  Tensor down;       // act [n, r]
  Tensor grad_down;  // like down
  Tensor grad_b;     // f32 [out, r]
  float scale = 1;

  bool is_given() const { return b || down || grad_down || grad_b; }
  // `names` are those of the four tensors in the op.
  void describe(Signature& s, const std::array<std::string_view, 4>& names, const Tensor& dy, int64_t rank) {
    s.in(names[0], b, s.act, {dy.cols, rank});
    s.in(names[1], down, s.act, {dy.rows, rank});
    s.out(names[2], grad_down, s.act, down);
    s.in_out(names[3], grad_b, kF32, b);
  }
};

struct LoraBackward {
  static constexpr OpInfo kInfo{"lora_backward", kLight};
  Tensor grad_out;  // dy
  LoraOutputGradient lora;

  void describe(Signature& s) {
    s.in("grad_out", grad_out, s.act);
    lora.describe(s, {"lora.b", "lora.down", "lora.grad_down", "lora.grad_b"}, grad_out,
                  fused_rank(s, lora.b.cols));
  }
  Cost cost() const { return {2 * product_operations(grad_out, lora.down.cols)}; }
};

}  // namespace temper::ops
