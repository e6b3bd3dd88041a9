#include "models/blocks/gated_mlp.h"

#include "models/blocks/pre_norm.h"
#include "models/blocks/token_block.h"
#include "nn/functional.h"

namespace temper {
namespace {

class GatedMlpBlock final : public TokenBlock {
 public:
  explicit GatedMlpBlock(const GatedMlpOptions& options)
      : norms_{add_norm(options.norm), add_norm(options.output_norm), options.epsilon,
               options.always_add_in_product},
        gate_up_(add_linear(options.gate_up)),
        down_(add_linear({options.down})),
        activation_(options.activation) {}

 private:
  void train(nn::Tape& tape, const BlockWeights& weights, const TokenPass& /*pass*/, Streams& streams,
             nn::Result result) const override {
    norms_.train(tape, weights, streams.front(), result,
                 [&](const nn::Var& x, const nn::Var& addend, nn::Result wanted) {
                   return nn::gated_mlp(tape, weights[gate_up_], weights[down_], activation_, x, addend,
                                        wanted);
                 });
  }

  void decode(nn::Tape& tape, const BlockWeights& weights, const TokenPass& /*pass*/,
              const BlockState& /*state*/, Streams& streams) const override {
    Residual& x = streams.front();
    norms_.project_out(tape, weights, down_, norms_.project_in(tape, weights, gate_up_, x, activation_), x);
  }

  PreNorm norms_;
  LinearId gate_up_, down_;
  ops::Activation activation_;
};

}  // namespace

std::shared_ptr<const Block> gated_mlp_block(const GatedMlpOptions& options) {
  return std::make_shared<GatedMlpBlock>(options);
}

}  // namespace temper
