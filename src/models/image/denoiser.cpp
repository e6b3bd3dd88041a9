#include "models/image/denoiser.h"

#include <algorithm>

namespace temper {

Denoiser::Denoiser(Backend& backend, const DenoiserConfig& config, Weights& weights,
                   const Placement& placement)
    : config_(config),
      stack_({backend, weights, placement}, layers_of(config)),
      ends_(config.family->make_ends(config)) {
  // The ends are small, and every token or every layer depends on them, so they are never quantised.
  const WeightLoader load{backend, weights};
  end_weights_ = load.layer({ends_});
  constants_ = ends_->load_constants(load);
  if (!backend.counting_only()) weights.finish();
}

const LoraSet& Denoiser::add_adapter(Adapter adapter, bool trained) {
  std::vector<nn::Linear*> linears = trained ? std::vector<nn::Linear*>() : end_weights_.linears();
  std::ranges::copy(stack_.linears(), std::back_inserter(linears));
  return stack_.add_adapter(LoraSet(backend(), std::move(linears), std::move(adapter), trained));
}

nn::Var Denoiser::predict(nn::Tape& tape, const DenoiserInput& input, const DenoiserOptions& options) const {
  const auto pass = std::make_shared<ImagePass>(backend(), config_, input.layout(), options.most_tokens);
  pass->constants = constants_;
  const BlockWeights& weights = end_weights_.blocks.front();
  Streams streams(1);
  streams.front().branch = ends_->embed(tape, weights, input, *pass);
  streams = stack_.forward(tape, pass, std::move(streams), options.recomputation);
  ends_->forward(tape, weights, *pass, streams, nn::Result::kWanted);
  return streams.front().branch;
}

}  // namespace temper
