#include <cmath>

#include "base/error.h"
#include "base/integers.h"
#include "ops/ops.h"
#include "quant/quantized.h"

namespace temper::ops {
namespace {

class Checker {
 public:
  Checker(const Op& op, DType activation) : op_(op), act_(activation) {}

  void operator()(const Copy& op) const {
    const bool quantized = is_quantized(op.from.type);
    want("from", op.from, quantized ? op.from.type : act_or_f32(op.from), op.from);
    want("to", op.to, quantized ? act_ : act_or_f32(op.to), op.from);
    if (quantized && op.accumulate) fail("copy: cannot accumulate from {}", op.from.describe());
  }

  void operator()(const Clear& op) const { want("out", op.out, act_or_f32(op.out), op.out); }

  void operator()(const GatherRows& op) const {
    want("table", op.table, is_gguf_type(op.table.type) ? op.table.type : weight(op.table), op.table);
    want("index", op.index, DType::kI32, 1, op.out.rows);
    want("out", op.out, act_, op.index.cols, op.table.cols);
  }

  void operator()(const GatherRowsBackward& op) const {
    want("grad_table", op.grad_table, act_or_f32(op.grad_table), op.grad_table);
    want("index", op.index, DType::kI32, 1, op.grad_out.rows);
    want("grad_out", op.grad_out, act_, op.index.cols, op.grad_table.cols);
  }

  void operator()(const Matmul& op) const {
    want("out", op.out, act_or_f32(op.out), op.out);
    const auto factor = [&](const char* name, const Tensor& t, DType type, int64_t outer, int64_t k,
                            bool k_first) { want(name, t, type, k_first ? k : outer, k_first ? outer : k); };
    const bool a_k_first = op.layout == Layout::kTN;
    const bool b_k_first = op.layout != Layout::kNT;
    factor("a", op.a, act_, op.out.rows, op.depth(), a_k_first);
    const bool quantized = is_quantized(op.b.type) && op.layout != Layout::kTN;
    factor("b", op.b, quantized ? op.b.type : weight(op.b), op.out.cols, op.depth(), b_k_first);
    if (op.addend && op.accumulate) fail("matmul: cannot both accumulate and take an addend");
    if (op.addend) want("addend", op.addend, op.out.type, op.out);
    if (!op.extra_a && !op.extra_b) return;
    factor("extra_a", op.extra_a, act_, op.out.rows, op.extra_depth(), a_k_first);
    factor("extra_b", op.extra_b, act_, op.out.cols, op.extra_depth(), b_k_first);
  }

  void operator()(const RmsNorm& op) const {
    want("x", op.x, act_, op.x);
    want("weight", op.weight, DType::kF32, 1, op.x.cols);
    want("out", op.out, act_, op.x);
    if (!op.residual && !op.sum) return;
    want("residual", op.residual, act_, op.x);
    want("sum", op.sum, act_, op.x);
  }

  void operator()(const RmsNormBackward& op) const {
    want("sum", op.sum, act_, op.sum);
    want("weight", op.weight, DType::kF32, 1, op.sum.cols);
    want("grad_out", op.grad_out, act_, op.sum);
    want("grad_x", op.grad_x, act_, op.sum);
    if (op.grad_sum) want("grad_sum", op.grad_sum, act_, op.sum);
  }

  void operator()(const Rope& op) const {
    want("x", op.x, act_, op.x);
    want_heads("x", op.x, op.head_size);
    want_rotation(op.table, op.positions, op.x.rows, op.head_size);
  }

  void operator()(const Attention& op) const {
    want_groups(op.q, "k", op.k, op.head_size);
    want("v", op.v, act_, op.k);
    want_ranges(op);
    want("log_sum_exp", op.log_sum_exp, DType::kF32, op.heads(), op.q.rows);
    if (!op.segments) return;
    want("segments", op.segments, DType::kI32, 1, op.segments.cols);
    if ((op.segments.cols - 1) * op.longest < op.q.rows) {
      fail("{}: {} segments of at most {} cannot hold {} queries", name_of(op_), op.segments.cols - 1,
           op.longest, op.q.rows);
    }
  }

  void operator()(const AttentionBackward& op) const {
    (*this)(op.forward);
    want("grad_out", op.grad_out, act_, op.forward.q);
    want("grad_q", op.grad_q, act_, op.forward.q);
    want("grad_k", op.grad_k, act_, op.forward.k);
    want("grad_v", op.grad_v, act_, op.forward.k);
  }

  void operator()(const LoraBackward& op) const {
    want("grad_out", op.grad_out, act_, op.grad_out);
    want_rider("lora", op.lora, op.grad_out, riding_rank(op.lora.b.cols));
  }

  void operator()(const SwiGlu& op) const {
    want("gate", op.gate, act_, op.gate);
    want("up", op.up, act_, op.gate);
    want("out", op.out, act_, op.gate);
    if (!op.out_lora.a && !op.out_lora.down) return;
    const int64_t rank = riding_rank(op.out_lora.a.rows);
    want("out_lora.a", op.out_lora.a, act_, rank, op.out.cols);
    want("out_lora.down", op.out_lora.down, act_, op.out.rows, rank);
  }

  void operator()(const SwiGluBackward& op) const {
    want("gate", op.gate, act_, op.gate);
    want("up", op.up, act_, op.gate);
    want("grad_out", op.grad_out, act_, op.gate);
    want("grad_gate", op.grad_gate, act_, op.gate);
    want("grad_up", op.grad_up, act_, op.gate);
    if (!is_given(op.gate_lora) && !is_given(op.up_lora) && !op.out_lora.grad_down && !op.out_lora.grad_a)
      return;
    const int64_t rank = riding_rank(op.gate_lora.b.cols);
    want_rider("gate_lora", op.gate_lora, op.gate, rank);
    want_rider("up_lora", op.up_lora, op.gate, rank);
    want("out_lora.grad_down", op.out_lora.grad_down, act_, op.gate.rows, rank);
    want("out_lora.grad_a", op.out_lora.grad_a, DType::kF32, rank, op.gate.cols);
  }

  void operator()(const CrossEntropy& op) const {
    want("logits", op.logits, act_, op.logits);
    want("labels", op.labels, DType::kI32, 1, op.logits.rows);
    want("losses", op.losses, DType::kF32, 1, op.logits.rows);
    if (op.gradient_scales) want("gradient_scales", op.gradient_scales, DType::kF32, op.losses);
    want_cap(op.soft_cap);
  }

  void operator()(const SumOfSquares& op) const {
    want("x", op.x, DType::kF32, 1, op.x.cols);
    want("out", op.out, DType::kF32, 1, 1);
  }

  void operator()(const AdamW& op) const {
    want("values", op.values, DType::kF32, 1, op.values.cols);
    want("grads", op.grads, DType::kF32, op.values);
    const bool coded = op.moment_scales || op.first_moment.type == DType::kU8;
    want("first_moment", op.first_moment, coded ? DType::kU8 : DType::kF32, op.values);
    want("second_moment", op.second_moment, op.first_moment.type, op.values);
    if (coded)
      want("moment_scales", op.moment_scales, DType::kF32, 2, ceil_div(op.values.cols, kMomentBlock));
    want("norm_squared", op.norm_squared, DType::kF32, 1, 1);
    if (op.working) want("working", op.working, act_, op.values);
  }

  void operator()(const HeadNorm& op) const {
    want_normed_heads(op.x, op.weight);
    want("out", op.out, act_, op.x);
  }

  void operator()(const HeadNormBackward& op) const {
    want_normed_heads(op.x, op.weight);
    want("grad_out", op.grad_out, act_, op.x);
    want("grad_x", op.grad_x, act_, op.x);
  }

  void operator()(const ScaleBiasCap& op) const {
    want("x", op.x, act_or_f32(op.x), op.x);
    if (op.bias) want("bias", op.bias, DType::kF32, 1, op.x.cols);
    want_cap(op.soft_cap);
  }

  void operator()(const Dropout& op) const {
    want("x", op.x, act_, op.x);
    want("keys", op.keys, DType::kI32, 1, op.x.rows);
    want("out", op.out, act_, op.x);
    if (!(op.probability >= 0 && op.probability < 1))
      fail("dropout: wanted a probability from 0 to below 1, got {}", op.probability);
  }

  void operator()(const Project& op) const {
    want("x", op.x, act_, op.x);
    if (op.norm_weight) want("norm_weight", op.norm_weight, DType::kF32, 1, op.x.cols);
    constexpr std::array kIndices{"[0]", "[1]", "[2]"};
    size_t count = 1;
    for (size_t p = 1; p < kIndices.size(); ++p) count = op.weights[p] || op.lora_b[p] ? p + 1 : count;
    int64_t outs = 0, ranks = 0;
    for (size_t p = 0; p < count; ++p) {
      const Tensor &w = op.weights[p], &b = op.lora_b[p];
      want("weights", w, is_quantized(w.type) ? w.type : weight(w), w.rows, op.x.cols, kIndices[p]);
      outs += w.rows;
      if (!b) continue;
      want("lora_b", b, act_, w.rows, round_up(b.cols, kRowAlignment), kIndices[p]);
      ranks += b.cols;
    }
    if (op.lora_down || ranks > 0) want("lora_down", op.lora_down, act_, op.x.rows, ranks);
    if (op.bias) want("bias", op.bias, DType::kF32, 1, outs);
    if (op.gate && op.addend) fail("project: cannot take both a gate and an addend");
    if (op.gate && (count == 3 || outs % 2 != 0 || (count == 2 && op.weights[0].rows != outs / 2))) {
      fail("project: a gate wants two equal halves, got {} weights of {}, {} and {} rows", count,
           op.weights[0].rows, op.weights[1].rows, op.weights[2].rows);
    }
    want("out", op.out, act_or_f32(op.out), op.x.rows, op.gate ? outs / 2 : outs);
    if (op.addend) want("addend", op.addend, act_, op.out);
  }

  void operator()(const StoreKeys& op) const {
    want_groups(op.q, "k", op.k, op.head_size);
    want("k", op.k, act_, op.q.rows, op.k.cols);
    want("v", op.v, act_, op.k);
    if (op.q_norm || op.k_norm) {
      want("q_norm", op.q_norm, DType::kF32, 1, op.head_size);
      want("k_norm", op.k_norm, DType::kF32, 1, op.head_size);
    }
    if (op.table) want_rotation(op.table, op.positions, op.q.rows, op.head_size);
    want("slots", op.slots, DType::kI32, 1, op.q.rows);
    want("keys", op.keys, act_, op.keys.rows, op.k.cols);
    want("values", op.values, act_, op.keys);
  }

  void operator()(const CachedAttention& op) const {
    want_groups(op.q, "keys", op.keys, op.head_size);
    want("values", op.values, act_, op.keys);
    want_ranges(op);
  }

  void operator()(const Modulate& op) const {
    want_modulated(op);
    want("out", op.out, act_, op.x);
    if (op.bias) want("bias", op.bias, DType::kF32, 1, op.x.cols);
    if (op.bias && op.scale) fail("modulate: wanted a bias or a scale, got both");
    if (op.shift) want("shift", op.shift, act_, 1, op.x.cols);
    if (op.addend) want("addend", op.addend, act_, op.x);
  }

  void operator()(const ModulateBackward& op) const {
    const Tensor& x = op.forward.x;
    want_modulated(op.forward);
    want("scale", op.forward.scale, act_, 1, x.cols);
    want("grad_out", op.grad_out, act_, x);
    if (op.grad_other) want("grad_other", op.grad_other, act_, x);
    if (op.grad_x || op.grad_other || !op.grad_scale) want("grad_x", op.grad_x, act_, x);
    if (op.grad_scale || op.grad_shift) want("grad_scale", op.grad_scale, act_, 1, x.cols);
    if (op.grad_shift) want("grad_shift", op.grad_shift, act_, 1, x.cols);
  }

  void operator()(const Activate& op) const {
    want("x", op.x, act_, op.x);
    want("out", op.out, act_, op.x);
    if (!(op.sharpness > 0)) fail("activate: wanted a sharpness above 0, got {}", op.sharpness);
  }

  void operator()(const ActivateBackward& op) const {
    want("x", op.x, act_, op.x);
    want("grad_out", op.grad_out, act_, op.x);
    want("grad_x", op.grad_x, act_, op.x);
  }

  void operator()(const Softmax& op) const {
    want("x", op.x, DType::kF32, op.x);
    if (op.bias) want("bias", op.bias, DType::kF32, op.x);
    want("out", op.out, act_, op.x);
  }

  void operator()(const GroupNorm& op) const {
    want("x", op.x, act_, op.x);
    want("weight", op.weight, DType::kF32, 1, op.x.cols);
    want("bias", op.bias, DType::kF32, 1, op.x.cols);
    want("out", op.out, act_, op.x);
    if (op.groups <= 0 || op.x.cols % op.groups != 0)
      fail("group_norm: x {} is not made of {} equal groups", op.x.describe(), op.groups);
  }

  void operator()(const LogitPenalty& op) const {
    want("logits", op.logits, DType::kF32, 1, op.logits.cols);
    want("ids", op.ids, DType::kI32, 1, op.ids.cols);
    want("divisors", op.divisors, DType::kF32, op.ids);
    want("shifts", op.shifts, DType::kF32, op.ids);
  }

  void operator()(const Sample& op) const {
    want("logits", op.logits, DType::kF32, op.logits);
    want("settings", op.settings, DType::kF32, op.logits.rows, kSampleSettings);
    want("tokens", op.tokens, DType::kI32, 1, op.logits.rows);
  }

 private:
  // The type to ask for: the tensor's own where that is allowed.
  DType act_or_f32(const Tensor& t) const { return t.type == DType::kF32 ? t.type : act_; }
  DType weight(const Tensor& t) const { return act_ == DType::kF32 && is_float(t.type) ? t.type : act_; }

  // `member` follows `name` in messages.
  void want(const char* name, const Tensor& t, DType type, int64_t rows, int64_t cols,
            const char* member = "") const {
    if (t.rows <= 0 || t.cols <= 0) fail("{}: {}{} is missing", name_of(op_), name, member);
    if (t.type != type || t.rows != rows || t.cols != cols) {
      fail("{}: wanted {}{} as {}[{}, {}], got {}", name_of(op_), name, member, temper::name_of(type), rows,
           cols, t.describe());
    }
    if (t.stride < t.cols)
      fail("{}: the rows of {}{} {} overlap (stride {})", name_of(op_), name, member, t.describe(), t.stride);
    if (is_gguf_type(type) && cols % gguf_block(type).values != 0) {
      fail("{}: the rows of {}{} {} are not made of blocks of {}", name_of(op_), name, member, t.describe(),
           gguf_block(type).values);
    }
  }

  void want(const char* name, const Tensor& t, DType type, const Tensor& shape) const {
    want(name, t, type, shape.rows, shape.cols);
  }

  void want_heads(const char* name, const Tensor& t, int64_t head_size) const {
    if (head_size <= 0 || t.cols % head_size != 0) {
      fail("{}: {} {} is not made of heads of {}", name_of(op_), name, t.describe(), head_size);
    }
  }

  void want_modulated(const Modulate& op) const {
    want("x", op.x, act_, op.x);
    if (op.weight) want("weight", op.weight, DType::kF32, 1, op.x.cols);
    if (op.scale) want("scale", op.scale, act_, 1, op.x.cols);
  }

  void want_normed_heads(const Tensor& x, const Tensor& norm) const {
    want("x", x, act_, x);
    want("weight", norm, DType::kF32, 1, norm.cols);
    want_heads("x", x, norm.cols);
    if (norm.cols > kMaxHeadSize)
      fail("{}: wanted heads of at most {}, got {}", name_of(op_), kMaxHeadSize, norm.cols);
  }

  void want_rotation(const Tensor& table, const Tensor& positions, int64_t rows, int64_t head_size) const {
    want("table", table, DType::kF32, table);
    want("positions", positions, DType::kI32, 1, rows);
    if (table.cols % 2 != 0 || table.cols > head_size)
      fail("{}: a table {} does not hold pairs for heads of {}", name_of(op_), table.describe(), head_size);
  }

  void want_groups(const Tensor& q, const char* k_name, const Tensor& k, int64_t head_size) const {
    want("q", q, act_, q);
    want(k_name, k, act_, k);
    want_heads("q", q, head_size);
    want_heads(k_name, k, head_size);
    if (head_size > kMaxHeadSize || q.cols % k.cols != 0) {
      fail("{}: wanted heads of at most {} in equal groups, got {} heads of {} over {} KV heads",
           name_of(op_), kMaxHeadSize, q.cols / head_size, head_size, k.cols / head_size);
    }
  }

  template <class AnyAttention>
  void want_ranges(const AnyAttention& op) const {
    want("key_begin", op.key_begin, DType::kI32, 1, op.q.rows);
    want("key_end", op.key_end, DType::kI32, 1, op.q.rows);
    want("out", op.out, act_, op.q);
    want_cap(op.soft_cap);
  }

  void want_cap(float cap) const {
    if (!std::isfinite(cap) || cap < 0) fail("{}: wanted a soft cap of 0 or more, got {}", name_of(op_), cap);
  }

  static bool is_given(const LoraOutputGradient& lora) {
    return lora.b || lora.down || lora.grad_down || lora.grad_b;
  }

  // A rank of 0 is left for want() to report as a missing tensor.
  int64_t riding_rank(int64_t rank) const {
    if (rank % kRowAlignment != 0 || rank > kMaxFusedRank) {
      fail("{}: wanted a rank that is a multiple of {} up to {}, got {}", name_of(op_), kRowAlignment,
           kMaxFusedRank, rank);
    }
    return rank;
  }

  void want_rider(const char* name, const LoraOutputGradient& lora, const Tensor& dy, int64_t rank) const {
    want(name, lora.b, act_, dy.cols, rank, ".b");
    want(name, lora.down, act_, dy.rows, rank, ".down");
    want(name, lora.grad_down, act_, dy.rows, rank, ".grad_down");
    want(name, lora.grad_b, DType::kF32, dy.cols, rank, ".grad_b");
  }

  const Op& op_;
  DType act_;
};

}  // namespace

void check(const Op& op, DType activation) { std::visit(Checker(op, activation), op); }

}  // namespace temper::ops
