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
std::vector<int64_t> lengths_of(const Rows& rows);
int64_t targets_of(const Example& row);

struct RowCounts {
  int64_t tokens = 0;
  int64_t targets = 0;
  int64_t longest = 0;
  int64_t shortest = INT64_MAX;
};

RowCounts count(const Rows& rows);

TokenBatch pack(const Rows& rows);

}  // namespace temper
