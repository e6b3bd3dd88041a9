#include "nn/fp8.h"
#include "nn/functional.h"

namespace temper::nn {
namespace {

// Gives the op its results, and runs it. x's gradient is also rounded if the product that takes it has asked.
ops::RmsNormBackward run_backward(Tape& tape, ops::RmsNormBackward op, RoundedGradient* rounded) {
  op.grad_x = tape.like(op.sum);
  if (op.branch) op.grad_branch = tape.like(op.sum);
  if (rounded != nullptr) {
    op.fp8 = fp8_like(tape, op.sum);
    *rounded = {op.gradient_of_x(), op.fp8};
  }
  tape.run(op);
  return op;
}

}  // namespace

Var add_in_place(Tape& tape, const Var& x, const Var& y) {
  if (x.value) tape.run(ops::Copy{y.value, x.value, true});
  return tape.result(x.value, x.gradient || y.gradient,
                     [of_x = x.gradient, of_y = y.gradient](Tape& t, const Gradient& of_sum) {
                       const Tensor grad = take(of_sum);
                       t.add_gradient(of_x, grad);
                       t.add_gradient(of_y, grad);
                     });
}

Normed add_rms_norm(Tape& tape, const Var& x, const Var& residual, const Tensor& weight, float epsilon,
                    const NormOptions& options) {
  const bool trained = x.gradient || residual.gradient;
  const float sum_scale = options.sum_scale;
  Normed normed{tape.result(residual.value ? tape.like(x.value) : x.value, trained),
                tape.result(tape.like(x.value), trained)};
  if (options.for_product && takes_fp8(tape, x.value)) normed.out.fp8 = fp8_like(tape, x.value);
  tape.run(ops::RmsNorm{x.value,
                        residual.value,
                        weight,
                        residual.value ? normed.sum.value : Tensor(),
                        normed.out.value,
                        epsilon,
                        sum_scale,
                        {},
                        normed.out.fp8,
                        options.branch_norm});
  if (!normed.out.gradient) return normed;
  ops::RmsNormBackward op{
      .sum = normed.sum.value, .weight = weight, .epsilon = epsilon, .sum_scale = sum_scale};
  if (options.branch_norm.weight && x.gradient) {
    op.branch_norm = options.branch_norm;
    op.branch = x.value;
  }
  tape.record([op, of_sum = normed.sum.gradient, of_out = normed.out.gradient, of_x = x.gradient,
               rounded = x.rounded_gradient, of_residual = residual.gradient](Tape& t) mutable {
    op.grad_out = take(of_out);
    op.grad_sum = take(of_sum);
    const ops::RmsNormBackward done = run_backward(t, std::move(op), rounded.get());
    t.add_gradient(of_x, done.gradient_of_x());
    t.add_gradient(of_residual, done.grad_x);
  });
  return normed;
}

Var rms_norm_plus(Tape& tape, const Var& x, const ops::BranchNorm& norm, const Var& addend) {
  const Tensor out = tape.like(x.value);
  tape.run(ops::RmsNorm{
      .x = x.value, .weight = norm.weight, .out = out, .epsilon = norm.epsilon, .addend = addend.value});
  return tape.result(out, x.gradient || addend.gradient,
                     [x, norm, of_addend = addend.gradient](Tape& t, const Gradient& of_out) {
                       Tensor grad_out = take(of_out);
                       t.add_gradient(x.gradient,
                                      run_backward(t, {x.value, norm.weight, grad_out, {}, {}, norm.epsilon},
                                                   x.rounded_gradient.get())
                                          .grad_x);
                       t.add_gradient(of_addend, std::move(grad_out));
                     });
}

}  // namespace temper::nn
