#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "backend/cpu/rows.h"
#include "quant/moment_code.h"

namespace temper::cpu {
namespace {

// One block of an 8-bit moment, in f32 while it is updated.
class MomentBlock {
 public:
  // `moment` is 0 for the first and 1 for the second.
  MomentBlock(const ops::AdamW& op, int moment, int64_t first, int64_t count)
      : code_(moment_code(moment == 0)),
        codes_(reinterpret_cast<uint8_t*>(Matrix::of(moment == 0 ? op.first_moment : op.second_moment).data) +
               first),
        scale_(floats(op.moment_scales, moment, first / ops::kMomentBlock)),
        count_(count) {
    for (int64_t i = 0; i < count; ++i) values_[i] = code_.values[codes_[i]] * *scale_;
  }

  float* values() { return values_.data(); }

  void store() {
    float largest = 0;
    for (int64_t i = 0; i < count_; ++i) largest = std::max(largest, std::abs(values_[i]));
    *scale_ = largest;
    for (int64_t i = 0; largest > 0 && i < count_; ++i) values_[i] /= largest;
    code_.encode(values_.data(), codes_, count_);
  }

 private:
  const MomentCode& code_;
  uint8_t* codes_;
  float* scale_;
  int64_t count_;
  std::array<float, ops::kMomentBlock> values_;
};

void update_with_coded_moments(const ops::AdamW& op, const AdamWStep& step, Range span) {
  static_assert(kTaskElements % ops::kMomentBlock == 0);
  for (int64_t at = span.begin; at < span.end; at += ops::kMomentBlock) {
    const int64_t count = std::min(ops::kMomentBlock, span.end - at);
    MomentBlock first(op, 0, at, count), second(op, 1, at, count);
    row_kernels().adamw(step, floats(op.grads, 0, at), first.values(), second.values(),
                        floats(op.values, 0, at), count);
    first.store();
    second.store();
  }
}

}  // namespace

void run(const ops::SumOfSquares& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  const float* const x = floats(op.x);
  std::array<double, 64> sums{};
  const int64_t step = round_up(ceil_div(op.x.cols, sums.size()), kTaskElements);
  context.pool.for_each(ceil_div(op.x.cols, step), [&](int64_t index, int) {
    sums[index] = long_sum({index * step, std::min(op.x.cols, (index + 1) * step)},
                           [&](int64_t at, int64_t count) { return kernels.dot(x + at, x + at, count); });
  });
  *floats(op.out) = static_cast<float>(std::accumulate(sums.begin(), sums.end(), 0.0));
}

void run(const ops::AdamW& op, Context& context) {
  const double norm = std::sqrt(double{*floats(op.norm_squared)});
  if (!std::isfinite(norm)) return run(ops::Clear{op.grads}, context);
  constexpr double kClipEpsilon = 1e-6;  // PyTorch's
  const AdamWStep step{
      .clip = op.max_norm > 0 ? static_cast<float>(std::min(1.0, op.max_norm / (norm + kClipEpsilon))) : 1,
      .beta1 = op.beta1,
      .beta2 = op.beta2,
      .epsilon = op.epsilon,
      .decay = 1 - op.learning_rate * op.weight_decay,
      .step_size = static_cast<float>(op.learning_rate / (1 - std::pow(op.beta1, op.step))),
      .root_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(op.beta2, op.step)))};
  const RowKernels& kernels = row_kernels();
  for_each_span(context, op.values, [&](int64_t, int64_t col, int64_t count) {
    const auto at = [&](const Tensor& tensor) { return floats(tensor, 0, col); };
    if (op.moment_scales) {
      update_with_coded_moments(op, step, {col, col + count});
    } else {
      kernels.adamw(step, at(op.grads), at(op.first_moment), at(op.second_moment), at(op.values), count);
    }
    std::fill_n(at(op.grads), count, 0.0F);
    if (op.working) std::copy_n(at(op.values), count, at(op.working));
  });
}

}  // namespace temper::cpu
