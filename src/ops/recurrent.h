#pragma once

#include "ops/op.h"

// The ops of layers that carry a state along a sequence. docs/recurrent.md derives their kernels.
//
// Sequences lie end to end. `positions`, i32 [1, n], gives each token's place in its sequence, and at 0 the
// state starts again from zero. In generation, `rows`, i32 [1, n], gives each token's row of the state, from
// which its sequence goes on and to which it is written back. Sequences may share a row only if they start at
// position 0, which is for padding, and then leave any values in it.
// clang-format off
#define TEMPER_RECURRENT_OPS(X) \
  X(CausalConv) X(CausalConvBackward) X(DeltaRule) X(DeltaRuleBackward) X(GatedNorm) X(GatedNormBackward) \
  X(DeltaNetStep)
// clang-format on

namespace temper::ops {

constexpr int64_t kMaxConvTaps = 4;
constexpr int64_t kMaxDeltaHeadSize = 128;
constexpr int64_t kMaxDeltaGroup = 8;  // value heads of one key head
constexpr float kL2NormEpsilon = 1e-6F;

// Depthwise: conv(x)[i, c] = bias[c] + the sum over d of weight[c, taps - 1 - d] * x[i - d, c], within the
// sequence. out = silu(conv(x)) or, with gates, out_gate * conv(in_gate * x).
struct CausalConv {
  static constexpr OpInfo kInfo{"causal_conv", kLight};
  Tensor x;         // act [n, channels], a multiple of 8
  Tensor in_gate;   // optional, like x
  Tensor out_gate;  // given with in_gate
  Tensor weight;    // f32 [1, channels * taps], with 2 to kMaxConvTaps taps
  Tensor bias;      // optional, f32 [1, channels]
  Tensor positions;
  Tensor rows;   // given with the state
  Tensor state;  // optional, f32 [sequences, (taps - 1) * channels]: what conv last took, the latest first
  Tensor out;    // like x

  int64_t taps() const { return weight.cols / x.cols; }
  void describe_inputs(Signature& s);
  void describe_state(Signature& s, std::string_view name);
  void describe(Signature& s);
  Cost cost() const { return {.skipped_bytes = state ? 2 * unused_bytes(state, x.rows) : 0}; }
};

struct CausalConvBackward {
  static constexpr OpInfo kInfo{"causal_conv_backward", kLight};
  CausalConv forward;  // without a state or a result
  Tensor grad_out;
  Tensor grad_x;
  Tensor grad_in_gate;  // given with the gates
  Tensor grad_out_gate;

  void describe(Signature& s);
};

// Value head h uses key head h / group, as in Hugging Face's files, or h % key_heads, as in GGUF's.
enum class HeadOrder { kGrouped, kTiled };

struct DeltaHeads {
  int64_t key_heads = 0;    // of the queries too
  int64_t value_heads = 0;  // 1 to kMaxDeltaGroup for each key head
  int64_t key_size = 0;     // a multiple of 8, up to kMaxDeltaHeadSize
  int64_t value_size = 0;   // likewise
  HeadOrder order = HeadOrder::kGrouped;

  int64_t group() const { return value_heads / key_heads; }
  int64_t value_head(int64_t key_head, int64_t member) const {
    return order == HeadOrder::kGrouped ? key_head * group() + member : member * key_heads + key_head;
  }
  int64_t key_width() const { return key_heads * key_size; }
  int64_t value_width() const { return value_heads * value_size; }
  int64_t qkv_width() const { return 2 * key_width() + value_width(); }
  int64_t state_width() const { return value_width() * key_size; }  // [value head][value][key]

  // What is wrong with these sizes, or nothing.
  std::string fault() const;
};

// For each token and value head: beta = sigmoid(b), and decay = exp(-exp(a_log) * softplus(a + dt_bias)).
struct DeltaGates {
  Tensor b;        // act [n, value_heads]
  Tensor a;        // like b
  Tensor a_log;    // f32 [1, value_heads]
  Tensor dt_bias;  // like a_log
};

// The gated delta rule. Each head of q and k is divided by sqrt(its sum of squares + kL2NormEpsilon), and q
// by sqrt(key_size) too. Then for each token and value head, with a state S [value_size, key_size]:
//   S = decay * S;  S += beta * (v - S k) k^T;  out = S q.
// A GPU rounds the factors of its products to act, S among them, but carries S on in f32.
struct DeltaRule {
  static constexpr OpInfo kInfo{"delta_rule", kHeavy};
  Tensor qkv;  // act [n, qkv_width]: all of q, then of k, then of v
  DeltaGates gates;
  Tensor positions;  // given unless the state is; the first is 0
  Tensor state;      // optional, f32 [1, state_width]: the tokens are of one sequence, which goes on from it
  Tensor out;        // act [n, value_width]
  DeltaHeads heads;

  void describe_inputs(Signature& s);
  void describe(Signature& s);
  Cost cost() const { return {3 * product_operations(out, heads.key_size)}; }
};

// It finds the states again, so nothing but the inputs need be kept for it.
struct DeltaRuleBackward {
  static constexpr OpInfo kInfo{"delta_rule_backward", kHeavy};
  DeltaRule forward;  // without a state or a result
  Tensor grad_out;
  Tensor grad_qkv;
  Tensor grad_b;
  Tensor grad_a;

  void describe(Signature& s);
  Cost cost() const { return {8 * product_operations(grad_out, forward.heads.key_size)}; }
};

// out = HeadNorm(x) * silu(gate)
struct GatedNorm {
  static constexpr OpInfo kInfo{"gated_norm", kLight};
  Tensor x;       // act [n, heads * head_size]
  Tensor gate;    // like x
  Tensor weight;  // f32 [1, head_size], a size that DeltaHeads allows
  Tensor out;     // like x
  float epsilon = 0;

  void describe_inputs(Signature& s);
  void describe(Signature& s);
};

struct GatedNormBackward {
  static constexpr OpInfo kInfo{"gated_norm_backward", kLight};
  GatedNorm forward;  // without a result
  Tensor grad_out;
  Tensor grad_x;
  Tensor grad_gate;

  void describe(Signature& s);
};

// For generation: CausalConv, DeltaRule and GatedNorm in one, token by token and all in f32. What is launched
// depends on no position or row, so it can be replayed.
struct DeltaNetStep {
  static constexpr OpInfo kInfo{"delta_net_step", kHeavy};
  CausalConv conv;  // of qkv, with a state, and without gates, a bias or a result
  DeltaGates gates;
  Tensor state;        // f32 [sequences, state_width]
  Tensor z;            // act [n, value_width]: the norm's gate
  Tensor norm_weight;  // f32 [1, value_size]
  Tensor out;          // like z
  DeltaHeads heads;
  float epsilon = 0;

  void describe(Signature& s);
  Cost cost() const {
    return {3 * product_operations(out, heads.key_size),
            conv.cost().skipped_bytes + 2 * unused_bytes(state, out.rows)};
  }
};

}  // namespace temper::ops
