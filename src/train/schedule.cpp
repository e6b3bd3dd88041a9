#include "train/schedule.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <numeric>

#include "base/integers.h"
#include "base/random.h"
#include "ranks/ranks.h"

namespace temper {
namespace {

constexpr int64_t kTokensPerStep = 8192;
constexpr int64_t kFewestStepsInAnEpoch = 50;
// A later step with more tokens than all of these takes one more micro-batch.
constexpr int64_t kStepsSurveyed = 2000;

}  // namespace

double Schedule::learning_rate(int64_t step) const {
  if (step <= warmup) return peak * static_cast<double>(step) / static_cast<double>(warmup);
  if (decay == "constant") return peak;
  const double done = static_cast<double>(step - 1 - warmup) / static_cast<double>(steps - warmup);
  return peak * (decay == "linear" ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2);
}

int64_t default_batch_size(const Rows& rows) {
  const int64_t filling = kTokensPerStep * std::ssize(rows) / count(rows).tokens;
  return std::max<int64_t>(1, std::min<int64_t>(filling, std::ssize(rows) / kFewestStepsInAnEpoch));
}

// 2e-4 at Llama 8B's width, and inversely as its square root, in steps of 1e-5.
double default_learning_rate(int64_t width) {
  return std::clamp(std::round(20 * std::sqrt(4096 / static_cast<double>(width))), 20.0, 100.0) / 1e5;
}

Rows hold_out(Rows& rows, int64_t count, uint64_t seed) {
  std::vector<char> chosen(rows.size());
  std::fill_n(chosen.begin(), count, 1);
  Random(seed, kHoldOutStream).shuffle(chosen);
  Rows held;
  Rows kept;
  for (size_t i = 0; i < rows.size(); ++i) (chosen[i] != 0 ? held : kept).push_back(rows[i]);
  rows = std::move(kept);
  return held;
}

std::vector<Items> shares_of(const std::vector<int64_t>& tokens, int ranks) {
  const std::vector<int> owners = assign_to_ranks(tokens, ranks);
  std::vector<Items> shares(ranks);
  for (int64_t item = 0; item < std::ssize(tokens); ++item) shares[owners[item]].push_back(item);
  return shares;
}

// Best-fit decreasing: the longest item first, each into the fullest micro-batch that has room.
std::vector<Items> micro_batches_of(Items items, const std::vector<int64_t>& tokens,
                                    std::optional<Batch::Capacity> capacity) {
  if (capacity) std::ranges::stable_sort(items, std::greater(), [&](int64_t item) { return tokens[item]; });
  const auto [most_tokens, most_items] = capacity.value_or(Batch::Capacity{INT64_MAX, 1});
  std::vector<Items> groups;
  std::multimap<int64_t, size_t> group_by_room;
  for (const int64_t item : items) {
    TEMPER_ASSERT(tokens[item] <= most_tokens);
    auto fitting = group_by_room.lower_bound(tokens[item]);
    if (fitting == group_by_room.end()) {
      fitting = group_by_room.emplace(most_tokens, groups.size());
      groups.emplace_back();
    }
    const auto [room, group] = *fitting;
    groups[group].push_back(item);
    group_by_room.erase(fitting);
    if (std::ssize(groups[group]) < most_items) group_by_room.emplace(room - tokens[item], group);
  }
  return groups;
}

StepOrder::StepOrder(int64_t count, int64_t batch_size, std::optional<uint64_t> seed)
    : batch_size_(std::min(batch_size, count)), seed_(seed), order_(count) {}

int64_t StepOrder::steps_per_epoch() const { return ceil_div(std::ssize(order_), batch_size_); }

Items StepOrder::items_of_step(int64_t step) {
  if (const int64_t epoch = (step - 1) / steps_per_epoch(); epoch != epoch_) {
    epoch_ = epoch;
    std::iota(order_.begin(), order_.end(), 0);
    if (seed_) Random(*seed_, kFirstEpochStream + epoch).shuffle(order_);
  }
  const auto first = order_.begin() + (step - 1) % steps_per_epoch() * batch_size_;
  return {first, first + std::min<int64_t>(batch_size_, order_.end() - first)};
}

int64_t StepOrder::most_tokens(const std::vector<int64_t>& tokens, int64_t steps, int ranks) {
  int64_t most = 0;
  for (int64_t step = 1; step <= std::min(steps, kStepsSurveyed); ++step) {
    const std::vector<int64_t> of_step = select(tokens, items_of_step(step));
    for (const Items& share : shares_of(of_step, ranks)) {
      const std::vector<int64_t> own = select(of_step, share);
      most = std::max(most, std::reduce(own.begin(), own.end()));
    }
  }
  return most;
}

}  // namespace temper
