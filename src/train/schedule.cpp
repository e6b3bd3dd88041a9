#include "train/schedule.h"

#include <algorithm>
#include <cmath>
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

std::vector<Rows> shares_of(const Rows& rows, int ranks) {
  std::vector<int64_t> lengths(rows.size());
  std::transform(rows.begin(), rows.end(), lengths.begin(),
                 [](const Example* row) { return length_of(*row); });
  const std::vector<int> owners = assign_to_ranks(lengths, ranks);
  std::vector<Rows> shares(ranks);
  for (size_t i = 0; i < rows.size(); ++i) shares[owners[i]].push_back(rows[i]);
  return shares;
}

StepOrder::StepOrder(int64_t count, int64_t batch_size, std::optional<uint64_t> seed)
    : batch_size_(batch_size), seed_(seed), order_(count) {}

int64_t StepOrder::steps_per_epoch() const { return ceil_div(std::ssize(order_), batch_size_); }

std::span<const int64_t> StepOrder::places_of_step(int64_t step) {
  if (const int64_t epoch = (step - 1) / steps_per_epoch(); epoch != epoch_) {
    epoch_ = epoch;
    std::iota(order_.begin(), order_.end(), 0);
    if (seed_) Random(*seed_, kFirstEpochStream + epoch).shuffle(order_);
  }
  const int64_t first = (step - 1) % steps_per_epoch() * batch_size_;
  return std::span(order_).subspan(first, std::min<int64_t>(batch_size_, std::ssize(order_) - first));
}

RowOrder::RowOrder(Rows rows, int64_t batch_size, std::optional<uint64_t> seed)
    : StepOrder(std::ssize(rows), batch_size, seed), rows_(std::move(rows)) {}

int64_t RowOrder::most_tokens(int64_t steps, int ranks) {
  int64_t most = 0;
  for (int64_t step = 1; step <= std::min(steps, kStepsSurveyed); ++step) {
    for (const Rows& share : shares_of(rows_of_step(step), ranks)) most = std::max(most, count(share).tokens);
  }
  return most;
}

Rows RowOrder::rows_of_step(int64_t step) {
  Rows rows;
  for (const int64_t place : places_of_step(step)) rows.push_back(rows_[place]);
  return rows;
}

}  // namespace temper
