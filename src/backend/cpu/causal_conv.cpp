#include <algorithm>
#include <array>

#include "backend/cpu/recurrent_kernels.h"
#include "backend/cpu/rows.h"

namespace temper::cpu {
namespace {

constexpr int64_t kConvChannels = 256;  // of a task, which goes through all the tokens
using ConvRow = std::array<float, kConvChannels>;

// A row for each tap, of which [d] belongs to the token d before the present one.
class ConvWindow : NonCopyable {
 public:
  ConvWindow(int64_t taps, int64_t count) : taps_(taps), count_(count) {
    for (size_t d = 0; d < rows_.size(); ++d) order_[d] = rows_[d].data();
    clear();
  }

  float* operator[](int64_t d) const { return order_[d]; }
  const float* const* rows() const { return order_.data(); }

  void clear() {
    for (int64_t d = 0; d < taps_; ++d) std::fill_n(order_[d], count_, 0.0F);
  }
  // Moves on by a token, whose row is then to be written.
  void shift() { std::rotate(order_.begin(), order_.begin() + taps_ - 1, order_.begin() + taps_); }

 private:
  int64_t taps_, count_;
  alignas(64) std::array<ConvRow, ops::kMaxConvTaps> rows_;
  std::array<float*, ops::kMaxConvTaps> order_;
};

// Some channels of the convolution, before its activation or its last gate.
struct ConvChannels {
  ConvChannels(const ops::CausalConv& op, int64_t task)
      : op(op),
        first(task * kConvChannels),
        count(std::min(kConvChannels, op.x.cols - first)),
        taps(op.taps()),
        weights(taps, count),
        inputs(taps, count) {
    const float* const stored = floats(op.weight, 0, first * taps);
    for (int64_t d = 0; d < taps; ++d) {
      float* const row = weights[d];
      for (int64_t i = 0; i < count; ++i) row[i] = stored[(i + 1) * taps - 1 - d];
    }
  }

  float* at(const Tensor& tensor, int64_t row) const { return floats(tensor, row, first); }

  void convolve(int64_t token, float* sum) {
    if (integers(op.positions)[token] == 0) inputs.clear();
    inputs.shift();
    if (op.in_gate) {
      row_kernels().multiply(at(op.x, token), at(op.in_gate, token), inputs[0], count);
    } else {
      std::copy_n(at(op.x, token), count, inputs[0]);
    }
    recurrent_kernels().sum_products(op.bias ? at(op.bias, 0) : nullptr, weights.rows(), inputs.rows(), taps,
                                     sum, count);
  }

  const ops::CausalConv& op;
  const int64_t first, count, taps;
  ConvWindow weights, inputs;
};

}  // namespace

void run(const ops::CausalConv& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  const int32_t* const rows =
      op.state ? checked_indices("causal_conv: rows", op.rows, op.state.rows) : nullptr;
  context.pool.for_each(ceil_div(op.x.cols, kConvChannels), [&](int64_t task, int) {
    ConvChannels conv(op, task);
    for (int64_t token = 0; token < op.x.rows; ++token) {
      const auto kept = [&](int64_t d) { return conv.at(op.state, rows[token]) + d * op.x.cols; };
      if (rows != nullptr && (token == 0 || rows[token - 1] != rows[token])) {
        for (int64_t d = 0; d < conv.taps - 1; ++d) std::copy_n(kept(d), conv.count, conv.inputs[d]);
      }
      float* const out = conv.at(op.out, token);
      conv.convolve(token, out);
      if (op.out_gate) {
        kernels.multiply(out, conv.at(op.out_gate, token), out, conv.count);
      } else {
        kernels.activate(ops::Activation::kSilu, 1, out, out, conv.count);
      }
      if (rows != nullptr && (token + 1 == op.x.rows || rows[token + 1] != rows[token])) {
        for (int64_t d = 0; d < conv.taps - 1; ++d) std::copy_n(conv.inputs[d], conv.count, kept(d));
      }
    }
  });
}

// grad_x first takes the gradient of the convolution's sums, and then in place that of its inputs.
void run(const ops::CausalConvBackward& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  const ops::CausalConv& forward = op.forward;
  const int32_t* const positions = integers(forward.positions);
  context.pool.for_each(ceil_div(forward.x.cols, kConvChannels), [&](int64_t task, int) {
    ConvChannels conv(forward, task);
    const auto multiply = [&](const Tensor& a, const Tensor& b, const Tensor& out, int64_t token) {
      kernels.multiply(conv.at(a, token), conv.at(b, token), conv.at(out, token), conv.count);
    };
    for (int64_t token = 0; token < forward.x.rows; ++token) {
      float* const sum = conv.at(op.grad_x, token);
      conv.convolve(token, sum);
      if (forward.out_gate) {
        multiply(op.grad_out, op.grad_x, op.grad_out_gate, token);
        multiply(op.grad_out, forward.out_gate, op.grad_x, token);
      } else {
        kernels.activate_backward(ops::Activation::kSilu, sum, conv.at(op.grad_out, token), sum, conv.count);
      }
    }
    for (int64_t token = 0; token < forward.x.rows; ++token) {
      std::array<const float*, ops::kMaxConvTaps> later{};
      int64_t reach = 0;
      for (; reach < std::min(conv.taps, forward.x.rows - token) && positions[token + reach] >= reach;
           ++reach)
        later[reach] = conv.at(op.grad_x, token + reach);
      recurrent_kernels().sum_products(nullptr, conv.weights.rows(), later.data(), reach,
                                       conv.at(op.grad_x, token), conv.count);
      if (!forward.in_gate) continue;
      multiply(op.grad_x, forward.x, op.grad_in_gate, token);
      multiply(op.grad_x, forward.in_gate, op.grad_x, token);
    }
  });
}

}  // namespace temper::cpu
