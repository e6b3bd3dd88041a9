#include "train/dealing.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "ranks/ranks.h"

namespace temper {
namespace {

constexpr int64_t kTokensOfOverhead = 128;  // what one more micro-batch costs, roughly

// With more, little is left to gain, and finding what the rows of every bin share would take long.
constexpr size_t kMostRunsToCompare = 64;

// Cuts the items into runs of neighbours, each as long as its tree allows. Neighbours share most.
std::vector<Items> runs_of(const Batch& batch, const Items& items, const Batch::Capacity& most) {
  std::vector<Items> runs;
  Batch::Capacity used;
  for (const int64_t item : items) {
    const int64_t tokens = batch.tokens[item];
    if (!runs.empty()) {
      used = {used.tokens + tokens - shared_between(batch, runs.back().back(), item), used.items + 1,
              used.path_tokens + tokens};
    }
    if (runs.empty() || used.tokens > most.tokens || used.items > most.items ||
        used.path_tokens > most.path_tokens) {
      runs.emplace_back();
      used = {tokens, 1, tokens};
    }
    runs.back().push_back(item);
  }
  return runs;
}

// Best-fit decreasing: the longest item first, each into the fullest micro-batch that has room.
std::vector<Items> bins_of(const Batch& batch, Items items, const Batch::Capacity& most) {
  std::ranges::stable_sort(items, std::greater(), [&](int64_t item) { return batch.tokens[item]; });
  std::vector<Items> bins;
  std::multimap<int64_t, size_t> bin_by_room;
  for (const int64_t item : items) {
    TEMPER_ASSERT(batch.tokens[item] <= most.tokens);
    auto fitting = bin_by_room.lower_bound(batch.tokens[item]);
    if (fitting == bin_by_room.end()) {
      fitting = bin_by_room.emplace(most.tokens, bins.size());
      bins.emplace_back();
    }
    const auto [room, bin] = *fitting;
    bins[bin].push_back(item);
    bin_by_room.erase(fitting);
    if (std::ssize(bins[bin]) < most.items) bin_by_room.emplace(room - batch.tokens[item], bin);
  }
  for (Items& bin : bins) std::ranges::sort(bin);
  return bins;
}

}  // namespace

int64_t shared_between(const Batch& batch, int64_t earlier, int64_t later) {
  if (batch.shared.empty()) return 0;
  return *std::min_element(batch.shared.begin() + earlier + 1, batch.shared.begin() + later + 1);
}

int64_t tree_tokens(const Batch& batch, const Items& items) {
  int64_t tokens = 0;
  for (size_t i = 0; i < items.size(); ++i)
    tokens += batch.tokens[items[i]] - (i == 0 ? 0 : shared_between(batch, items[i - 1], items[i]));
  return tokens;
}

std::vector<Items> shares_of(const Batch& batch, int ranks) {
  const std::vector<int> owners = assign_to_ranks(batch.tokens, ranks);
  Items all(batch.tokens.size());
  std::iota(all.begin(), all.end(), 0);
  std::vector<Items> shares(ranks);
  for (const int64_t item : all) shares[owners[item]].push_back(item);
  if (ranks == 1 || batch.shared.empty()) return shares;

  // Runs of neighbours take the place of those shares if they leave the busiest rank less to do.
  int64_t too_few = std::ranges::max(batch.tokens) - 1, enough = 0;
  for (const Items& share : shares) enough = std::max(enough, tree_tokens(batch, share));
  while (enough - too_few > 1) {
    const int64_t limit = std::midpoint(too_few, enough);
    std::vector<Items> runs = runs_of(batch, all, {limit, INT64_MAX, INT64_MAX});
    const bool fit = std::ssize(runs) <= ranks;
    (fit ? enough : too_few) = limit;
    if (fit) shares = std::move(runs);
  }
  shares.resize(ranks);
  return shares;
}

std::vector<Items> micro_batches_of(const Batch& batch, Items items) {
  if (!batch.packing) return runs_of(batch, items, {});
  if (batch.packing->path_tokens == 0) return bins_of(batch, std::move(items), *batch.packing);
  std::vector<Items> runs = runs_of(batch, items, *batch.packing);
  if (runs.size() > kMostRunsToCompare) return runs;
  std::vector<Items> bins = bins_of(batch, std::move(items), *batch.packing);
  const auto cost = [&](const std::vector<Items>& micro_batches) {
    int64_t tokens = 0;
    for (const Items& each : micro_batches) tokens += tree_tokens(batch, each) + kTokensOfOverhead;
    return tokens;
  };
  return cost(runs) < cost(bins) ? runs : bins;
}

}  // namespace temper
