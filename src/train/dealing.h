#pragma once

#include "train/objective.h"

// How a batch's items are divided among ranks and micro-batches. Each part keeps its items in rising order.
namespace temper {

// The first tokens that two items have in common.
int64_t shared_between(const Batch& batch, int64_t earlier, int64_t later);
// The tokens of these items, with those that they share counted once.
int64_t tree_tokens(const Batch& batch, const Items& items);

// Each rank's items, with about as much work for each. Some ranks may get none. Ranks may have different
// plans, so this takes nothing from Batch::packing.
std::vector<Items> shares_of(const Batch& batch, int ranks);

// Few micro-batches for `items`, none of which may exceed the capacity. Without one, each item has its own.
std::vector<Items> micro_batches_of(const Batch& batch, Items items);

}  // namespace temper
