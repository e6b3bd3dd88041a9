#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "ops/tensor.h"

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
  Tensor table;  // weight, act or one of GGUF's types, [entries, width]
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
  // Whether an extra factor continues its main one in memory, so that the two are one matrix.
  bool joins_a() const;
  bool joins_b() const;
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

// RmsNorm of each head by itself, with one weight for all heads.
struct HeadNorm {
  Tensor x;       // act [n, heads * head_size]
  Tensor weight;  // f32 [1, head_size]
  Tensor out;     // like x
  float epsilon = 0;
};

struct HeadNormBackward {
  Tensor x;
  Tensor weight;
  Tensor grad_out;
  Tensor grad_x;  // may be `grad_out`
  float epsilon = 0;
};

// In place, x = cap(scale * x + bias). A soft cap c above zero makes cap(z) = c tanh(z / c); otherwise cap(z)
// = z.
struct ScaleBiasCap {
  Tensor x;     // act or f32 [n, width]
  Tensor bias;  // optional, f32 [1, width]
  float scale = 1;
  float soft_cap = 0;
};

// out (+)= x / (1 - probability) where a value is kept, and 0 where it is dropped. Value (i, j) is dropped if
// mix(mix(keys[i] + mix(stream)) + j) < probability * 2^32, in unsigned 32-bit arithmetic, where mix is
// MurmurHash3's finaliser. The same op is its own backward pass.
struct Dropout {
  Tensor x;     // act [n, width]
  Tensor keys;  // i32 [1, n]
  Tensor out;   // like x
  float probability = 0;
  uint32_t stream = 0;
  bool accumulate = false;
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

// out = softmax(cap(scale * q k^T)) v in each head, where query i sees keys key_begin[i] to key_end[i] - 1.
// That range is never empty, and neither bound decreases as i grows. Causal masks, packed segments, windows
// and KV caches are all such ranges. Consecutive query heads share a KV head.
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
  float soft_cap = 0;     // as in ScaleBiasCap
  bool causal = true;     // if not, `segments` promises instead that each query sees its whole segment
  int64_t most_keys = 0;  // in one range, or 0 if that is not known; it only sizes the work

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
constexpr int64_t kMaxFusedRank = 32;

// For a layer's input x [n, in]: t = scale * x a^T.
struct LoraInput {
  Tensor a;     // act [r, in]
  Tensor down;  // act [n, r]
  float scale = 1;
};

// For a layer's input x [n, in]: grad_a += u^T x.
struct LoraInputGradient {
  Tensor grad_down;  // act [n, r]
  Tensor grad_a;     // f32 [r, in]
};

// For the gradient dy [n, out] of a layer's output: u = scale * dy b, and grad_b += dy^T t.
struct LoraOutputGradient {
  Tensor b;          // act [out, r]
  Tensor down;       // act [n, r]
  Tensor grad_down;  // like t
  Tensor grad_b;     // f32 [out, r]
  float scale = 1;
};

struct LoraBackward {
  Tensor grad_out;  // dy
  LoraOutputGradient lora;
};

enum class Activation { kSilu, kGelu, kGeluTanh };

// out = activation(gate) * up, all act [n, width].
struct SwiGlu {
  Tensor gate;
  Tensor up;
  Tensor out;
  LoraInput out_lora;
  Activation activation = Activation::kSilu;
};

// The three riders come together, with one rank, or not at all. SwiGlu's result is found again for its rider.
struct SwiGluBackward {
  Tensor gate;
  Tensor up;
  Tensor grad_out;
  Tensor grad_gate;  // may be `gate`
  Tensor grad_up;    // may be `up`
  LoraOutputGradient gate_lora;
  LoraOutputGradient up_lora;
  LoraInputGradient out_lora;
  Activation activation = Activation::kSilu;
};

// losses[i] = -log softmax(cap(logits[i]))[labels[i]]. With `gradient_scales`, row i of the logits is then
// replaced by the gradient of gradient_scales[i] * losses[i].
struct CrossEntropy {
  Tensor logits;           // act [n, vocabulary]
  Tensor labels;           // i32 [1, n]
  Tensor losses;           // f32 [1, n]
  Tensor gradient_scales;  // optional, f32 [1, n]
  float soft_cap = 0;      // as in ScaleBiasCap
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

// The ops from here to GroupNorm serve image models.

// norm(x) is x, or x / sqrt(mean(x^2) + epsilon), or the same of x - mean(x), row by row.
enum class Norm { kNone, kRms, kLayer };
// factor(s) is 1 + s, s or tanh(s).
enum class Factor { kOnePlus, kPlain, kTanh };

// out = (norm(x) * weight + bias) * factor(scale) + shift + addend. All but x and out are optional.
struct Modulate {
  Tensor x;       // act [n, width]
  Tensor weight;  // f32 [1, width]
  Tensor bias;    // like weight; not with a scale
  Tensor scale;   // act [1, width]
  Tensor shift;   // like scale
  Tensor addend;  // like x
  Tensor out;     // like x
  Norm norm = Norm::kNone;
  Factor factor = Factor::kOnePlus;
  float epsilon = 0;
};

// The gradients are optional, and each replaces what was there. Sums over rows are taken in a fixed order.
struct ModulateBackward {
  Modulate forward;   // with only its x, weight and scale, of which the last is required
  Tensor grad_out;    // like x
  Tensor grad_other;  // optional, like x: what x's other users contribute to grad_x
  Tensor grad_x;      // like x
  Tensor grad_scale;  // like scale
  Tensor grad_shift;  // like scale; only with grad_scale
};

// out = activation(sharpness * x) / sharpness, both act [n, width]. `out` may be `x`. CLIP's quick GELU is
// SiLU with a sharpness of 1.702.
struct Activate {
  Tensor x;
  Tensor out;
  Activation activation = Activation::kSilu;
  float sharpness = 1;
};

// For a sharpness of 1.
struct ActivateBackward {
  Tensor x;
  Tensor grad_out;
  Tensor grad_x;  // may be `x`
  Activation activation = Activation::kSilu;
};

// out = softmax(x + bias), row by row: for attention that Attention cannot do, with a bias or a wider head.
struct Softmax {
  Tensor x;     // f32 [n, keys]
  Tensor bias;  // optional, like x
  Tensor out;   // act [n, keys]
};

// Normalises each of `groups` equal runs of channels to mean 0 and variance 1 over all pixels, and then
// applies the weight, the bias and perhaps SiLU.
struct GroupNorm {
  Tensor x;       // act [pixels, channels]
  Tensor weight;  // f32 [1, channels]
  Tensor bias;    // like weight
  Tensor out;     // like x
  int64_t groups = 0;
  float epsilon = 0;
  bool silu = false;
};

// The ops from here on serve generation. On the CPU, a row's result never depends on the other rows.

// Up to three projections of one input, with the small steps around them, for at most
// Backend::max_projected_rows() rows. With h = x, or its RmsNorm as rounded to act, projection p gives
//   y[p] = h weights[p]^T + lora_scale * t[p] lora_b[p]^T,
// and y is these side by side, plus the bias. Then out = y + addend or, with a gate, activation(first half of
// y) * second half. A backend may round h further, to 8 bits in blocks of 32 or 256, for a quantised weight.
struct Project {
  Tensor x;                       // act [n, in]
  Tensor norm_weight;             // optional, f32 [1, in]
  std::array<Tensor, 3> weights;  // the first one or more: weight, act or quantised, each [out of p, in]
  Tensor lora_down;               // act [n, the sum of the ranks]: t[p] for each lora_b[p] that is given
  std::array<Tensor, 3> lora_b;   // each optional, act [out of p, rank], a multiple of kRowAlignment
  Tensor bias;                    // optional, f32 [1, the sum of the outs]
  Tensor addend;                  // optional, act like `out`; not with a gate
  Tensor out;                     // act or f32
  float epsilon = 0;
  float lora_scale = 1;
  std::optional<Activation> gate;  // with one weight, or two of the same shape
};

// Makes new tokens ready for attention over a cache. Heads of q and k go through HeadNorm, if there are
// weights for it, and then Rope in halves, if there is a table. q stays in place, and row i of k and v goes
// to row slots[i] of the cache. Tokens with the same slot, which is for padding, leave any values in it.
struct StoreKeys {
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
};

// As Attention, for few queries and many keys, with each query's range anywhere in the cache. What is
// launched depends on no range, so it can be replayed as they grow.
struct CachedAttention {
  Tensor q;
  Tensor keys;
  Tensor values;
  Tensor key_begin;
  Tensor key_end;
  Tensor out;
  int64_t head_size = 0;
  float scale = 1;
  float soft_cap = 0;
  int64_t most_keys = 0;  // as in Attention

  int64_t heads() const { return q.cols / head_size; }
  int64_t kv_heads() const { return keys.cols / head_size; }
};

// For each j, with z = logits[ids[j]]: z = (z > 0 ? z / divisors[j] : z * divisors[j]) + shifts[j].
struct LogitPenalty {
  Tensor logits;    // f32 [1, vocabulary]
  Tensor ids;       // i32 [1, m], all different
  Tensor divisors;  // f32 [1, m]
  Tensor shifts;    // f32 [1, m]
};

// The columns of Sample's settings.
enum SampleSetting { kTemperature, kTopK, kTopP, kMinP, kUniform, kSampleSettings = 8 };

// Chooses a token for each row, or -1 if a logit is not finite. Tokens are taken from the likeliest down, and
// by id among equals; a temperature of 0 takes the first. Otherwise a token weighs exp((logit - the largest)
// / temperature). The first top_k stay (0 for all), then the fewest that hold top_p of their weight, then
// those that weigh min_p or more. The choice is the one at which their running weight passes `uniform` of the
// total.
struct Sample {
  Tensor logits;    // f32 [n, vocabulary]
  Tensor settings;  // f32 [n, kSampleSettings]
  Tensor tokens;    // i32 [1, n]
};

using Op = std::variant<Copy, Clear, GatherRows, GatherRowsBackward, Matmul, RmsNorm, RmsNormBackward, Rope,
                        Attention, AttentionBackward, LoraBackward, SwiGlu, SwiGluBackward, CrossEntropy,
                        SumOfSquares, AdamW, HeadNorm, HeadNormBackward, ScaleBiasCap, Dropout, Project,
                        StoreKeys, CachedAttention, LogitPenalty, Sample, Modulate, ModulateBackward,
                        Activate, ActivateBackward, Softmax, GroupNorm>;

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
