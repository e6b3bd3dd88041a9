#include "models/blocks/token_block.h"

#include "base/error.h"
#include "models/blocks/sequence_cache.h"

namespace temper {

void TokenBlock::forward(nn::Tape& tape, const BlockWeights& weights, const Pass& pass, Streams& streams,
                         nn::Result result) const {
  const auto& tokens = pass.as<TokenPass>();
  if (tokens.cache != nullptr) return decode(tape, weights, tokens, tokens.cache->of(*this), streams);
  train(tape, weights, tokens, streams, result);
}

void TokenBlock::decode(nn::Tape& tape, const BlockWeights& weights, const TokenPass& pass,
                        const BlockState& state, Streams& streams) const {
  TEMPER_ASSERT(state.per_token.empty() && state.per_sequence.empty());
  train(tape, weights, pass, streams, nn::Result::kWanted);
}

}  // namespace temper
