#include "models/blocks/gated_mlp.h"

#include "nn/gated_mlp.h"

namespace temper {

GatedMlpBlock::GatedMlpBlock(const Options& options)
    : norms_{add_norm(options.norm), add_norm(options.output_norm), options.epsilon,
             options.always_add_in_product},
      gate_up_(add_linear(options.gate_up)),
      down_(add_linear({options.down})),
      activation_(options.activation) {}

void GatedMlpBlock::train(nn::Tape& tape, const BlockWeights& weights, const TokenPass& /*pass*/,
                          Streams& streams, nn::Result result) const {
  norms_.train(tape, weights, streams.front(), result,
               [&](const nn::Var& x, const nn::Var& addend, nn::Result wanted) {
                 return nn::gated_mlp(tape, weights[gate_up_], weights[down_], activation_, x, addend,
                                      wanted);
               });
}

void GatedMlpBlock::decode(nn::Tape& tape, const BlockWeights& weights, const TokenPass& /*pass*/,
                           const BlockState& /*state*/, Streams& streams) const {
  Residual& x = streams.front();
  norms_.project_out(tape, weights, down_, norms_.project_in(tape, weights, gate_up_, x, activation_), x);
}

}  // namespace temper
