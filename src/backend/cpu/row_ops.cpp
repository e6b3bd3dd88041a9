#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/cpu/cpu_ops.h"
#include "backend/cpu/decode.h"
#include "backend/cpu/row_kernels.h"
#include "backend/cpu/rows.h"
#include "base/integers.h"
#include "quant/moment_code.h"

// The ops that work a row at a time.
namespace temper::cpu {
namespace {

// Long sums add this many terms in f32, and those sums in f64.
constexpr int64_t kSumLength = 1024;

template <class PartialSum>
double long_sum(Range range, const PartialSum& partial_sum) {
  double sum = 0;
  for (int64_t at = range.begin; at < range.end; at += kSumLength)
    sum += partial_sum(at, std::min(kSumLength, range.end - at));
  return sum;
}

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

// The gradient needs the cap's slope beside each probability, so the logits are capped a part at a time.
void capped_cross_entropy(const ops::CrossEntropy& op, int64_t row, int64_t label) {
  const RowKernels& kernels = row_kernels();
  const int64_t vocabulary = op.logits.cols;
  float* const logits = floats(op.logits, row);
  std::array<float, 2> ends{kernels.max(logits, vocabulary), logits[label]}, end_slopes;
  kernels.soft_cap(ends.data(), op.soft_cap, ends.data(), end_slopes.data(), ends.size());
  const float maximum = ends[0];
  float label_term = 0;
  std::array<float, kSumLength> terms, slopes;
  const double sum = long_sum({0, vocabulary}, [&](int64_t at, int64_t count) {
    kernels.soft_cap(logits + at, op.soft_cap, terms.data(), slopes.data(), count);
    const float part = kernels.exp(terms.data(), maximum, terms.data(), count);
    if (label >= at && label < at + count) label_term = terms[label - at];
    if (op.gradient_scales) kernels.multiply(terms.data(), slopes.data(), logits + at, count);
    return part;
  });
  *floats(op.losses, 0, row) = static_cast<float>(double{maximum} - ends[1] + std::log(sum));
  if (!op.gradient_scales) return;
  const float gradient_scale = *floats(op.gradient_scales, 0, row);
  kernels.scale(logits, static_cast<float>(gradient_scale / sum), vocabulary);
  logits[label] = static_cast<float>(gradient_scale * (label_term / sum - 1) * end_slopes[1]);
}

// MurmurHash3's finaliser.
constexpr uint32_t mix(uint32_t bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bU;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35U;
  return bits ^ bits >> 16;
}

}  // namespace

void run(const ops::Copy& op, Context& context) {
  if (is_quantized(op.from.type)) {
    return for_each_span(context, op.to, [&](int64_t row, int64_t col, int64_t count) {
      decode(Matrix::of(op.from).slice(row, col, 1, count), floats(op.to, row, col));
    });
  }
  const RowKernels& kernels = row_kernels();
  for_each_span(context, op.to, [&](int64_t row, int64_t col, int64_t count) {
    const float* const from = floats(op.from, row, col);
    float* const to = floats(op.to, row, col);
    if (op.accumulate) {
      kernels.add(from, to, to, count);
    } else {
      std::copy_n(from, count, to);
    }
  });
}

void run(const ops::Clear& op, Context& context) {
  for_each_span(context, op.out, [&](int64_t row, int64_t col, int64_t count) {
    std::fill_n(floats(op.out, row, col), count, 0.0F);
  });
}

void run(const ops::GatherRows& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  const int32_t* const index = checked_indices("gather_rows: index", op.index, op.table.rows);
  const Matrix table = Matrix::of(op.table);
  for_each_row(context, op.out, [&](int64_t row) {
    if (is_quantized(table.type)) {
      decode(table.slice_rows(index[row], 1), floats(op.out, row));
    } else {
      kernels.widen(table.type, table.address(index[row]), floats(op.out, row), table.cols);
    }
  });
}

void run(const ops::GatherRowsBackward& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  const int32_t* const index = checked_indices("gather_rows_backward: index", op.index, op.grad_table.rows);
  // Each row of the table belongs to one task, which adds to it in order.
  const int tasks = context.pool.size();
  context.pool.for_each(tasks, [&](int64_t task, int) {
    for (int64_t row = 0; row < op.grad_out.rows; ++row) {
      if (index[row] % tasks != task) continue;
      float* const sum = floats(op.grad_table, index[row]);
      kernels.add(floats(op.grad_out, row), sum, sum, op.grad_out.cols);
    }
  });
}

void run(const ops::RmsNorm& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  for_each_row(context, op.x, [&](int64_t row) {
    if (op.residual) kernels.add(floats(op.x, row), floats(op.residual, row), floats(op.sum, row), op.x.cols);
    kernels.rms_norm(floats(op.residual ? op.sum : op.x, row), floats(op.weight), op.epsilon,
                     floats(op.out, row), op.x.cols);
  });
}

void run(const ops::RmsNormBackward& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  for_each_row(context, op.sum, [&](int64_t row) {
    float* const grad_x = floats(op.grad_x, row);
    kernels.rms_norm_backward(floats(op.sum, row), floats(op.weight), floats(op.grad_out, row), op.epsilon,
                              grad_x, op.sum.cols);
    if (op.grad_sum) kernels.add(floats(op.grad_sum, row), grad_x, grad_x, op.sum.cols);
  });
}

void run(const ops::HeadNorm& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  const int64_t size = op.weight.cols;
  for_each_row(context, op.x, [&](int64_t row) {
    for (int64_t col = 0; col < op.x.cols; col += size)
      kernels.rms_norm(floats(op.x, row, col), floats(op.weight), op.epsilon, floats(op.out, row, col), size);
  });
}

void run(const ops::HeadNormBackward& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  const int64_t size = op.weight.cols;
  for_each_row(context, op.x, [&](int64_t row) {
    for (int64_t col = 0; col < op.x.cols; col += size) {
      kernels.rms_norm_backward(floats(op.x, row, col), floats(op.weight), floats(op.grad_out, row, col),
                                op.epsilon, floats(op.grad_x, row, col), size);
    }
  });
}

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
  const std::array<float, 2> factors{
      0, 1 / (1 - op.probability)};  // looked up, as a branch would be mispredicted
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

void run(const ops::Rope& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  const int32_t* const positions = checked_indices("rope: positions", op.positions, op.table.rows);
  for_each_row(context, op.x,
               [&](int64_t row) { kernels.rope(op, floats(op.table, positions[row]), floats(op.x, row)); });
}

void run(const ops::SwiGlu& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  for_each_row(context, op.out, [&](int64_t row) {
    kernels.swiglu(op.activation, floats(op.gate, row), floats(op.up, row), floats(op.out, row), op.out.cols);
  });
  if (op.out_lora.a) run_lora(op.out_lora, op.out, context);
}

void run(const ops::SwiGluBackward& op, Context& context) {
  if (op.out_lora.grad_down) return run_with_loras(op, context);
  const RowKernels& kernels = row_kernels();
  for_each_row(context, op.gate, [&](int64_t row) {
    kernels.swiglu_backward(op.activation, floats(op.gate, row), floats(op.up, row), floats(op.grad_out, row),
                            floats(op.grad_gate, row), floats(op.grad_up, row), nullptr, op.gate.cols);
  });
}

void run(const ops::CrossEntropy& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  const int64_t vocabulary = op.logits.cols;
  const int32_t* const labels = checked_indices("cross_entropy: labels", op.labels, vocabulary);
  for_each_row(context, op.logits, [&](int64_t row) {
    if (op.soft_cap > 0) return capped_cross_entropy(op, row, labels[row]);
    float* const logits = floats(op.logits, row);
    const float maximum = kernels.max(logits, vocabulary);
    const double margin = double{maximum} - logits[labels[row]];
    const double sum = long_sum({0, vocabulary}, [&](int64_t at, int64_t count) {
      return kernels.exp(logits + at, maximum, op.gradient_scales ? logits + at : nullptr, count);
    });
    *floats(op.losses, 0, row) = static_cast<float>(margin + std::log(sum));
    if (!op.gradient_scales) return;
    const float gradient_scale = *floats(op.gradient_scales, 0, row);
    const double label_probability = logits[labels[row]] / sum;
    kernels.scale(logits, static_cast<float>(gradient_scale / sum), vocabulary);
    logits[labels[row]] = static_cast<float>(gradient_scale * (label_probability - 1));
  });
}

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
