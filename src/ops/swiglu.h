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

  void describe(Signature& s) {
    s.in("gate", gate, s.act);
    s.in("up", up, s.act, gate);
    s.out("out", out, s.act, gate);
    if (out_lora.a || out_lora.down) out_lora.describe(s, out, fused_rank(s, out_lora.a.rows));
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

  void describe(Signature& s) {
    s.in("gate", gate, s.act);
    s.in("up", up, s.act, gate);
    s.in("grad_out", grad_out, s.act, gate);
    s.out("grad_gate", grad_gate, s.act, gate);
    s.out("grad_up", grad_up, s.act, gate);
    if (!gate_lora.is_given() && !up_lora.is_given() && !out_lora.grad_down && !out_lora.grad_a) return;
    const int64_t rank = fused_rank(s, gate_lora.b.cols);
    gate_lora.describe(s, {"gate_lora.b", "gate_lora.down", "gate_lora.grad_down", "gate_lora.grad_b"}, gate,
                       rank);
    up_lora.describe(s, {"up_lora.b", "up_lora.down", "up_lora.grad_down", "up_lora.grad_b"}, gate, rank);
    out_lora.describe(s, gate, rank);
  }
  Cost cost() const { return {5 * product_operations(grad_out, out_lora.grad_down.cols)}; }
};

}  // namespace temper::ops
