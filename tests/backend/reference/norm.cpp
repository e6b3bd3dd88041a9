#include "backend/reference/loops.h"

namespace temper::reference {
namespace {

// norm(x) = (x - mean) / root
struct Statistics {
  double mean = 0;
  double root = 1;
};

// Of all of x.
Statistics statistics_of(const Tensor& x, ops::Norm norm, double epsilon) {
  if (norm == ops::Norm::kNone) return {};
  const int64_t count = x.rows * x.cols;
  const auto value = [&](int64_t i) { return get(x, i / x.cols, i % x.cols); };
  const double mean = norm == ops::Norm::kLayer ? sum(count, value) / count : 0;
  return {mean,
          std::sqrt(sum(count, [&](int64_t i) { return std::pow(value(i) - mean, 2); }) / count + epsilon)};
}

double scale_factor(const ops::Modulate& op, int64_t c) {
  if (!op.scale) return 1;
  const double scale = get(op.scale, 0, c);
  if (op.factor == ops::Factor::kTanh) return std::tanh(scale);
  return op.factor == ops::Factor::kOnePlus ? 1 + scale : scale;
}

}  // namespace

void run_op(const ops::RmsNorm& op) {
  for (int64_t r = 0; op.residual && r < op.x.rows; ++r) {
    const auto& [weight, epsilon] = op.branch_norm;
    const double root = rms(op.x, r, epsilon);
    for (int64_t c = 0; c < op.x.cols; ++c) {
      const double branch = get(op.x, r, c) * (weight ? get(weight, 0, c) / root : 1);
      set(op.sum, r, c, op.sum_scale * (branch + get(op.residual, r, c)));
    }
  }
  const Tensor& s = op.residual ? op.sum : op.x;
  for (int64_t r = 0; r < s.rows; ++r) {
    const double root = rms(s, r, op.epsilon);
    for (int64_t c = 0; c < s.cols; ++c)
      set(op.out, r, c, get(s, r, c) / root * get(op.weight, 0, c) + (op.addend ? get(op.addend, r, c) : 0));
  }
  run_op(op.rounding());
}

void run_op(const ops::RmsNormBackward& op) {
  const int64_t width = op.sum.cols;
  for (int64_t r = 0; r < op.sum.rows; ++r) {
    const double root = rms(op.sum, r, op.epsilon);
    const auto grad_normed = [&](int64_t c) { return get(op.grad_out, r, c) * get(op.weight, 0, c); };
    const double grad_root =
        sum(width, [&](int64_t c) { return -grad_normed(c) * get(op.sum, r, c) / (root * root); });
    for (int64_t c = 0; c < width; ++c) {
      const double others = op.grad_sum ? get(op.grad_sum, r, c) : 0;
      set(op.grad_x, r, c,
          op.sum_scale * (grad_normed(c) / root + grad_root * get(op.sum, r, c) / (width * root) + others));
    }
  }
  if (op.branch)
    run_op(ops::RmsNormBackward{
        op.branch, op.branch_norm.weight, op.grad_x, {}, op.grad_branch, op.branch_norm.epsilon});
  run_op(op.rounding());
}

void run_op(const ops::GroupNorm& op) {
  const int64_t size = op.x.cols / op.groups;
  for (int64_t first = 0; first < op.x.cols; first += size) {
    const Statistics of_group = statistics_of(op.x.slice_cols(first, size), ops::Norm::kLayer, op.epsilon);
    assign(op.out.slice_cols(first, size), [&](int64_t r, int64_t c) {
      const double normed = (get(op.x, r, first + c) - of_group.mean) / of_group.root;
      const double affine = normed * get(op.weight, 0, first + c) + get(op.bias, 0, first + c);
      return op.silu ? affine * gate_factor(ops::Activation::kSilu, affine) : affine;
    });
  }
}

void run_op(const ops::Modulate& op) {
  for (int64_t r = 0; r < op.x.rows; ++r) {
    const auto [mean, root] = statistics_of(op.x.slice_rows(r, 1), op.norm, op.epsilon);
    for (int64_t c = 0; c < op.x.cols; ++c) {
      const double affine =
          (get(op.x, r, c) - mean) / root * get_or(op.weight, 0, c, 1) + get_or(op.bias, 0, c, 0);
      set(op.out, r, c,
          affine * scale_factor(op, c) + get_or(op.shift, 0, c, 0) + get_or(op.addend, r, c, 0));
    }
  }
}

void run_op(const ops::ModulateBackward& op) {
  const ops::Modulate& forward = op.forward;
  const int64_t width = forward.x.cols;
  std::vector<double> grad_factor(width);
  for (int64_t r = 0; r < forward.x.rows; ++r) {
    const Statistics of_row = statistics_of(forward.x.slice_rows(r, 1), forward.norm, forward.epsilon);
    const double root = of_row.root;
    const auto centred = [&](int64_t c) { return get(forward.x, r, c) - of_row.mean; };
    const auto weighted = [&](int64_t c) { return get(op.grad_out, r, c) * get_or(forward.weight, 0, c, 1); };
    const auto grad_normed = [&](int64_t c) { return weighted(c) * scale_factor(forward, c); };
    for (int64_t c = 0; c < width; ++c) grad_factor[c] += weighted(c) * centred(c) / root;

    const double grad_root = forward.norm == ops::Norm::kNone ? 0 : sum(width, [&](int64_t c) {
      return -grad_normed(c) * centred(c) / (root * root);
    });
    const auto grad_centred = [&](int64_t c) {
      return grad_normed(c) / root + grad_root * centred(c) / (width * root);
    };
    const double grad_mean = forward.norm == ops::Norm::kLayer ? -sum(width, grad_centred) : 0;
    for (int64_t c = 0; op.grad_x && c < width; ++c)
      set(op.grad_x, r, c, grad_centred(c) + grad_mean / width + get_or(op.grad_other, r, c, 0));
  }
  assign(op.grad_scale, [&](int64_t, int64_t c) {
    return grad_factor[c] *
           (forward.factor == ops::Factor::kTanh ? cap_slope(scale_factor(forward, c), 1) : 1);
  });
  assign(op.grad_shift, [&](int64_t, int64_t c) {
    return sum(forward.x.rows, [&](int64_t r) { return get(op.grad_out, r, c); });
  });
}

}  // namespace temper::reference
