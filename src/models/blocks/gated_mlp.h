#pragma once

#include "models/blocks/pre_norm.h"
#include "models/blocks/token_block.h"

namespace temper {

// SwiGLU or GeGLU: down(activation(gate(x)) * up(x)).
class GatedMlpBlock final : public TokenBlock {
 public:
  struct Options {
    Module norm;
    Module output_norm;           // optional
    std::vector<Module> gate_up;  // two projections, or one that gives the gate first
    Module down;
    ops::Activation activation = ops::Activation::kSilu;
    float epsilon = 0;
    bool always_add_in_product = false;  // as in PreNorm
  };

  explicit GatedMlpBlock(const Options& options);

 private:
  void train(nn::Tape& tape, const BlockWeights& weights, const TokenPass& pass, Streams& streams,
             nn::Result result) const override;
  void decode(nn::Tape& tape, const BlockWeights& weights, const TokenPass& pass, const BlockState& state,
              Streams& streams) const override;

  PreNorm norms_;
  LinearId gate_up_, down_;
  ops::Activation activation_;
};

}  // namespace temper
