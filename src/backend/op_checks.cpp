#include "backend/ops.h"
#include "base/error.h"
#include "base/integers.h"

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
    want("table", op.table, weight(op.table), op.table);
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
    want("table", op.table, DType::kF32, op.table);
    want("positions", op.positions, DType::kI32, 1, op.x.rows);
    if (op.table.cols % 2 != 0 || op.table.cols > op.head_size) {
      fail("rope: a table {} does not hold pairs for heads of {}", op.table.describe(), op.head_size);
    }
  }

  void operator()(const Attention& op) const {
    want("q", op.q, act_, op.q);
    want("k", op.k, act_, op.k);
    want_heads("q", op.q, op.head_size);
    want_heads("k", op.k, op.head_size);
    if (op.head_size > kMaxHeadSize || op.heads() % op.kv_heads() != 0) {
      fail("{}: wanted heads of at most {} in equal groups, got {} heads of {} over {} KV heads",
           name_of(op_), kMaxHeadSize, op.heads(), op.head_size, op.kv_heads());
    }
    want("v", op.v, act_, op.k);
    want("key_begin", op.key_begin, DType::kI32, 1, op.q.rows);
    want("key_end", op.key_end, DType::kI32, 1, op.q.rows);
    want("out", op.out, act_, op.q);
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
    if (!op.of_out.a && !op.of_out.t) return;
    const int64_t rank = riding_rank(op.of_out.a.rows);
    want("of_out.a", op.of_out.a, act_, rank, op.out.cols);
    want("of_out.t", op.of_out.t, act_, op.out.rows, rank);
  }

  void operator()(const SwiGluBackward& op) const {
    want("gate", op.gate, act_, op.gate);
    want("up", op.up, act_, op.gate);
    want("grad_out", op.grad_out, act_, op.gate);
    want("grad_gate", op.grad_gate, act_, op.gate);
    want("grad_up", op.grad_up, act_, op.gate);
    if (!is_given(op.of_grad_gate) && !is_given(op.of_grad_up) && !op.of_out.u && !op.of_out.grad_a) return;
    const int64_t rank = riding_rank(op.of_grad_gate.b.cols);
    want_rider("of_grad_gate", op.of_grad_gate, op.gate, rank);
    want_rider("of_grad_up", op.of_grad_up, op.gate, rank);
    want("of_out.u", op.of_out.u, act_, op.gate.rows, rank);
    want("of_out.grad_a", op.of_out.grad_a, DType::kF32, rank, op.gate.cols);
  }

  void operator()(const CrossEntropy& op) const {
    want("logits", op.logits, act_, op.logits);
    want("labels", op.labels, DType::kI32, 1, op.logits.rows);
    want("losses", op.losses, DType::kF32, 1, op.logits.rows);
    if (op.gradient_scales) want("gradient_scales", op.gradient_scales, DType::kF32, op.losses);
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
  }

  void want(const char* name, const Tensor& t, DType type, const Tensor& shape) const {
    want(name, t, type, shape.rows, shape.cols);
  }

  void want_heads(const char* name, const Tensor& t, int64_t head_size) const {
    if (head_size <= 0 || t.cols % head_size != 0) {
      fail("{}: {} {} is not made of heads of {}", name_of(op_), name, t.describe(), head_size);
    }
  }

  static bool is_given(const LoraOutputGradient& rider) {
    return rider.b || rider.t || rider.u || rider.grad_b;
  }

  // A rank of 0 is left for want() to report as a missing tensor.
  int64_t riding_rank(int64_t rank) const {
    if (rank % kRowAlignment != 0 || rank > kMaxRidingRank) {
      fail("{}: wanted a rank that is a multiple of {} up to {}, got {}", name_of(op_), kRowAlignment,
           kMaxRidingRank, rank);
    }
    return rank;
  }

  void want_rider(const char* name, const LoraOutputGradient& rider, const Tensor& dy, int64_t rank) const {
    want(name, rider.b, act_, dy.cols, rank, ".b");
    want(name, rider.t, act_, dy.rows, rank, ".t");
    want(name, rider.u, act_, dy.rows, rank, ".u");
    want(name, rider.grad_b, DType::kF32, dy.cols, rank, ".grad_b");
  }

  const Op& op_;
  DType act_;
};

}  // namespace

void check(const Op& op, DType activation) { std::visit(Checker(op, activation), op); }

}  // namespace temper::ops
