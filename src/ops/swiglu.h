#pragma once

#include "ops/elementwise.h"
#include "ops/lora.h"

#define TEMPER_SWIGLU_OPS(X) X(SwiGlu) X(SwiGluBackward)

namespace temper::ops {

// out = activation(gate) * up, all act [n, width].
struct SwiGlu {
  static constexpr OpInfo kInfo{"swiglu", kLight};
  Tensor gate;
  Tensor up;
  Tensor out;
  LoraInput out_lora;  // optional: of the layer that reads `out`
  Activation activation = Activation::kSilu;

  Operands operands() {
    return {{"gate", &gate},
            {"up", &up},
            {"out", &out, kWrite},
            {"out_lora.a", &out_lora.a},
            {"out_lora.down", &out_lora.down, kWrite}};
  }
  void check(const ShapeCheck& c) const {
    c.want(gate, c.act);
    c.want(up, c.act, gate);
    c.want(out, c.act, gate);
    if (!out_lora.a && !out_lora.down) return;
    const int64_t rank = fused_rank(c, out_lora.a.rows);
    c.want(out_lora.a, c.act, rank, out.cols);
    c.want(out_lora.down, c.act, out.rows, rank);
  }
  Cost cost() const { return {product_operations(out, out_lora.down.cols)}; }
};

// The three fused LoRA products come together, with one rank, or not at all. SwiGlu's result is recomputed
// for out_lora.
struct SwiGluBackward {
  static constexpr OpInfo kInfo{"swiglu_backward", kLight};
  Tensor gate;
  Tensor up;
  Tensor grad_out;
  Tensor grad_gate;  // may be `gate`
  Tensor grad_up;    // may be `up`
  LoraOutputGradient gate_lora;
  LoraOutputGradient up_lora;
  LoraInputGradient out_lora;
  Activation activation = Activation::kSilu;

  Operands operands() {
    return {{"gate", &gate},
            {"up", &up},
            {"grad_out", &grad_out},
            {"grad_gate", &grad_gate, kWrite},
            {"grad_up", &grad_up, kWrite},
            {"gate_lora.b", &gate_lora.b},
            {"gate_lora.down", &gate_lora.down},
            {"gate_lora.grad_down", &gate_lora.grad_down, kWrite},
            {"gate_lora.grad_b", &gate_lora.grad_b, kReadWrite},
            {"up_lora.b", &up_lora.b},
            {"up_lora.down", &up_lora.down},
            {"up_lora.grad_down", &up_lora.grad_down, kWrite},
            {"up_lora.grad_b", &up_lora.grad_b, kReadWrite},
            {"out_lora.grad_down", &out_lora.grad_down},
            {"out_lora.grad_a", &out_lora.grad_a, kReadWrite}};
  }
  void check(const ShapeCheck& c) const {
    c.want(gate, c.act);
    c.want(up, c.act, gate);
    c.want(grad_out, c.act, gate);
    c.want(grad_gate, c.act, gate);
    c.want(grad_up, c.act, gate);
    if (!gate_lora.is_given() && !up_lora.is_given() && !out_lora.grad_down && !out_lora.grad_a) return;
    const int64_t rank = fused_rank(c, gate_lora.b.cols);
    gate_lora.check(c, gate, rank);
    up_lora.check(c, gate, rank);
    c.want(out_lora.grad_down, c.act, gate.rows, rank);
    c.want(out_lora.grad_a, DType::kF32, rank, gate.cols);
  }
  Cost cost() const { return {5 * product_operations(grad_out, out_lora.grad_down.cols)}; }
};

}  // namespace temper::ops
