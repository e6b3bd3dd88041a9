#include "models/blocks/gated_delta_net.h"

#include "models/blocks/pre_norm.h"
#include "models/blocks/short_conv.h"
#include "models/blocks/token_block.h"
#include "nn/project_many.h"
#include "nn/recurrent.h"

namespace temper {
namespace {

class GatedDeltaNetBlock final : public TokenBlock {
 public:
  explicit GatedDeltaNetBlock(const GatedDeltaNetOptions& options)
      : norms_{add_norm(options.norm), add_norm({}), options.epsilon},
        conv_(add_norm(options.conv)),
        a_log_(add_norm(options.a_log)),
        dt_bias_(add_norm(options.dt_bias)),
        head_norm_(add_norm(options.head_norm)),
        in_(add_linear({options.qkv, options.z, options.b, options.a})),
        out_(add_linear({options.out})),
        heads_(options.heads),
        conv_state_width_(conv_state_width(options.conv, heads_.qkv_width())) {}

  StateSpec state() const override { return {.per_sequence = {conv_state_width_, heads_.state_width()}}; }

 private:
  nn::DeltaNet net_of(const BlockWeights& weights) const {
    const auto& parts = weights[in_].projections;
    return {parts[0].columns,
            parts[1].columns,
            parts[2].columns,
            parts[3].columns,
            weights[conv_].weight,
            weights[a_log_].weight,
            weights[dt_bias_].weight,
            weights[head_norm_].weight,
            heads_,
            norms_.epsilon};
  }

  void train(nn::Tape& tape, const BlockWeights& weights, const TokenPass& pass, Streams& streams,
             nn::Result result) const override {
    const auto branch = [&](const nn::Var& x, const nn::Var& addend, nn::Result wanted) {
      const nn::Var mixed =
          nn::delta_net(tape, nn::linear(tape, weights[in_], x), net_of(weights), pass.paths);
      return nn::linear(tape, weights[out_], mixed, addend, wanted);
    };
    norms_.train(tape, weights, streams.front(), result, branch);
  }

  // A few tokens of each sequence take one op, and longer pieces the chunked rule.
  static Tensor continue_sequences(nn::Tape& tape, const nn::DeltaNet& net, const TokenPass& pass,
                                   const BlockState& state, const Tensor& projected) {
    ops::CausalConv conv = pass.continuing(net.conv_of(projected), state.per_sequence[0]);
    const Tensor& matrices = state.per_sequence[1];
    const Tensor z = net.z.of(projected);
    Tensor out = tape.like(z);
    if (!pass.in_parts) {
      tape.run(ops::DeltaNetStep{conv, net.gates_of(projected), matrices, z, net.norm, out, net.heads,
                                 net.epsilon});
      return out;
    }
    conv.out = tape.like(conv.x);
    tape.run(conv);
    const Tensor results = tape.like(z);
    for (const KeyRanges& piece : pass.ranges) {
      const auto own = [&](const Tensor& all) { return all.slice_rows(piece.first_token, piece.end.cols); };
      tape.run(ops::DeltaRule{.qkv = own(conv.out),
                              .gates = net.gates_of(own(projected)),
                              .state = matrices.slice_rows(piece.sequence_row, 1),
                              .out = own(results),
                              .heads = net.heads});
    }
    tape.run(ops::GatedNorm{results, z, net.norm, out, net.epsilon});
    return out;
  }

  void decode(nn::Tape& tape, const BlockWeights& weights, const TokenPass& pass, const BlockState& state,
              Streams& streams) const override {
    Residual& x = streams.front();
    x = {x.sum(tape)};
    const Tensor mixed = continue_sequences(
        tape, net_of(weights), pass, state,
        nn::project_many(tape, weights[in_], x.branch.value, weights[norms_.input].weight, norms_.epsilon));
    norms_.project_out(tape, weights, out_, mixed, x);
  }

  PreNorm norms_;
  NormId conv_, a_log_, dt_bias_, head_norm_;
  LinearId in_, out_;
  ops::DeltaHeads heads_;
  int64_t conv_state_width_;
};

}  // namespace

std::shared_ptr<const Block> gated_delta_net_block(const GatedDeltaNetOptions& options) {
  if (const std::string fault = options.heads.fault(); !fault.empty())
    fail("{}: {}", options.qkv.name, fault);
  TEMPER_ASSERT(!options.conv.has_bias);
  return std::make_shared<GatedDeltaNetBlock>(options);
}

}  // namespace temper
