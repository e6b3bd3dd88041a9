#include "backend/check/image_cases.h"

#include <limits>

namespace temper::cases {
namespace {

// Near the end of the range in which bf16 holds every whole number.
constexpr float kFarFromZero = 250;
constexpr float kNormEpsilon = 0.01F;

// As spiked_input, with a mean.
Tensor modulated_input(CaseTensors& t, int64_t rows, int64_t cols, ops::Norm norm) {
  return t.filled(t.act(), rows, cols, [&](int64_t row, int64_t col) {
    if (row == 0 && rows > 1 && norm == ops::Norm::kLayer) return kFarFromZero + t.random().symmetric(0.7F);
    const bool is_spike = col == (row % 2 == 0 ? cols - 1 : 0);
    return 0.5F + (is_spike ? std::sqrt(static_cast<float>(cols)) / 4 : t.random().symmetric(1));
  });
}

}  // namespace

ops::Op ModulateCase::make(CaseTensors& t) const {
  return ops::Modulate{.x = modulated_input(t, rows, cols, norm),
                       .weight = weight ? t.input(kF32, 1, cols, 2) : Tensor(),
                       .bias = bias ? t.input(kF32, 1, cols) : Tensor(),
                       .scale = factor ? t.input(t.act(), 1, cols, 2) : Tensor(),
                       .shift = shift ? t.input(t.act(), 1, cols) : Tensor(),
                       .addend = addend ? t.input(t.act(), rows, cols) : Tensor(),
                       .out = t.output(t.act(), rows, cols),
                       .norm = norm,
                       .factor = factor.value_or(ops::Factor::kTanh),
                       .epsilon = kNormEpsilon};
}

ops::Op ModulateBackwardCase::make(CaseTensors& t) const {
  const ops::Modulate forward{.x = modulated_input(t, rows, cols, norm),
                              .weight = weight ? t.input(kF32, 1, cols, 2) : Tensor(),
                              .scale = t.input(t.act(), 1, cols, 2),
                              .norm = norm,
                              .factor = factor,
                              .epsilon = kNormEpsilon};
  return ops::ModulateBackward{
      .forward = forward,
      .grad_out =
          t.filled(t.act(), rows, cols, [&](int64_t, int64_t) { return 0.25F + t.random().symmetric(1); }),
      .grad_other = grad_other ? t.input(t.act(), rows, cols) : Tensor(),
      .grad_x = grad_x ? t.output(t.act(), rows, cols) : Tensor(),
      .grad_scale = grad_scale ? t.output(t.act(), 1, cols) : Tensor(),
      .grad_shift = grad_shift ? t.output(t.act(), 1, cols) : Tensor()};
}

ops::Op ActivateCase::make(CaseTensors& t) const {
  const Tensor x = t.input(t.act(), rows, cols, bound);
  const Tensor result = in_place ? x : t.output(t.act(), rows, cols);
  if (backward) return ops::ActivateBackward{x, t.input(t.act(), rows, cols), result, activation};
  return ops::Activate{x, result, activation, sharpness};
}

ops::Op SoftmaxCase::make(CaseTensors& t) const {
  // A key at one end holds much of the weight.
  const Tensor x = t.filled(kF32, rows, keys, [&](int64_t row, int64_t col) {
    const bool is_spike = col == (row % 2 == 0 ? keys - 1 : 0);
    return (row % 3 == 1 ? -120.0F : 120.0F) +
           (is_spike ? std::log(static_cast<float>(keys)) : t.random().symmetric(4));
  });
  const auto bias_at = [&](int64_t row, int64_t col) {
    const bool is_masked = row % 4 == 0 && col < keys / 2;
    return is_masked ? -std::numeric_limits<float>::infinity() : t.random().symmetric(2);
  };
  return ops::Softmax{x, bias ? t.filled(kF32, rows, keys, bias_at) : Tensor(),
                      t.output(t.act(), rows, keys)};
}

ops::Op GroupNormCase::make(CaseTensors& t) const {
  const int64_t size = channels / groups;
  const Tensor x = t.filled(t.act(), pixels, channels, [&](int64_t pixel, int64_t channel) {
    const int64_t group = channel / size;
    if (group == 0 && groups > 1) return kFarFromZero + t.random().symmetric(0.7F);
    const bool is_spike = pixel == (group % 2 == 0 ? pixels - 1 : 0);
    const float value = is_spike ? std::sqrt(static_cast<float>(pixels)) / 2 : t.random().symmetric(1);
    return std::ldexp(value + static_cast<float>(channel % 3), -static_cast<int>(group % 4));
  });
  return ops::GroupNorm{.x = x,
                        .weight = t.input(kF32, 1, channels, 2),
                        .bias = t.input(kF32, 1, channels),
                        .out = t.output(t.act(), pixels, channels),
                        .groups = groups,
                        .epsilon = kNormEpsilon,
                        .silu = silu};
}

}  // namespace temper::cases
