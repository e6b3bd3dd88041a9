#pragma once

#include "ops/op.h"

#define TEMPER_COPY_OPS(X) X(Copy) X(Clear) X(GatherRows) X(GatherRowsBackward) X(SumRows)

namespace temper::ops {

// to = from, or to += from. Each is act or f32. `from` may also be a weight, perhaps quantised: then `to` is
// act, and is replaced.
struct Copy {
  static constexpr OpInfo kInfo{"copy", kLight};
  Tensor from;
  Tensor to;
  bool accumulate = false;

  void describe(Signature& s) {
    const bool is_weight = is_quantized(from.type) || s.weight_type(from) != s.act;
    s.in("from", from, is_weight ? from.type : s.act_or_f32(from));
    s.add(accumulate ? kReadWrite : kWrite, "to", to, is_weight ? s.act : s.act_or_f32(to), from);
    if (is_quantized(from.type) && accumulate) s.refuse("cannot accumulate from {}", {from});
  }
  std::string kind() const { return std::string(is_quantized(from.type) ? temper::name_of(from.type) : ""); }
};

// out = 0, for act or f32.
struct Clear {
  static constexpr OpInfo kInfo{"clear", kLight};
  Tensor out;

  void describe(Signature& s) { s.out("out", out, s.act_or_f32(out)); }
};

// out[i] = table[index[i]]: an embedding, or a choice among activations.
struct GatherRows {
  static constexpr OpInfo kInfo{"gather_rows", kLight};
  Tensor table;  // weight, act or one of GGUF's types, [entries, width]
  Tensor index;  // i32 [1, n], each below `entries`
  Tensor out;    // act [n, width]

  void describe(Signature& s) {
    s.in("table", table, is_gguf_type(table.type) ? table.type : s.weight_type(table));
    s.in("index", index, kI32, {1, out.rows});
    s.out("out", out, s.act, {index.cols, table.cols});
  }
  Cost cost() const { return {.skipped_bytes = unused_bytes(table, index.cols)}; }
};

// grad_table[index[i]] += grad_out[i]. Rows with the same index are summed in order.
struct GatherRowsBackward {
  static constexpr OpInfo kInfo{"gather_rows_backward", kLight};
  Tensor grad_out;    // act [n, width]
  Tensor index;       // i32 [1, n]
  Tensor grad_table;  // act or f32 [entries, width]

  void describe(Signature& s) {
    s.in("grad_out", grad_out, s.act);
    s.in("index", index, kI32, {1, grad_out.rows});
    s.in_out("grad_table", grad_table, s.act_or_f32(grad_table), {grad_table.rows, grad_out.cols});
  }
  Cost cost() const { return {.skipped_bytes = 2 * unused_bytes(grad_table, index.cols)}; }
};

// out[i] = the sum, in order, of from[members[j]] for j from starts[i] to starts[i + 1] - 1. It is
// GatherRows's backward pass where the host knows the index and so can list each entry's rows.
struct SumRows {
  static constexpr OpInfo kInfo{"sum_rows", kLight};
  Tensor from;     // act [n, width]
  Tensor starts;   // i32 [1, entries + 1], rising from 0 to n
  Tensor members;  // i32 [1, n], each below n
  Tensor out;      // act [entries, width]

  void describe(Signature& s) {
    s.in("from", from, s.act);
    s.in("starts", starts, kI32, {1, out.rows + 1});
    s.in("members", members, kI32, {1, from.rows});
    s.out("out", out, s.act, {starts.cols - 1, from.cols});
  }
};

}  // namespace temper::ops
