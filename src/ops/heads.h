#pragma once

#include "ops/op.h"

// The ops that work on each attention head by itself.
#define TEMPER_HEADS_OPS(X) X(HeadNorm) X(HeadNormBackward) X(Rope) X(StoreKeys) X(SplitHeads)

namespace temper::ops {

// Heads of up to kMaxOddHeadSize may have any size. Larger ones, and the part that RoPE turns, are multiples
// of 16.
constexpr int64_t kMaxOddHeadSize = 256;
constexpr int64_t kMaxHeadSize = 512;

constexpr bool is_head_size(int64_t size, int64_t rotated_size = 0) {
  return size <= kMaxOddHeadSize || (size <= kMaxHeadSize && size % 16 == 0 && rotated_size % 16 == 0);
}

inline void check_heads(const Signature& s, std::string_view name, const Tensor& x, int64_t head_size) {
  if (head_size <= 0 || x.cols % head_size != 0)
    s.refuse("{} {} is not made of heads of {}", {name, x, head_size});
}

inline void check_head_groups(const Signature& s, const Tensor& q, std::string_view k_name, const Tensor& k,
                              int64_t head_size) {
  check_heads(s, "q", q, head_size);
  check_heads(s, k_name, k, head_size);
  if (!is_head_size(head_size) || q.cols % k.cols != 0) {
    s.refuse("wanted heads of at most {} in equal groups, got {} heads of {} over {} KV heads",
             {kMaxHeadSize, q.cols / head_size, head_size, k.cols / head_size});
  }
}

inline void describe_normed_heads(Signature& s, Tensor& x, Tensor& weight) {
  s.in("x", x, s.act);
  s.in("weight", weight, kF32, {1, weight.cols});
  check_heads(s, "x", x, weight.cols);
  if (!is_head_size(weight.cols)) s.refuse("wanted heads of at most {}, got {}", {kMaxHeadSize, weight.cols});
}

inline void describe_rotation(Signature& s, Tensor& table, Tensor& positions, int64_t rows,
                              int64_t head_size) {
  s.in("table", table, kF32);
  s.in("positions", positions, kI32, {1, rows});
  if (table.cols % 2 != 0 || table.cols > head_size || !is_head_size(head_size, table.cols))
    s.refuse("a table {} does not hold pairs for heads of {}", {table, head_size});
}

// RmsNorm of each head by itself, with one weight for all heads, and then Rope in halves if there is a table.
struct HeadNorm {
  static constexpr OpInfo kInfo{"head_norm", kLight};
  Tensor x;       // act [n, heads * head_size]
  Tensor weight;  // f32 [1, head_size]
  Tensor out;     // like x
  float epsilon = 0;
  Tensor table, positions;  // optional, as in Rope

  void describe(Signature& s) {
    describe_normed_heads(s, x, weight);
    if (table) describe_rotation(s, table, positions, x.rows, weight.cols);
    s.out("out", out, s.act, x);
  }
  Cost cost() const { return {.skipped_bytes = table ? unused_bytes(table, x.rows) : 0}; }
};

struct HeadNormBackward {
  static constexpr OpInfo kInfo{"head_norm_backward", kLight};
  Tensor x;
  Tensor weight;
  Tensor grad_out;
  Tensor grad_x;  // may be `grad_out`
  float epsilon = 0;
  Tensor table, positions;

  void describe(Signature& s) {
    describe_normed_heads(s, x, weight);
    if (table) describe_rotation(s, table, positions, x.rows, weight.cols);
    s.in("grad_out", grad_out, s.act, x);
    s.out("grad_x", grad_x, s.act, x);
  }
  Cost cost() const { return {.skipped_bytes = table ? unused_bytes(table, x.rows) : 0}; }
};

// Which two values of a head form pair i of `pairs`: (i, i + pairs) or (2i, 2i + 1).
enum class Pairing { kHalves, kAdjacent };

// Rotates pairs in place, in every head: (u, v) becomes (u cos - v sin, v cos + u sin). Values of a head
// beyond 2 * pairs are left alone. The inverse rotation is also the backward pass.
struct Rope {
  static constexpr OpInfo kInfo{"rope", kLight};
  Tensor x;          // act [n, heads * head_size]
  Tensor table;      // f32 [entries, 2 * pairs]: the cosines of a position, then its sines
  Tensor positions;  // i32 [1, n]: each token's row of the table
  int64_t head_size = 0;
  Pairing pairing = Pairing::kHalves;
  bool inverse = false;

  void describe(Signature& s) {
    s.in_out("x", x, s.act);
    check_heads(s, "x", x, head_size);
    describe_rotation(s, table, positions, x.rows, head_size);
  }
  Cost cost() const {
    const double unrotated = 1 - static_cast<double>(table.cols) / static_cast<double>(head_size);
    return {.skipped_bytes = unused_bytes(table, x.rows) + 2 * unrotated * bytes_of(x)};
  }
};

// Makes new tokens ready for attention over a cache. Heads of q and k go through HeadNorm, if there are
// weights for it, and then Rope in halves, if there is a table. q stays in place, and row i of k and v goes
// to row slots[i] of the cache. Tokens with the same slot, which is for padding, leave any values in it.
struct StoreKeys {
  static constexpr OpInfo kInfo{"store_keys", kHeavy};
  Tensor q;          // act [n, heads * head_size]
  Tensor k;          // act [n, kv_heads * head_size]
  Tensor v;          // like k
  Tensor q_norm;     // optional, f32 [1, head_size]
  Tensor k_norm;     // given with q_norm
  Tensor table;      // optional, as in Rope
  Tensor positions;  // given with the table
  Tensor slots;      // i32 [1, n]
  Tensor keys;       // act [capacity, kv_heads * head_size]
  Tensor values;     // like keys
  int64_t head_size = 0;
  float epsilon = 0;
  Tensor q_table;  // optional, like `table`: the queries' own

  void describe(Signature& s) {
    s.in_out("q", q, s.act);
    s.in("k", k, s.act, {q.rows, k.cols});
    s.in("v", v, s.act, k);
    check_head_groups(s, q, "k", k, head_size);
    if (q_norm || k_norm) {
      s.in("q_norm", q_norm, kF32, {1, head_size});
      s.in("k_norm", k_norm, kF32, {1, head_size});
    }
    if (table) describe_rotation(s, table, positions, q.rows, head_size);
    if (q_table) s.in("q_table", q_table, kF32, table);
    s.in("slots", slots, kI32, {1, q.rows});
    s.in_out("keys", keys, s.act, {keys.rows, k.cols});
    s.in_out("values", values, s.act, keys);
  }
  // The cache is only written, and only in the tokens' slots.
  Cost cost() const {
    return {.skipped_bytes = 4 * bytes_of(keys) - 2 * bytes_of(k) +
                             (table ? unused_bytes(table, q.rows) : 0) +
                             (q_table ? unused_bytes(q_table, q.rows) : 0)};
  }
};

// Copies the even heads of `joined` to `even` and the odd ones to `odd`, or with `inverse` the other way.
struct SplitHeads {
  static constexpr OpInfo kInfo{"split_heads", kLight};
  Tensor joined;  // act [n, 2 * heads * head_size]
  Tensor even;    // act [n, heads * head_size]
  Tensor odd;     // like even
  int64_t head_size = 0;
  bool inverse = false;

  void describe(Signature& s) {
    s.add(inverse ? kRead : kWrite, "even", even, s.act);
    s.add(inverse ? kRead : kWrite, "odd", odd, s.act, even);
    s.add(inverse ? kWrite : kRead, "joined", joined, s.act, {even.rows, 2 * even.cols});
    check_heads(s, "even", even, head_size);
  }
};

}  // namespace temper::ops
