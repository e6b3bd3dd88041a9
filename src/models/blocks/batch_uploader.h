#pragma once

#include <optional>
#include <set>
#include <vector>

#include "models/blocks/token_batch.h"
#include "models/blocks/token_block.h"

namespace temper {

// A TokenBatch in the workspace.
struct DeviceBatch {
  TokenPass pass;
  Tensor ids, labels;
  Tensor outputs;    // in generation; otherwise the pass has them
  Tensor embedded;   // the ids' rows of an embedding table that is on the host
  Tensor per_layer;  // their rows of the table of per-layer inputs, if the model has one
};

// Bounds on a batch's sequences. The first two let attention use a vendor's library, and are zero if unknown.
struct RowBounds {
  int64_t most_rows = 0;
  int64_t longest_row = 0;
  int64_t path_tokens = 0;  // in all of a prefix tree's sequences
};

// Takes batches to the device with all that a model's TokenBlocks need: RoPE's tables, each sliding window's
// key ranges, and the rows of their state.
class BatchUploader {
 public:
  BatchUploader(Backend& backend, const std::vector<Layer>& layers);

  // Makes room for sequences of this length.
  void allow_positions(int64_t count) { rope_tables_.allow_positions(backend_, count); }

  // The length above which a sequence's positions are rotated otherwise, if there is one.
  std::optional<int64_t> long_rope_from() const { return long_rope_from_; }

  // One copy, into room for `capacity` tokens. The uploader must outlive the result.
  DeviceBatch upload(const TokenBatch& batch, int64_t capacity, const RowBounds& bounds = {}) const;

 private:
  Backend& backend_;
  RopeTables rope_tables_;
  std::optional<int64_t> long_rope_from_;  // the length above which LongRoPE's other rows serve
  std::set<int64_t> windows_;
  bool has_sequence_state_;
  std::vector<const Block*> tail_;  // as in TokenPass
};

}  // namespace temper
