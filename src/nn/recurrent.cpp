#include "nn/recurrent.h"

namespace temper::nn {
namespace {

Tensor third_of(const Tensor& bcx, int64_t index) {
  return bcx.slice_cols(index * bcx.cols / 3, bcx.cols / 3);
}

Tensor convolved(Tape& tape, ops::CausalConv conv) {
  conv.out = tape.like(conv.x);
  tape.run(conv);
  return conv.out;
}

}  // namespace

ops::CausalConv gated_conv_of(const Tensor& bcx, const Tensor& weight, const Tensor& bias) {
  return {third_of(bcx, 2), third_of(bcx, 0), third_of(bcx, 1), weight, bias};
}

Var gated_conv(Tape& tape, const Var& bcx, const Tensor& weight, const Tensor& bias,
               const Tensor& positions) {
  ops::CausalConv conv = gated_conv_of(bcx.value, weight, bias);
  conv.positions = positions;
  return tape.result(convolved(tape, conv), bcx.gradient != nullptr,
                     [conv, bcx](Tape& t, const Gradient& of_out) {
                       const Tensor grad = t.like(bcx.value);
                       t.run(ops::CausalConvBackward{conv, take(of_out), third_of(grad, 2), third_of(grad, 0),
                                                     third_of(grad, 1)});
                       t.add_gradient(bcx.gradient, grad);
                     });
}

Var delta_net(Tape& tape, const Var& projected, const DeltaNet& net, const Tensor& positions) {
  ops::CausalConv conv = net.conv_of(projected.value);
  conv.positions = positions;
  const Tensor z = net.z.of(projected.value);
  const ops::GatedNorm norm{.x = tape.like(z), .gate = z, .weight = net.norm, .epsilon = net.epsilon};
  const ops::DeltaGates gates = net.gates_of(projected.value);
  tape.run(ops::DeltaRule{convolved(tape, conv), gates, positions, {}, norm.x, net.heads});
  const Tensor out = tape.like(z);
  tape.run(ops::GatedNorm{norm.x, z, norm.weight, out, norm.epsilon});

  return tape.result(out, projected.gradient != nullptr, [=](Tape& t, const Gradient& of_out) {
    const Tensor grad = t.like(projected.value);
    const Tensor of_rule = t.like(z);
    t.run(ops::GatedNormBackward{norm, take(of_out), of_rule, net.z.of(grad)});
    const Tensor of_conv = t.like(conv.x);
    t.run(ops::DeltaRuleBackward{
        {.qkv = convolved(t, conv), .gates = gates, .positions = positions, .heads = net.heads},
        of_rule,
        of_conv,
        net.b.of(grad),
        net.a.of(grad)});
    t.run(ops::CausalConvBackward{conv, of_conv, net.qkv.of(grad)});
    t.add_gradient(projected.gradient, grad);
  });
}

}  // namespace temper::nn
