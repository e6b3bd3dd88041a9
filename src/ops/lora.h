#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "ops/op.h"

#define TEMPER_LORA_OPS(X) X(LoraDown) X(LoraDownBackward) X(LoraBackward) X(DroppedProduct)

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

// Dropout's mask, which is found wherever it is needed and never stored. Values (i, 2j) and (i, 2j + 1)
// become zero if the low and the high 16 bits of mix(mix(keys[i] + mix(stream)) + j) are below threshold(),
// where mix is MurmurHash3's finaliser. The others stay as they are: the caller scales by 1 / kept_share().
struct DropoutMask {
  Tensor keys;  // i32 [1, n]; without them nothing is dropped
  float probability = 0;
  uint32_t stream = 0;

  uint32_t threshold() const {
    return static_cast<uint32_t>(std::min(std::lround(probability * 0x1p16F), 0xffffL));
  }
  float kept_share() const { return keys ? 1 - static_cast<float>(threshold()) * 0x1p-16F : 1; }
  void describe(Signature& s, int64_t rows) {
    if (keys) s.in("keys", keys, kI32, {1, rows});
    if (probability < 0 || !(probability < 1))
      s.refuse("wanted a probability from 0 to below 1, got {}", {probability});
  }
};

// For a layer's input x [n, in]: down = scale * mask(x) a^T.
struct LoraInput {
  Tensor a;     // act [r, in]
  Tensor down;  // act [n, r]
  float scale = 1;
  DropoutMask mask;

  void describe(Signature& s, const Tensor& x) {
    const int64_t rank = fused_rank(s, a.rows);
    s.in("lora.a", a, s.act, {rank, x.cols});
    s.out("lora.down", down, s.act, {x.rows, rank});
    mask.describe(s, x.rows);
  }
};

// For a layer's input x [n, in]: grad_a += grad_down^T mask(x).
struct LoraInputGradient {
  Tensor grad_down;  // act [n, r]
  Tensor grad_a;     // f32 [r, in]
  DropoutMask mask;

  void describe(Signature& s, const Tensor& x, int64_t rank) {
    s.in("lora.grad_down", grad_down, s.act, {x.rows, rank});
    s.in_out("lora.grad_a", grad_a, kF32, {rank, x.cols});
    mask.describe(s, x.rows);
  }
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

// These two are for dropout. Without it, plain products serve.
struct LoraDown {
  static constexpr OpInfo kInfo{"lora_down", kLight};
  Tensor x;
  LoraInput lora;

  void describe(Signature& s) {
    s.in("x", x, s.act);
    lora.describe(s, x);
  }
  Cost cost() const { return {product_operations(x, lora.down.cols)}; }
};

struct LoraDownBackward {
  static constexpr OpInfo kInfo{"lora_down_backward", kLight};
  Tensor x;
  LoraInputGradient lora;

  void describe(Signature& s) {
    s.in("x", x, s.act);
    lora.describe(s, x, fused_rank(s, lora.grad_down.cols));
  }
  Cost cost() const { return {product_operations(x, lora.grad_down.cols)}; }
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

// The adapters' share of an input's gradient under dropout: out = addend + the sum of mask(grad_down a) over
// the parts of the rank. Each part is one adapter, with a mask of its own.
struct DroppedProduct {
  static constexpr OpInfo kInfo{"dropped_product", kLight};
  static constexpr size_t kMaxParts = 4;
  struct Part {
    int64_t rank = 0;  // a multiple of kRowAlignment; 0 for none
    uint32_t stream = 0;
  };

  Tensor grad_down;  // act [n, the parts' ranks]
  Tensor a;          // act [the parts' ranks, in]
  Tensor addend;     // optional, like `out`
  Tensor out;        // act [n, in]
  DropoutMask mask;  // but for its stream
  std::array<Part, kMaxParts> parts;

  void describe(Signature& s) {
    int64_t rank = 0;
    for (const Part& part : parts) {
      if (part.rank % kRowAlignment != 0)
        s.refuse("wanted ranks that are multiples of {}, got {}", {kRowAlignment, part.rank});
      rank += part.rank;
    }
    s.out("out", out, s.act);
    s.in("grad_down", grad_down, s.act, {out.rows, rank});
    s.in("a", a, s.act, {rank, out.cols});
    if (addend) s.in("addend", addend, s.act, out);
    if (!mask.keys) s.refuse("wanted the mask's keys");
    mask.describe(s, out.rows);
  }
  Cost cost() const { return {product_operations(out, a.rows)}; }
};

}  // namespace temper::ops
