#include "nn/functional.h"

namespace temper::nn {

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
                    float sum_scale) {
  const bool trained = x.gradient || residual.gradient;
  Normed normed{tape.result(residual.value ? tape.like(x.value) : x.value, trained),
                tape.result(tape.like(x.value), trained)};
  tape.run(ops::RmsNorm{x.value, residual.value, weight, residual.value ? normed.sum.value : Tensor(),
                        normed.out.value, epsilon, sum_scale});
  if (!normed.out.gradient) return normed;
  tape.record([sum = normed.sum, weight, epsilon, sum_scale, of_out = normed.out.gradient, of_x = x.gradient,
               of_residual = residual.gradient](Tape& t) {
    const Tensor grad = t.like(sum.value);
    t.run(
        ops::RmsNormBackward{sum.value, weight, take(of_out), take(sum.gradient), grad, epsilon, sum_scale});
    t.add_gradient(of_x, grad);
    t.add_gradient(of_residual, grad);
  });
  return normed;
}

Var rms_norm_plus(Tape& tape, const Var& x, const Tensor& weight, float epsilon, const Var& addend) {
  const Tensor out = tape.like(x.value);
  tape.run(
      ops::RmsNorm{.x = x.value, .weight = weight, .out = out, .epsilon = epsilon, .addend = addend.value});
  return tape.result(out, x.gradient || addend.gradient,
                     [x, weight, epsilon, of_addend = addend.gradient](Tape& t, const Gradient& of_out) {
                       Tensor grad_out = take(of_out);
                       const Tensor grad = t.like(x.value);
                       t.run(ops::RmsNormBackward{x.value, weight, grad_out, {}, grad, epsilon});
                       t.add_gradient(x.gradient, grad);
                       t.add_gradient(of_addend, std::move(grad_out));
                     });
}

}  // namespace temper::nn
