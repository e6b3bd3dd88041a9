#pragma once

#include <map>
#include <vector>

#include "base/error.h"
#include "models/block.h"
#include "models/blocks/rope_table.h"

// What blocks need to know of a batch of token sequences, on the device.
namespace temper {

// The first streams have a row for each token that goes on: the residual stream, and any per-layer inputs.
// Later ones hold keys and values that layers share.
constexpr size_t kTokenStreams = 2;

// A block's matrices in a SequenceCache, in the order of its StateSpec.
struct BlockState {
  std::vector<Tensor> per_token, per_sequence;
};
using BlockStates = std::map<const Block*, BlockState>;

// The keys that some consecutive tokens see, as in ops::Attention.
struct KeyRanges {
  int64_t first_token = 0;
  Tensor begin, end;
  std::map<int64_t, Tensor> window_begins;  // `begin` within each sliding window that can hide a key
  int64_t most_keys = 0;                    // in one range, without a window; 0 if that is not known
  Tensor window_end;  // `end` to go with those, which differs where windowed layers have rows of their own
  int64_t sequence_row = 0;  // of the first token, in generation
};

struct TokenPass : Pass {
  const RopeTables* rope_tables = nullptr;
  Tensor positions;  // each token's row of a RoPE table
  nn::Paths paths;
  Tensor dropout_keys;            // as in ops::DropoutMask; empty if adapters are to drop nothing
  std::vector<KeyRanges> ranges;  // for all tokens or, if `in_parts`, for each sequence
  bool in_parts = false;
  // Where the sequences start, and a bound on their length. With these, attention may use a vendor's library.
  Tensor segments;
  int64_t longest_row = 0;
  std::vector<Tensor> score_biases;  // T5's relative positions: for each head, f32 [queries, keys]

  // Once no token needs another's result, only the batch's outputs go on.
  struct Tail {
    const std::vector<const Block*>* blocks = nullptr;  // the last ones, which keep no state
    nn::RowIndex outputs;
    std::shared_ptr<const TokenPass> pass;  // of those tokens, if there are such blocks
  } tail;

  // In generation: the blocks' state, and each token's row of what is kept per token and per sequence.
  const BlockStates* states = nullptr;
  Tensor token_rows, sequence_rows;
  Tensor window_rows;  // token_rows for a block that has a window

  ops::CausalConv continuing(ops::CausalConv conv, const Tensor& state) const {
    conv.positions = paths.positions;
    conv.rows = sequence_rows;
    conv.state = state;
    return conv;
  }
};

// What a TokenBlock asks to be prepared for it, besides its weights and its state.
struct PassNeeds {
  std::optional<Rotation> rotation;
  // The keys that a query sees, its own included; 0 for all. The cache may keep no older rows of its state.
  int64_t window = 0;
  std::optional<Rotation> query_rotation;  // if theirs differs
};

// A block over sequences of tokens.
class TokenBlock : public Block {
 public:
  void forward(nn::Tape& tape, const BlockWeights& weights, const Pass& pass, Streams& streams,
               nn::Result result) const final;

  virtual PassNeeds needs() const { return {}; }

 protected:
  // Over whole sequences.
  virtual void train(nn::Tape& tape, const BlockWeights& weights, const TokenPass& pass, Streams& streams,
                     nn::Result result) const = 0;
  // Over the next tokens of sequences that continue in `state`. There is no backward pass, so small steps can
  // be fused. A block without state may keep this default, which is train().
  virtual void decode(nn::Tape& tape, const BlockWeights& weights, const TokenPass& pass,
                      const BlockState& state, Streams& streams) const {
    TEMPER_ASSERT(state.per_token.empty() && state.per_sequence.empty());
    train(tape, weights, pass, streams, nn::Result::kWanted);
  }
};

}  // namespace temper
