#pragma once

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

// Dropout's mask, which is found wherever it is needed and never stored. In unsigned 32-bit arithmetic, value
// (i, j) becomes zero if mix(keys[i] + mix(stream)) * (m ^ m >> 15) + keys[i] is below threshold(), where m
// is (j + 1) * 0x9e3779b9 and mix is MurmurHash3's finaliser. Such multiply-shift hashing makes any two
// values independent, at one instruction each. The others stay as they are: the caller scales by 1 /
// kept_share().
struct DropoutMask {
  Tensor keys;  // i32 [1, n]; without them nothing is dropped
  float probability = 0;
  uint32_t stream = 0;

  uint32_t threshold() const { return static_cast<uint32_t>(probability * 0x1p32); }
  DropoutMask later(int64_t streams) const {
    return {keys, probability, stream + static_cast<uint32_t>(streams)};
  }
  float kept_share() const { return keys ? 1 - probability : 1; }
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

  void describe(Signature& s, const Tensor& x, int64_t rank) {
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

// These two are for dropout. Without it, plain products serve. The rank may be that of several equal
// adapters, whose masks have the streams from the given one up.
struct LoraDown {
  static constexpr OpInfo kInfo{"lora_down", kLight};
  Tensor x;
  LoraInput lora;
  int64_t parts = 1;

  LoraDown part(int64_t i) const {
    const int64_t rank = lora.a.rows / parts;
    return {x,
            {lora.a.slice_rows(i * rank, rank), lora.down.slice_cols(i * rank, rank), lora.scale,
             lora.mask.later(i)}};
  }
  void describe(Signature& s) {
    s.in("x", x, s.act);
    lora.describe(s, x, parts * fused_rank(s, lora.a.rows / parts));
  }
  Cost cost() const { return {product_operations(x, lora.down.cols)}; }
};

struct LoraDownBackward {
  static constexpr OpInfo kInfo{"lora_down_backward", kLight};
  Tensor x;
  LoraInputGradient lora;
  int64_t parts = 1;

  LoraDownBackward part(int64_t i) const {
    const int64_t rank = lora.grad_a.rows / parts;
    return {x,
            {lora.grad_down.slice_cols(i * rank, rank), lora.grad_a.slice_rows(i * rank, rank),
             lora.mask.later(i)}};
  }
  void describe(Signature& s) {
    s.in("x", x, s.act);
    lora.describe(s, x, parts * fused_rank(s, lora.grad_down.cols / parts));
  }
  Cost cost() const { return {product_operations(x, lora.grad_down.cols)}; }
};

// The projections of one input may go together, if they have one rank.
struct LoraBackward {
  static constexpr OpInfo kInfo{"lora_backward", kLight};
  static constexpr size_t kMaxParts = 3;
  struct Part {
    Tensor grad_out;  // dy
    LoraOutputGradient lora;
  };
  std::array<Part, kMaxParts> parts;  // all but the first are optional

  size_t count() const { return parts[2].grad_out ? 3 : parts[1].grad_out ? 2 : parts[0].grad_out ? 1 : 0; }
  void describe(Signature& s) {
    static constexpr std::string_view kNames[kMaxParts][5]{
        {"grad_out", "lora.b", "lora.down", "lora.grad_down", "lora.grad_b"},
        {"grad_out1", "lora1.b", "lora1.down", "lora1.grad_down", "lora1.grad_b"},
        {"grad_out2", "lora2.b", "lora2.down", "lora2.grad_down", "lora2.grad_b"}};
    for (size_t i = 0; i == 0 || i < count(); ++i) {
      auto& [grad_out, lora] = parts[i];
      const auto& [dy, b, down, grad_down, grad_b] = kNames[i];
      s.in(dy, grad_out, s.act, {parts[0].grad_out.rows, grad_out.cols});
      lora.describe(s, {b, down, grad_down, grad_b}, grad_out, fused_rank(s, parts[0].lora.b.cols));
    }
  }
  Cost cost() const {
    Cost total;
    for (const auto& [grad_out, lora] : parts)
      total.operations += 2 * product_operations(grad_out, lora.down.cols);
    return total;
  }
};

// The adapters' share of an input's gradient under dropout: out = addend + the sum of mask(grad_down a) over
// the parts of the rank, which are as in LoraDown.
struct DroppedProduct {
  static constexpr OpInfo kInfo{"dropped_product", kLight};
  static constexpr int64_t kMaxParts = 4;

  Tensor grad_down;  // act [n, r]
  Tensor a;          // act [r, in]
  Tensor addend;     // optional, like `out`
  Tensor out;        // act [n, in]
  DropoutMask mask;
  int64_t parts = 1;

  void describe(Signature& s) {
    if (parts < 1 || parts > kMaxParts || a.rows % (parts * kRowAlignment) != 0)
      s.refuse("wanted up to {} parts of a multiple of {}, got {} of rank {}",
               {kMaxParts, kRowAlignment, parts, a.rows});
    s.out("out", out, s.act);
    s.in("grad_down", grad_down, s.act, {out.rows, a.rows});
    s.in("a", a, s.act, {grad_down.cols, out.cols});
    if (addend) s.in("addend", addend, s.act, out);
    if (!mask.keys) s.refuse("wanted the mask's keys");
    mask.describe(s, out.rows);
  }
  Cost cost() const { return {product_operations(out, a.rows)}; }
};

}  // namespace temper::ops
