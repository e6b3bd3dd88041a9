#pragma once

#include "ops/op.h"

#define TEMPER_COPY_OPS(X) X(Copy) X(Clear) X(GatherRows) X(GatherRowsBackward)

namespace temper::ops {

// to = from, or to += from. Each is act or f32. `from` may also be quantised: then `to` is act, and is
// replaced.
struct Copy {
  static constexpr OpInfo kInfo{"copy", kLight};
  Tensor from;
  Tensor to;
  bool accumulate = false;

  Operands operands() { return {{"from", &from}, {"to", &to, accumulate ? kReadWrite : kWrite}}; }
  void check(const ShapeCheck& c) const {
    const bool quantized = is_quantized(from.type);
    c.want(from, quantized ? from.type : c.act_or_f32(from));
    c.want(to, quantized ? c.act : c.act_or_f32(to), from);
    if (quantized && accumulate) c.refuse("cannot accumulate from {}", {from});
  }
  Cost cost() const { return {}; }
  std::string kind() const { return std::string(is_quantized(from.type) ? temper::name_of(from.type) : ""); }
};

// out = 0, for act or f32.
struct Clear {
  static constexpr OpInfo kInfo{"clear", kLight};
  Tensor out;

  Operands operands() { return {{"out", &out, kWrite}}; }
  void check(const ShapeCheck& c) const { c.want(out, c.act_or_f32(out)); }
  Cost cost() const { return {}; }
};

// out[i] = table[index[i]]: an embedding, or a choice among activations.
struct GatherRows {
  static constexpr OpInfo kInfo{"gather_rows", kLight};
  Tensor table;  // weight, act or one of GGUF's types, [entries, width]
  Tensor index;  // i32 [1, n], each below `entries`
  Tensor out;    // act [n, width]

  Operands operands() { return {{"table", &table}, {"index", &index}, {"out", &out, kWrite}}; }
  void check(const ShapeCheck& c) const {
    c.want(table, is_gguf_type(table.type) ? table.type : c.weight(table));
    c.want(index, DType::kI32, 1, out.rows);
    c.want(out, c.act, index.cols, table.cols);
  }
  Cost cost() const { return {.skipped_bytes = unused_bytes(table, index.cols)}; }
};

// grad_table[index[i]] += grad_out[i]. Rows with the same index are summed in order.
struct GatherRowsBackward {
  static constexpr OpInfo kInfo{"gather_rows_backward", kLight};
  Tensor grad_out;    // act [n, width]
  Tensor index;       // i32 [1, n]
  Tensor grad_table;  // act or f32 [entries, width]

  Operands operands() {
    return {{"grad_out", &grad_out}, {"index", &index}, {"grad_table", &grad_table, kReadWrite}};
  }
  void check(const ShapeCheck& c) const {
    c.want(grad_table, c.act_or_f32(grad_table));
    c.want(index, DType::kI32, 1, grad_out.rows);
    c.want(grad_out, c.act, index.cols, grad_table.cols);
  }
  Cost cost() const { return {.skipped_bytes = 2 * unused_bytes(grad_table, index.cols)}; }
};

}  // namespace temper::ops
