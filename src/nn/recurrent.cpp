#include "nn/recurrent.h"

namespace temper::nn {
namespace {

Tensor third_of(const Tensor& bcx, int64_t index) {
  return bcx.slice_cols(index * bcx.cols / 3, bcx.cols / 3);
}

Tensor convolved(Tape& tape, ops::CausalConv conv, const Paths& paths) {
  conv.out = paths.of_tokens.room(tape, conv.x);
  tape.run(conv);
  return conv.out;
}

}  // namespace

ops::CausalConv gated_conv_of(const Tensor& bcx, const Tensor& weight, const Tensor& bias) {
  return {third_of(bcx, 2), third_of(bcx, 0), third_of(bcx, 1), weight, bias};
}

Var gated_conv(Tape& tape, const Var& bcx, const Tensor& weight, const Tensor& bias, const Paths& paths) {
  const auto along_paths = [=](Tape& t) {
    ops::CausalConv conv = gated_conv_of(paths.of_tokens.gather(t, bcx.value), weight, bias);
    conv.positions = paths.positions;
    return conv;
  };
  const Tensor mixed = convolved(tape, along_paths(tape), paths);
  return tape.result(paths.firsts.gather(tape, mixed), bcx.gradient != nullptr,
                     [=](Tape& t, const Gradient& of_out) {
                       const Tensor grad = t.like(bcx.value);
                       const Tensor of_places = paths.of_tokens.gradient_for(t, grad);
                       const Tensor grad_out = paths.spread(t, take(of_out));
                       t.run(ops::CausalConvBackward{along_paths(t), grad_out, third_of(of_places, 2),
                                                     third_of(of_places, 0), third_of(of_places, 1)});
                       paths.of_tokens.sum_into(t, of_places, grad);
                       t.add_gradient(bcx.gradient, grad);
                     });
}

Var delta_net(Tape& tape, const Var& projected, const DeltaNet& net, const Paths& paths) {
  const RowIndex places = paths.of_tokens;
  // Their inputs are not kept: the backward step finds them again.
  const auto along_paths = [=](Tape& t) {
    ops::CausalConv conv = net.conv_of(projected.value);
    conv.x = places.gather(t, conv.x);
    conv.positions = paths.positions;
    ops::DeltaRule rule{convolved(t, conv, paths), net.gates_of(projected.value), paths.positions};
    rule.gates.b = places.gather(t, rule.gates.b);
    rule.gates.a = places.gather(t, rule.gates.a);
    rule.heads = net.heads;
    return std::pair{conv, rule};
  };
  const Tensor z = net.z.of(projected.value);
  const ops::GatedNorm norm{.x = tape.like(z), .gate = z, .weight = net.norm, .epsilon = net.epsilon};
  {
    ops::DeltaRule rule = along_paths(tape).second;
    rule.out = places ? places.room(tape, z) : norm.x;
    tape.run(rule);
    if (places) tape.run(ops::GatherRows{rule.out, paths.firsts.index, norm.x});
  }
  const Tensor out = tape.like(z);
  tape.run(ops::GatedNorm{norm.x, z, norm.weight, out, norm.epsilon});

  return tape.result(out, projected.gradient != nullptr, [=](Tape& t, const Gradient& of_out) {
    const Tensor grad = t.like(projected.value);
    const Tensor of_rule = t.like(z);
    t.run(ops::GatedNormBackward{norm, take(of_out), of_rule, net.z.of(grad)});
    const std::array parts{net.qkv.of(grad), net.b.of(grad), net.a.of(grad)};
    std::array<Tensor, 3> of_places;
    for (size_t i = 0; i < parts.size(); ++i) of_places[i] = places.gradient_for(t, parts[i]);
    const Tensor of_conv = places.room(t, parts[0]);
    const auto [conv, rule] = along_paths(t);
    t.run(ops::DeltaRuleBackward{rule, paths.spread(t, of_rule), of_conv, of_places[1], of_places[2]});
    t.run(ops::CausalConvBackward{conv, of_conv, of_places[0]});
    for (size_t i = 0; i < parts.size(); ++i) places.sum_into(t, of_places[i], parts[i]);
    t.add_gradient(projected.gradient, grad);
  });
}

}  // namespace temper::nn
