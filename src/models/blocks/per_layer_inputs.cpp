#include "models/blocks/per_layer_inputs.h"

#include "models/blocks/token_block.h"
#include "nn/functional.h"

namespace temper {
namespace {

// A block without state, whose two passes differ only in how they multiply.
class StatelessBlock : public TokenBlock {
 protected:
  using Product = std::function<nn::Var(LinearId, const nn::Var&)>;

  virtual void advance(nn::Tape& tape, const BlockWeights& weights, Streams& streams,
                       const Product& product) const = 0;

 private:
  void train(nn::Tape& tape, const BlockWeights& weights, const TokenPass& /*pass*/, Streams& streams,
             nn::Result /*result*/) const final {
    advance(tape, weights, streams,
            [&](LinearId id, const nn::Var& x) { return nn::linear(tape, weights[id], x); });
  }

  void decode(nn::Tape& tape, const BlockWeights& weights, const TokenPass& /*pass*/,
              const BlockState& /*state*/, Streams& streams) const final {
    advance(tape, weights, streams, [&](LinearId id, const nn::Var& x) {
      return nn::Var{nn::project(tape, weights[id], x.value, {})};
    });
  }
};

class PerLayerStartBlock final : public StatelessBlock {
 public:
  PerLayerStartBlock(const Module& projection, const Module& norm, float epsilon)
      : projection_(add_linear({projection})), norm_(add_norm(norm)), epsilon_(epsilon) {}

 private:
  void advance(nn::Tape& tape, const BlockWeights& weights, Streams& streams,
               const Product& product) const override {
    const nn::Var projected = product(projection_, streams.front().branch);
    const nn::Var normed =
        nn::norm_heads(tape, projected, {{0, projected.value.cols}}, {weights[norm_].weight}, epsilon_);
    Residual& inputs = streams.at(kPerLayerStream);
    inputs = {nn::add_in_place(tape, normed, inputs.branch)};
  }

  LinearId projection_;
  NormId norm_;
  float epsilon_;
};

class PerLayerInputBlock final : public StatelessBlock {
 public:
  explicit PerLayerInputBlock(const PerLayerInputOptions& options)
      : gate_(add_linear({options.gate})),
        out_(add_linear({options.out})),
        norm_(add_norm(options.norm)),
        columns_{options.layer * options.gate.out, options.gate.out},
        activation_(options.activation),
        epsilon_(options.epsilon) {}

 private:
  void advance(nn::Tape& tape, const BlockWeights& weights, Streams& streams,
               const Product& product) const override {
    const nn::Var x = std::exchange(streams.front(), {}).sum(tape);
    const nn::Var input = nn::join_columns(tape, {{streams.at(kPerLayerStream).branch, columns_}});
    const nn::Var y = product(out_, nn::gated(tape, product(gate_, x), input, activation_));
    streams.front() = {y, x, 1, {weights[norm_].weight, epsilon_}};
  }

  LinearId gate_, out_;
  NormId norm_;
  nn::Columns columns_;
  ops::Activation activation_;
  float epsilon_;
};

class LayerScaleBlock final : public StatelessBlock {
 public:
  explicit LayerScaleBlock(const Module& scalar) : scalar_(add_norm(scalar)) {}

 private:
  void advance(nn::Tape& tape, const BlockWeights& weights, Streams& streams,
               const Product& /*product*/) const override {
    Residual& x = streams.front();
    x.scale *= weights[scalar_].scalar;
    if (!x.trunk.value) x = {x.sum(tape)};
  }

  NormId scalar_;
};

}  // namespace

std::shared_ptr<const Block> per_layer_start_block(const Module& projection, const Module& norm,
                                                   float epsilon) {
  return std::make_shared<PerLayerStartBlock>(projection, norm, epsilon);
}

std::shared_ptr<const Block> per_layer_input_block(const PerLayerInputOptions& options) {
  return std::make_shared<PerLayerInputBlock>(options);
}

std::shared_ptr<const Block> layer_scale_block(const Module& scalar) {
  return std::make_shared<LayerScaleBlock>(scalar);
}

}  // namespace temper
