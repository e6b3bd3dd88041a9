#include <array>
#include <cmath>

#include "backend/cpu/rows.h"

namespace temper::cpu {
namespace {

// MurmurHash3's finaliser.
constexpr uint32_t mix(uint32_t bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bU;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35U;
  return bits ^ bits >> 16;
}

}  // namespace

void run(const ops::ScaleBiasCap& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  for_each_span(context, op.x, [&](int64_t row, int64_t col, int64_t count) {
    float* const x = floats(op.x, row, col);
    if (op.scale != 1) kernels.scale(x, op.scale, count);
    if (op.bias) kernels.add(x, floats(op.bias, 0, col), x, count);
    if (op.soft_cap > 0) kernels.soft_cap(x, op.soft_cap, x, nullptr, count);
  });
}

void run(const ops::Dropout& op, Context& context) {
  const auto threshold = static_cast<uint64_t>(std::ceil(op.probability * 0x1p32));
  // Looked up, since a branch would be mispredicted.
  const std::array<float, 2> factors{0, 1 / (1 - op.probability)};
  for_each_row(context, op.x, [&](int64_t row) {
    const uint32_t key = mix(static_cast<uint32_t>(integers(op.keys)[row]) + mix(op.stream));
    const float* const x = floats(op.x, row);
    float* const out = floats(op.out, row);
    for (int64_t col = 0; col < op.x.cols; ++col) {
      const bool is_kept = mix(key + static_cast<uint32_t>(col)) >= threshold;
      out[col] = x[col] * factors[is_kept] + (op.accumulate ? out[col] : 0);
    }
  });
}

void run(const ops::Activate& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  for_each_row(context, op.x, [&](int64_t row) {
    kernels.activate(op.activation, op.sharpness, floats(op.x, row), floats(op.out, row), op.x.cols);
  });
}

void run(const ops::ActivateBackward& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  for_each_row(context, op.x, [&](int64_t row) {
    kernels.activate_backward(op.activation, floats(op.x, row), floats(op.grad_out, row),
                              floats(op.grad_x, row), op.x.cols);
  });
}

}  // namespace temper::cpu
