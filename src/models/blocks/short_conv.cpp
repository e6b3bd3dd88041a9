#include "models/blocks/short_conv.h"

#include "models/blocks/pre_norm.h"
#include "models/blocks/token_block.h"
#include "nn/recurrent.h"

namespace temper {
namespace {

class ShortConvBlock final : public TokenBlock {
 public:
  explicit ShortConvBlock(const ShortConvOptions& options)
      : norms_{add_norm(options.norm), add_norm({}), options.epsilon},
        conv_(add_norm(options.conv)),
        in_(add_linear({options.in})),
        out_(add_linear({options.out})),
        state_width_(conv_state_width(options.conv, options.out.in)) {}

  StateSpec state() const override { return {.per_sequence = {state_width_}}; }

 private:
  void train(nn::Tape& tape, const BlockWeights& weights, const TokenPass& pass, Streams& streams,
             nn::Result result) const override {
    const auto branch = [&](const nn::Var& x, const nn::Var& addend, nn::Result wanted) {
      const nn::Var mixed = nn::gated_conv(tape, nn::linear(tape, weights[in_], x), weights[conv_].weight,
                                           weights[conv_].bias, pass.paths);
      return nn::linear(tape, weights[out_], mixed, addend, wanted);
    };
    norms_.train(tape, weights, streams.front(), result, branch);
  }

  void decode(nn::Tape& tape, const BlockWeights& weights, const TokenPass& pass, const BlockState& state,
              Streams& streams) const override {
    Residual& x = streams.front();
    ops::CausalConv conv = pass.continuing(nn::gated_conv_of(norms_.project_in(tape, weights, in_, x),
                                                             weights[conv_].weight, weights[conv_].bias),
                                           state.per_sequence[0]);
    conv.out = tape.like(conv.x);
    tape.run(conv);
    norms_.project_out(tape, weights, out_, conv.out, x);
  }

  PreNorm norms_;
  NormId conv_;
  LinearId in_, out_;
  int64_t state_width_;
};

}  // namespace

std::shared_ptr<const Block> short_conv_block(const ShortConvOptions& options) {
  return std::make_shared<ShortConvBlock>(options);
}

int64_t conv_state_width(const Module& conv, int64_t channels) {
  if (channels % kRowAlignment != 0 || conv.out < 2 * channels || conv.out > ops::kMaxConvTaps * channels) {
    fail("{}: wanted a multiple of {} channels and 2 to {} taps, got {} channels and {} weights", conv.name,
         kRowAlignment, ops::kMaxConvTaps, channels, conv.out);
  }
  return conv.out - channels;
}

}  // namespace temper
