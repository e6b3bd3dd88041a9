// The delta rule, token by token: a sequence's results do not depend on how it is cut into passes.

#include <algorithm>
#include <array>
#include <cmath>

#include "backend/cpu/recurrent_kernels.h"
#include "backend/cpu/rows.h"

namespace temper::cpu {
namespace {

// Tokens that are normalised together. The backward pass keeps the state before each such block, and finds
// those within it again.
constexpr int64_t kDeltaBlock = 16;
constexpr int64_t kStepTokens = 128;  // whose convolution exists at one time

using HeadRow = std::array<float, ops::kMaxDeltaHeadSize>;

float l2_norm_factor(const float* head, int64_t size) {
  return 1 / std::sqrt(row_kernels().dot(head, head, size) + ops::kL2NormEpsilon);
}

float query_scale(const ops::DeltaHeads& heads) { return 1 / std::sqrt(static_cast<float>(heads.key_size)); }

// A block of tokens of one value head.
class DeltaBlock {
 public:
  DeltaBlock(const ops::DeltaRule& op, int64_t key_head, int64_t member)
      : head(op.heads.value_head(key_head, member)),
        q_col(key_head * op.heads.key_size),
        k_col(op.heads.key_width() + q_col),
        out_col(head * op.heads.value_size),
        v_col(2 * op.heads.key_width() + out_col),
        rate(std::exp(floats(op.gates.a_log)[head])),
        op_(op) {}

  void load(int64_t first_token) {
    tokens = {first_token, std::min(first_token + kDeltaBlock, op_.qkv.rows)};
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      Normed& normed = normed_[token - tokens.begin];
      normalise(floats(op_.qkv, token, q_col), query_scale(op_.heads), normed.q.data());
      normalise(floats(op_.qkv, token, k_col), 1, normed.k.data());
      normed.beta = logistic(*floats(op_.gates.b, token, head));
      const float x = step_before_softplus(token);
      normed.decay = std::exp(-rate * (std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x)))));
    }
  }

  float step_before_softplus(int64_t token) const {
    return *floats(op_.gates.a, token, head) + floats(op_.gates.dt_bias)[head];
  }
  bool restarts(int64_t token) const { return op_.positions && integers(op_.positions)[token] == 0; }

  // For the state's rows from `value` on.
  DeltaToken at(int64_t token, int64_t value) const {
    const Normed& normed = normed_[token - tokens.begin];
    return {normed.q.data(),
            normed.k.data(),
            floats(op_.qkv, token, v_col + value),
            std::min(kDeltaRows, op_.heads.value_size - value),
            op_.heads.key_size,
            normed.beta,
            normed.decay};
  }

  // As RecurrentKernels::advance. Where a sequence starts, it first clears `from`.
  void advance(int64_t token, int64_t value, float* from, float* to, float* out, float* errors) const {
    const DeltaToken step = at(token, value);
    if (restarts(token)) std::fill_n(from, step.rows * step.key_size, 0.0F);
    kernels_.advance(step, from, to, out, errors);
  }

  const int64_t head, q_col, k_col, out_col, v_col;
  const float rate;
  Range tokens;

 private:
  struct Normed {
    alignas(64) HeadRow q, k;
    float beta, decay;
  };

  void normalise(const float* from, float scale, float* to) const {
    const int64_t size = op_.heads.key_size;
    std::copy_n(from, size, to);
    row_kernels().scale(to, scale * l2_norm_factor(from, size), size);
  }

  const ops::DeltaRule& op_;
  const RecurrentKernels& kernels_ = recurrent_kernels();
  std::array<Normed, kDeltaBlock> normed_;
};

// The thread's scratch memory, from the start of a cache line.
float* aligned_scratch(Context& context, int thread) {
  float* const values = context.scratch[thread].values.data();
  const uintptr_t skipped = (0 - reinterpret_cast<uintptr_t>(values)) % 64 / sizeof(float);
  return values + skipped;
}

void reserve_aligned(Context& context, int64_t values) { reserve_on_each_thread(context, values + 16); }

// state_of(token, value head, thread) gives a head's state.
template <class StateOf>
void scan_heads(const ops::DeltaRule& op, Context& context, const StateOf& state_of) {
  const ops::DeltaHeads& heads = op.heads;
  context.pool.for_each(heads.value_heads, [&](int64_t task, int thread) {
    DeltaBlock block(op, task / heads.group(), task % heads.group());
    std::array<float, kDeltaRows> errors;
    for (int64_t first = 0; first < op.qkv.rows; first += kDeltaBlock) {
      block.load(first);
      for (int64_t value = 0; value < heads.value_size; value += kDeltaRows) {
        for (int64_t token = first; token < block.tokens.end; ++token) {
          float* const rows = state_of(token, block.head, thread) + value * heads.key_size;
          block.advance(token, value, rows, rows, floats(op.out, token, block.out_col + value),
                        errors.data());
        }
      }
    }
  });
}

void check_first_position(const char* name, const ops::DeltaRule& op) {
  if (op.positions && integers(op.positions)[0] != 0)
    fail("{}: positions[0] is {}, wanted 0", name, integers(op.positions)[0]);
}

// Adds the gradients that go through some rows of a head's state. Those of q and k are of the normalised
// heads.
void add_row_gradients(const ops::DeltaRuleBackward& op, DeltaBlock& block, int64_t value, float* scratch) {
  const int64_t size = kDeltaRows * op.forward.heads.key_size;
  const int64_t blocks = ceil_div(op.grad_out.rows, kDeltaBlock);
  float* const grad_state = scratch;
  float* const states = grad_state + size;  // before each token of a block, and after the last
  float* const checkpoints = states + (kDeltaBlock + 1) * size;
  std::array<float, kDeltaRows> unused;
  std::array<std::array<float, kDeltaRows>, kDeltaBlock> errors;

  std::fill_n(checkpoints, size, 0.0F);
  for (int64_t i = 1; i < blocks; ++i) {
    float* const state = checkpoints + i * size;
    std::copy_n(state - size, size, state);
    block.load((i - 1) * kDeltaBlock);
    for (int64_t token = block.tokens.begin; token < block.tokens.end; ++token)
      block.advance(token, value, state, state, unused.data(), errors[0].data());
  }

  std::fill_n(grad_state, size, 0.0F);
  for (int64_t first = (blocks - 1) * kDeltaBlock; first >= 0; first -= kDeltaBlock) {
    block.load(first);
    std::copy_n(checkpoints + first / kDeltaBlock * size, size, states);
    for (int64_t i = 0; i < block.tokens.size(); ++i)
      block.advance(first + i, value, states + i * size, states + (i + 1) * size, unused.data(),
                    errors[i].data());
    for (int64_t i = block.tokens.size() - 1; i >= 0; --i) {
      const int64_t token = first + i;
      const DeltaToken step = block.at(token, value);
      DeltaTokenGradients grads{floats(op.grad_qkv, token, block.q_col),
                                floats(op.grad_qkv, token, block.k_col),
                                floats(op.grad_qkv, token, block.v_col + value)};
      recurrent_kernels().retreat(step, states + i * size, errors[i].data(),
                                  floats(op.grad_out, token, block.out_col + value), grad_state, grads);
      if (block.restarts(token)) std::fill_n(grad_state, size, 0.0F);
      *floats(op.grad_b, token, block.head) +=
          grads.beta * step.beta * logistic(-*floats(op.forward.gates.b, token, block.head));
      *floats(op.grad_a, token, block.head) -=
          grads.decay * step.decay * block.rate * logistic(block.step_before_softplus(token));
    }
  }
}

// From the gradient of scale * head / |head| to the head's, in place.
void l2_norm_backward(const float* head, float scale, float* grad, int64_t size) {
  const float factor = l2_norm_factor(head, size);
  const float along = row_kernels().dot(head, grad, size) * factor * factor;
  for (int64_t i = 0; i < size; ++i) grad[i] = scale * factor * (grad[i] - along * head[i]);
}

template <class Visit>
void for_each_normed_head(Context& context, const ops::GatedNorm& op, const Visit& visit) {
  for_each_row(context, op.x, [&](int64_t row) {
    for (int64_t col = 0; col < op.x.cols; col += op.weight.cols) {
      HeadRow normed;
      row_kernels().rms_norm(floats(op.x, row, col), floats(op.weight), op.epsilon, normed.data(),
                             op.weight.cols);
      visit(normed.data(), [&](const Tensor& tensor) { return floats(tensor, row, col); });
    }
  });
}

}  // namespace

void reserve_for(const ops::DeltaRule& op, Context& context) {
  reserve_aligned(context, op.heads.value_size * op.heads.key_size);
}

void run(const ops::DeltaRule& op, Context& context) {
  check_first_position("delta_rule", op);
  const int64_t size = op.heads.value_size * op.heads.key_size;
  scan_heads(op, context, [&](int64_t /*token*/, int64_t head, int thread) {
    return op.state ? floats(op.state, 0, head * size) : aligned_scratch(context, thread);
  });
}

void reserve_for(const ops::DeltaRuleBackward& op, Context& context) {
  const int64_t states = 2 + kDeltaBlock + ceil_div(op.grad_out.rows, kDeltaBlock);
  reserve_aligned(context, states * kDeltaRows * op.forward.heads.key_size);
}

void run(const ops::DeltaRuleBackward& op, Context& context) {
  check_first_position("delta_rule_backward", op.forward);
  const ops::DeltaHeads& heads = op.forward.heads;
  for (const Tensor& sums : {op.grad_qkv.slice_cols(0, 2 * heads.key_width()), op.grad_b, op.grad_a})
    run(ops::Clear{sums}, context);
  context.pool.for_each(heads.key_heads, [&](int64_t key_head, int thread) {
    for (int64_t member = 0; member < heads.group(); ++member) {
      DeltaBlock block(op.forward, key_head, member);
      for (int64_t value = 0; value < heads.value_size; value += kDeltaRows)
        add_row_gradients(op, block, value, aligned_scratch(context, thread));
    }
    const int64_t q_col = key_head * heads.key_size;
    for (int64_t token = 0; token < op.grad_out.rows; ++token) {
      for (const auto& [col, scale] :
           {std::pair{q_col, query_scale(heads)}, {heads.key_width() + q_col, 1.0F}})
        l2_norm_backward(floats(op.forward.qkv, token, col), scale, floats(op.grad_qkv, token, col),
                         heads.key_size);
    }
  });
}

void run(const ops::GatedNorm& op, Context& context) {
  for_each_normed_head(context, op, [&](const float* normed, const auto& head_of) {
    row_kernels().swiglu(ops::Activation::kSilu, head_of(op.gate), normed, head_of(op.out), op.weight.cols);
  });
}

void run(const ops::GatedNormBackward& op, Context& context) {
  const ops::GatedNorm& forward = op.forward;
  const int64_t size = forward.weight.cols;
  for_each_normed_head(context, forward, [&](float* normed, const auto& head_of) {
    row_kernels().swiglu_backward(ops::Activation::kSilu, head_of(forward.gate), normed, head_of(op.grad_out),
                                  head_of(op.grad_gate), normed, nullptr, size);
    row_kernels().rms_norm_backward(head_of(forward.x), floats(forward.weight), normed, forward.epsilon,
                                    head_of(op.grad_x), size);
  });
}

void reserve_for(const ops::DeltaNetStep& op, Context& context) {
  context.chunk.reserve(std::min(kStepTokens, op.out.rows) * op.heads.qkv_width());
}

void run(const ops::DeltaNetStep& op, Context& context) {
  const std::shared_ptr<void> memory(std::shared_ptr<void>(), context.chunk.data());
  const int64_t size = op.heads.value_size * op.heads.key_size;
  for (int64_t first = 0; first < op.out.rows; first += kStepTokens) {
    const int64_t count = std::min(kStepTokens, op.out.rows - first);
    const auto part = [&](const Tensor& tensor) { return tensor.slice_rows(first, count); };
    ops::CausalConv conv = op.conv;
    conv.x = part(conv.x);
    conv.positions = conv.positions.slice_cols(first, count);
    conv.rows = conv.rows.slice_cols(first, count);
    conv.out = {memory, 0, DType::kF32, count, conv.x.cols, conv.x.cols};
    run(conv, context);

    const ops::DeltaRule rule{.qkv = conv.out,
                              .gates = {part(op.gates.b), part(op.gates.a), op.gates.a_log, op.gates.dt_bias},
                              .positions = conv.positions,
                              .out = part(op.out),
                              .heads = op.heads};
    scan_heads(rule, context, [&](int64_t token, int64_t head, int /*thread*/) {
      return floats(op.state, integers(conv.rows)[token], head * size);
    });
    run(ops::GatedNorm{rule.out, part(op.z), op.norm_weight, rule.out, op.epsilon}, context);
  }
}

}  // namespace temper::cpu
