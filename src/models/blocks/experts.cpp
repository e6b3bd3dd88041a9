#include "models/blocks/experts.h"

#include "models/blocks/pre_norm.h"
#include "models/blocks/token_block.h"
#include "nn/experts.h"
#include "nn/functional.h"

namespace temper {
namespace {

// A mixture, and perhaps a dense MLP that runs with it.
class MixtureBlock : public TokenBlock {
 protected:
  MixtureBlock(const ExpertsOptions& options, const GatedMlpOptions* mlp, const Module* gate)
      : options_(options),
        norm_(add_norm(options.norm)),
        scales_(add_norm(options.scales)),
        router_(
            add_linear(gate != nullptr ? std::vector{options.router, *gate} : std::vector{options.router})),
        gate_up_(add_linear({options.gate_up})),
        down_(add_linear({options.down})) {
    if (mlp != nullptr) mlp_ = {add_linear(mlp->gate_up), add_linear({mlp->down})};
  }

  nn::Experts experts(const BlockWeights& weights) const {
    return {weights[router_], weights[gate_up_],    weights[down_],     weights[scales_].weight,
            options_.used,    options_.renormalize, options_.activation};
  }

  // Both are empty without a dense MLP.
  nn::Var train_mlp(nn::Tape& tape, const BlockWeights& weights, const nn::Var& x) const {
    if (!mlp_) return {};
    return nn::gated_mlp(tape, weights[mlp_->gate_up], weights[mlp_->down], options_.activation, x, {},
                         nn::Result::kWanted);
  }

  nn::Var decode_mlp(nn::Tape& tape, const BlockWeights& weights, const Tensor& x, NormId norm) const {
    if (!mlp_) return {};
    const Tensor hidden = nn::project(
        tape, weights[mlp_->gate_up], x,
        {.norm_weight = weights[norm].weight, .epsilon = options_.epsilon, .gate = options_.activation});
    return {nn::project(tape, weights[mlp_->down], hidden, {})};
  }

  nn::Var decode_router(nn::Tape& tape, const BlockWeights& weights, const Tensor& x, NormId norm) const {
    return {nn::project(tape, weights[router_], x,
                        {.norm_weight = weights[norm].weight,
                         .epsilon = options_.epsilon,
                         .out = tape.rows(DType::kF32, x.rows, weights[router_].out())})};
  }

  struct Mlp {
    LinearId gate_up, down;
  };

  ExpertsOptions options_;
  NormId norm_, scales_;
  LinearId router_, gate_up_, down_;
  std::optional<Mlp> mlp_;
};

class ExpertsBlock final : public MixtureBlock {
 public:
  ExpertsBlock(const ExpertsOptions& options, const GatedMlpOptions* shared, const Module* gate)
      : MixtureBlock(options, shared, gate), norms_{norm_, add_norm({}), options.epsilon, true, true} {}

 private:
  void train(nn::Tape& tape, const BlockWeights& weights, const TokenPass& /*pass*/, Streams& streams,
             nn::Result result) const override {
    norms_.train(tape, weights, streams.front(), result,
                 [&](const nn::Var& x, const nn::Var& addend, nn::Result wanted) {
                   const nn::Linear& router = weights[router_];
                   const nn::Var logits = nn::linear_to_f32(
                       tape, router, mlp_ && router.lora.rank() > 0 ? nn::copy_of(tape, x) : x);
                   return nn::mix_experts(tape, experts(weights),
                                          {x, logits, train_mlp(tape, weights, x), addend}, wanted);
                 });
  }

  void decode(nn::Tape& tape, const BlockWeights& weights, const TokenPass& /*pass*/,
              const BlockState& /*state*/, Streams& streams) const override {
    const nn::Var x = streams.front().sum(tape);
    const nn::Var shared = decode_mlp(tape, weights, x.value, norm_);
    streams.front() = {{nn::project_experts(tape, experts(weights),
                                            {x, decode_router(tape, weights, x.value, norm_), shared, x},
                                            weights[norm_].weight, options_.epsilon)}};
  }

  PreNorm norms_;
};

class ParallelExpertsBlock final : public MixtureBlock {
 public:
  ParallelExpertsBlock(const ExpertsOptions& options, const GatedMlpOptions& mlp, const ParallelNorms& norms)
      : MixtureBlock(options, &mlp, nullptr),
        before_mlp_(add_norm(mlp.norm)),
        before_router_(add_norm(norms.before_router)),
        of_mlp_(add_norm(norms.of_mlp)),
        of_experts_(add_norm(norms.of_experts)),
        of_sum_(add_norm(mlp.output_norm)) {}

 private:
  nn::Var normed(nn::Tape& tape, const BlockWeights& weights, NormId norm, const nn::Var& x,
                 const nn::Var& addend = {}) const {
    return nn::add_rms_norm(tape, x, addend, weights[norm].weight, options_.epsilon).out;
  }

  nn::Var branch_of(nn::Tape& tape, const BlockWeights& weights, const nn::Var& dense,
                    const nn::Var& mixed) const {
    const nn::Var first = normed(tape, weights, of_mlp_, dense);
    return normed(tape, weights, of_sum_, first, normed(tape, weights, of_experts_, mixed));
  }

  void train(nn::Tape& tape, const BlockWeights& weights, const TokenPass& /*pass*/, Streams& streams,
             nn::Result /*result*/) const override {
    const nn::Var x = std::exchange(streams.front(), {}).sum(tape);
    const nn::Var dense = train_mlp(tape, weights, normed(tape, weights, before_mlp_, x));
    const nn::Var logits =
        nn::linear_to_f32(tape, weights[router_], normed(tape, weights, before_router_, x));
    const nn::Var mixed = nn::mix_experts(tape, experts(weights), {normed(tape, weights, norm_, x), logits});
    streams.front() = {branch_of(tape, weights, dense, mixed), x};
  }

  void decode(nn::Tape& tape, const BlockWeights& weights, const TokenPass& /*pass*/,
              const BlockState& /*state*/, Streams& streams) const override {
    const nn::Var x = streams.front().sum(tape);
    const nn::Var dense = decode_mlp(tape, weights, x.value, before_mlp_);
    const Tensor mixed = nn::project_experts(tape, experts(weights),
                                             {x, decode_router(tape, weights, x.value, before_router_)},
                                             weights[norm_].weight, options_.epsilon);
    streams.front() = {branch_of(tape, weights, dense, {mixed}), x};
  }

  NormId before_mlp_, before_router_, of_mlp_, of_experts_, of_sum_;
};

}  // namespace

std::shared_ptr<const Block> experts_block(const ExpertsOptions& options) {
  return std::make_shared<ExpertsBlock>(options, nullptr, nullptr);
}

std::shared_ptr<const Block> shared_expert_block(const ExpertsOptions& options, const GatedMlpOptions& shared,
                                                 const Module& gate) {
  return std::make_shared<ExpertsBlock>(options, &shared, &gate);
}

std::shared_ptr<const Block> parallel_experts_block(const ExpertsOptions& options, const GatedMlpOptions& mlp,
                                                    const ParallelNorms& norms) {
  return std::make_shared<ParallelExpertsBlock>(options, mlp, norms);
}

}  // namespace temper
