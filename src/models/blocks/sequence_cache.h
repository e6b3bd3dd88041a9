#pragma once

#include <vector>

#include "models/blocks/token_block.h"

namespace temper {

// What a model's blocks keep between passes in generation: the KV cache, and any recurrent state.
class SequenceCache {
 public:
  SequenceCache(Backend& backend, const std::vector<Layer>& layers, int64_t tokens, int64_t sequences);

  static int64_t bytes_per_token(const Backend& backend, const std::vector<Layer>& layers);

  const BlockStates& states() const { return states_; }

  // Of a prefix that a new sequence shares with one in the cache, how many tokens it need not compute.
  // Recurrent state cannot be rewound, so a model with any reuses none.
  int64_t reusable(int64_t shared_tokens) const { return per_sequence_.empty() ? shared_tokens : 0; }

  // Call before a sequence's first token.
  void start_sequence(int64_t row) const;
  // The two runs of rows may overlap. They then pass through the workspace, `chunk` rows at a time.
  void copy_tokens(int64_t from, int64_t to, int64_t count, int64_t chunk) const;
  void clear_tokens(int64_t first, int64_t count) const;

 private:
  Backend& backend_;
  BlockStates states_;
  std::vector<Tensor> per_token_, per_sequence_;  // of all blocks
};

}  // namespace temper
