#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "models/blocks/token_batch.h"
#include "text/chat/example.h"

namespace temper {

using Rows = std::vector<const Example*>;

Rows rows_of(std::span<const Example> examples);

// The tokens that the model has to see: up to the last target.
int64_t length_of(const Example& row);
int64_t targets_of(const Example& row);

struct RowCounts {
  int64_t tokens = 0;
  int64_t targets = 0;
  int64_t longest = 0;
  int64_t shortest = INT64_MAX;
};

RowCounts count(const Rows& rows);

// Splits rows into few groups of at most `capacity` tokens, which no row may exceed, and `most_rows` rows.
std::vector<Rows> split_to_fit(Rows rows, int64_t capacity, int64_t most_rows = INT64_MAX);

TokenBatch pack(const Rows& rows);

}  // namespace temper
