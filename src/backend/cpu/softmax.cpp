#include <array>
#include <cmath>

#include "backend/cpu/rows.h"

namespace temper::cpu {
namespace {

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

}  // namespace

void run(const ops::Softmax& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  const int64_t keys = op.x.cols;
  for_each_row(context, op.x, [&](int64_t row) {
    float* const out = floats(op.out, row);
    if (op.bias) kernels.add(floats(op.x, row), floats(op.bias, row), out, keys);
    const float* const scores = op.bias ? out : floats(op.x, row);
    kernels.scale(out, 1 / kernels.exp(scores, kernels.max(scores, keys), out, keys), keys);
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

}  // namespace temper::cpu
