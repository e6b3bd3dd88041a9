#pragma once

#include "ops/op.h"

// The ops that work on each attention head by itself.
#define TEMPER_HEADS_OPS(X) X(HeadNorm) X(HeadNormBackward) X(Rope) X(StoreKeys)

namespace temper::ops {

constexpr int64_t kMaxHeadSize = 256;

inline void check_heads(const ShapeCheck& c, const Tensor& x, int64_t head_size) {
  if (head_size <= 0 || x.cols % head_size != 0)
    c.refuse("{} {} is not made of heads of {}", {c.name_of(x), x, head_size});
}

inline void check_normed_heads(const ShapeCheck& c, const Tensor& x, const Tensor& weight) {
  c.want(x, c.act);
  c.want(weight, DType::kF32, 1, weight.cols);
  check_heads(c, x, weight.cols);
  if (weight.cols > kMaxHeadSize) c.refuse("wanted heads of at most {}, got {}", {kMaxHeadSize, weight.cols});
}

inline void check_head_groups(const ShapeCheck& c, const Tensor& q, const Tensor& k, int64_t head_size) {
  for (const Tensor* x : {&q, &k}) c.want(*x, c.act);
  for (const Tensor* x : {&q, &k}) check_heads(c, *x, head_size);
  if (head_size > kMaxHeadSize || q.cols % k.cols != 0) {
    c.refuse("wanted heads of at most {} in equal groups, got {} heads of {} over {} KV heads",
             {kMaxHeadSize, q.cols / head_size, head_size, k.cols / head_size});
  }
}

inline void check_rotation(const ShapeCheck& c, const Tensor& table, const Tensor& positions, int64_t rows,
                           int64_t head_size) {
  c.want(table, DType::kF32);
  c.want(positions, DType::kI32, 1, rows);
  if (table.cols % 2 != 0 || table.cols > head_size)
    c.refuse("a table {} does not hold pairs for heads of {}", {table, head_size});
}

// RmsNorm of each head by itself, with one weight for all heads.
struct HeadNorm {
  static constexpr OpInfo kInfo{"head_norm", kLight};
  Tensor x;       // act [n, heads * head_size]
  Tensor weight;  // f32 [1, head_size]
  Tensor out;     // like x
  float epsilon = 0;

  Operands operands() { return {{"x", &x}, {"weight", &weight}, {"out", &out, kWrite}}; }
  void check(const ShapeCheck& c) const {
    check_normed_heads(c, x, weight);
    c.want(out, c.act, x);
  }
  Cost cost() const { return {}; }
};

struct HeadNormBackward {
  static constexpr OpInfo kInfo{"head_norm_backward", kLight};
  Tensor x;
  Tensor weight;
  Tensor grad_out;
  Tensor grad_x;  // may be `grad_out`
  float epsilon = 0;

  Operands operands() {
    return {{"x", &x}, {"weight", &weight}, {"grad_out", &grad_out}, {"grad_x", &grad_x, kWrite}};
  }
  void check(const ShapeCheck& c) const {
    check_normed_heads(c, x, weight);
    c.want(grad_out, c.act, x);
    c.want(grad_x, c.act, x);
  }
  Cost cost() const { return {}; }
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

  Operands operands() { return {{"x", &x, kReadWrite}, {"table", &table}, {"positions", &positions}}; }
  void check(const ShapeCheck& c) const {
    c.want(x, c.act);
    check_heads(c, x, head_size);
    check_rotation(c, table, positions, x.rows, head_size);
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

  Operands operands() {
    return {{"q", &q, kReadWrite},
            {"k", &k},
            {"v", &v},
            {"q_norm", &q_norm},
            {"k_norm", &k_norm},
            {"table", &table},
            {"positions", &positions},
            {"slots", &slots},
            {"keys", &keys, kReadWrite},
            {"values", &values, kReadWrite}};
  }
  void check(const ShapeCheck& c) const {
    check_head_groups(c, q, k, head_size);
    c.want(k, c.act, q.rows, k.cols);
    c.want(v, c.act, k);
    if (q_norm || k_norm) {
      c.want(q_norm, DType::kF32, 1, head_size);
      c.want(k_norm, DType::kF32, 1, head_size);
    }
    if (table) check_rotation(c, table, positions, q.rows, head_size);
    c.want(slots, DType::kI32, 1, q.rows);
    c.want(keys, c.act, keys.rows, k.cols);
    c.want(values, c.act, keys);
  }
  // The cache is only written, and only in the tokens' slots.
  Cost cost() const {
    return {.skipped_bytes =
                4 * bytes_of(keys) - 2 * bytes_of(k) + (table ? unused_bytes(table, q.rows) : 0)};
  }
};

}  // namespace temper::ops
