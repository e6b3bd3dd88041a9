#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "models/blocks/token_batch.h"
#include "text/chat/example.h"

namespace temper {

using Rows = std::vector<const Example*>;

Rows rows_of(std::span<const Example> examples);

// The tokens that the model has to see: up to the last target.
int64_t length_of(const Example& row);
std::vector<int64_t> lengths_of(const Rows& rows);
int64_t targets_of(const Example& row);

struct RowCounts {
  int64_t tokens = 0;
  int64_t targets = 0;
  int64_t longest = 0;
  int64_t shortest = INT64_MAX;
};

RowCounts count(const Rows& rows);

struct Packing {
  bool as_tree = false;                   // it saves most if the rows are in the order of prefix_order()
  bool without_last = false;              // leaves out each row's last token, which is only a label
  std::optional<int64_t> long_rope_from;  // a row longer than this shares nothing with one that is not
  // What an adapter drops depends only on this and on the tokens so far, so a shared token has one mask.
  std::optional<uint64_t> dropout_seed;
};

TokenBatch pack(const Rows& rows, const Packing& packing = {});

// Rows in lexicographic order, in which each shares most with the one before.
struct PrefixOrder {
  std::vector<int64_t> rows;    // indices
  std::vector<int64_t> shared;  // for each of those: the first tokens that the one before has too
};

PrefixOrder prefix_order(const Rows& rows, std::optional<int64_t> long_rope_from = {});

}  // namespace temper
