#include "models/blocks/token_block.h"

#include <algorithm>

namespace temper {

void TokenBlock::forward(nn::Tape& tape, const BlockWeights& weights, const Pass& pass, Streams& streams,
                         nn::Result result) const {
  const auto& all = pass.as<TokenPass>();
  if (all.states != nullptr) return decode(tape, weights, all, all.states->at(this), streams);
  const TokenPass::Tail& tail = all.tail;
  const bool in_tail = tail.pass && std::ranges::count(*tail.blocks, this) > 0;
  if (in_tail && this == tail.blocks->front()) {
    for (size_t i = 0; i < std::min(streams.size(), kTokenStreams); ++i) {
      if (streams[i].branch.value) streams[i] = {nn::gather_rows(tape, streams[i].sum(tape), tail.outputs)};
    }
  }
  const TokenPass& tokens = in_tail ? *tail.pass : all;
  tape.dropout_keys = tokens.dropout_keys;
  train(tape, weights, tokens, streams, result);
}

}  // namespace temper
