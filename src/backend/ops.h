#pragma once

#include <string_view>
#include <variant>
#include <vector>

#include "backend/tensor.h"

// The ops, as plain descriptions that any backend can run. In the comments, `act` is the backend's activation
// type (f32 on the CPU, bf16 on a GPU) and `weight` is the type that Backend::load_weight gave. Sums are
// always taken in f32. An output shares memory with an input only where its comment says that it may.
namespace temper::ops {

// to = from, or to += from. Each is act or f32. `from` may also be quantised: then `to` is act, and is
// replaced.
struct Copy {
  Tensor from;
  Tensor to;
  bool accumulate = false;
};

// out = 0, for act or f32.
struct Clear {
  Tensor out;
};

// out[i] = table[index[i]]: an embedding, or a choice among activations.
struct GatherRows {
  Tensor table;  // weight or act [entries, width]
  Tensor index;  // i32 [1, n], each below `entries`
  Tensor out;    // act [n, width]
};

// grad_table[index[i]] += grad_out[i]. Rows with the same index are summed in order.
struct GatherRowsBackward {
  Tensor grad_out;    // act [n, width]
  Tensor index;       // i32 [1, n]
  Tensor grad_table;  // act or f32 [entries, width]
};

// How the two factors of an [m, n] product over k are stored. T is for transposed, as in BLAS.
enum class Layout {
  kNT,  // a [m, k], b [n, k]: a layer's output
  kNN,  // a [m, k], b [k, n]: the gradient of its input
  kTN,  // a [k, m], b [k, n]: the gradient of its weight
};

// out = scale * (a b + extra_a extra_b), or out += that. The optional second product has the same layout and
// a k of its own: it lets LoRA's update ride along with the frozen weight.
struct Matmul {
  Layout layout = Layout::kNT;
  Tensor a;        // act
  Tensor b;        // weight or act; except in kTN, also quantised, with its values rounded to act
  Tensor extra_a;  // act
  Tensor extra_b;  // act
  Tensor out;      // act or f32 [m, n]
  float scale = 1;
  bool accumulate = false;
  Tensor addend;  // optional, like `out`: what `accumulate` would find there, for a result in another place

  int64_t depth() const { return layout == Layout::kTN ? a.rows : a.cols; }
  int64_t extra_depth() const { return layout == Layout::kTN ? extra_a.rows : extra_a.cols; }
};

// s = x + residual, as rounded to act; out = s / sqrt(mean(s^2) + epsilon) * weight, row by row.
struct RmsNorm {
  Tensor x;         // act [n, width]
  Tensor residual;  // like x; optional
  Tensor weight;    // f32 [1, width]
  Tensor sum;       // s; given exactly when `residual` is
  Tensor out;       // like x
  float epsilon = 0;
};

// The gradient of s, which is that of both x and residual.
struct RmsNormBackward {
  Tensor sum;       // s
  Tensor weight;    // f32 [1, width]
  Tensor grad_out;  // like s
  Tensor grad_sum;  // optional: what s's other users contribute
  Tensor grad_x;    // like s
  float epsilon = 0;
};

// Which two values of a head form pair i of `pairs`: (i, i + pairs) or (2i, 2i + 1).
enum class Pairing { kHalves, kAdjacent };

// Rotates pairs in place, in every head: (u, v) becomes (u cos - v sin, v cos + u sin). Values of a head
// beyond 2 * pairs are left alone. The inverse rotation is also the backward pass.
struct Rope {
  Tensor x;          // act [n, heads * head_size]
  Tensor table;      // f32 [entries, 2 * pairs]: the cosines of a position, then its sines
  Tensor positions;  // i32 [1, n]: each token's row of the table
  int64_t head_size = 0;
  Pairing pairing = Pairing::kHalves;
  bool inverse = false;
};

constexpr int64_t kMaxHeadSize = 256;

// out = softmax(scale * q k^T) v in each head, where query i sees keys key_begin[i] to key_end[i] - 1. That
// range is never empty, and neither bound decreases as i grows. Causal masks, packed segments, windows and
// KV caches are all such ranges. Consecutive query heads share a KV head.
struct Attention {
  Tensor q;            // act [n, heads * head_size]
  Tensor k;            // act [keys, kv_heads * head_size]
  Tensor v;            // like k
  Tensor key_begin;    // i32 [1, n]
  Tensor key_end;      // i32 [1, n]
  Tensor out;          // like q
  Tensor log_sum_exp;  // f32 [heads, n]: the natural logarithm of each softmax's denominator
  int64_t head_size = 0;
  float scale = 1;
  // Optional, i32 [1, s + 1], rising from 0 to n. It promises that the ranges are those of causal attention
  // within the segments between these offsets, which is all that vendors' libraries can do. The last segments
  // may be empty, and none is longer than `longest`. Like s, that bound stays the same from batch to batch.
  Tensor segments;
  int64_t longest = 0;

  int64_t heads() const { return q.cols / head_size; }
  int64_t kv_heads() const { return k.cols / head_size; }
};

struct AttentionBackward {
  Attention forward;  // with its results
  Tensor grad_out;
  Tensor grad_q;
  Tensor grad_k;
  Tensor grad_v;
};

// LoRA's thin products are bound by memory, so those that read the same matrix do it in one pass, with the op
// that makes the matrix where there is one. They read it as rounded to act. These riders are optional in
// SwiGlu and SwiGluBackward. Their rank r is a multiple of kRowAlignment, up to this:
constexpr int64_t kMaxRidingRank = 32;

// For a layer's input x [n, in]: t = scale * x a^T.
struct LoraInput {
  Tensor a;  // act [r, in]
  Tensor t;  // act [n, r]
  float scale = 1;
};

// For a layer's input x [n, in]: grad_a += u^T x.
struct LoraInputGradient {
  Tensor u;       // act [n, r]
  Tensor grad_a;  // f32 [r, in]
};

// For the gradient dy [n, out] of a layer's output: u = scale * dy b, and grad_b += dy^T t.
struct LoraOutputGradient {
  Tensor b;       // act [out, r]
  Tensor t;       // act [n, r]
  Tensor u;       // like t
  Tensor grad_b;  // f32 [out, r]
  float scale = 1;
};

struct LoraBackward {
  Tensor grad_out;  // dy
  LoraOutputGradient lora;
};

// out = silu(gate) * up, all act [n, width].
struct SwiGlu {
  Tensor gate;
  Tensor up;
  Tensor out;
  LoraInput of_out;
};

// The three riders come together, with one rank, or not at all. SwiGlu's result is found again for its rider.
struct SwiGluBackward {
  Tensor gate;
  Tensor up;
  Tensor grad_out;
  Tensor grad_gate;  // may be `gate`
  Tensor grad_up;    // may be `up`
  LoraOutputGradient of_grad_gate;
  LoraOutputGradient of_grad_up;
  LoraInputGradient of_out;
};

// losses[i] = -log softmax(logits[i])[labels[i]]. With `gradient_scales`, row i of the logits is then
// replaced by gradient_scales[i] * (softmax - one_hot(label)).
struct CrossEntropy {
  Tensor logits;           // act [n, vocabulary]
  Tensor labels;           // i32 [1, n]
  Tensor losses;           // f32 [1, n]
  Tensor gradient_scales;  // optional, f32 [1, n]
};

// out = sum(x^2), in an order that depends only on the length.
struct SumOfSquares {
  Tensor x;    // f32 [1, n]
  Tensor out;  // f32 [1, 1]
};

constexpr int64_t kMomentBlock = 256;

// Clips and applies the gradients as PyTorch's clip_grad_norm_ and AdamW do, then clears them. If the norm is
// not finite, it only clears them.
struct AdamW {
  Tensor values;         // f32 [1, n]
  Tensor grads;          // like values
  Tensor first_moment;   // like values, or u8 codes
  Tensor second_moment;  // like first_moment
  // With codes, f32 [2, ceil(n / kMomentBlock)]: each block's largest magnitude, for both moments. The codes
  // are those of bitsandbytes' 8-bit Adam. Zeros here stand for moments of zero, whatever the codes.
  Tensor moment_scales;
  Tensor working;       // optional, act [1, n]: receives the new values
  Tensor norm_squared;  // f32 [1, 1]: SumOfSquares of the gradients
  float max_norm = 0;   // 0 for no clipping
  float learning_rate = 0;
  float beta1 = 0.9F;
  float beta2 = 0.999F;
  float epsilon = 1e-8F;
  float weight_decay = 0;
  int64_t step = 1;  // counted from 1
};

using Op = std::variant<Copy, Clear, GatherRows, GatherRowsBackward, Matmul, RmsNorm, RmsNormBackward, Rope,
                        Attention, AttentionBackward, LoraBackward, SwiGlu, SwiGluBackward, CrossEntropy,
                        SumOfSquares, AdamW>;

std::string_view name_of(const Op& op);  // "rms_norm_backward"

enum class Access { kRead, kWrite, kReadWrite };

struct Operand {
  std::string_view name;
  Tensor* tensor;
  Access access;
};

// The tensors that `op` has been given, for code that treats all ops alike.
std::vector<Operand> operands_of(Op& op);

// Throws an Error that names the op and the sizes, unless shapes and types are as the comments above say.
void check(const Op& op, DType activation);

}  // namespace temper::ops
