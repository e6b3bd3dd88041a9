#include "train/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/integers.h"
#include "base/random.h"

namespace temper {
namespace {

constexpr int64_t kTokensPerStep = 8192;
// A later step with more tokens than all of these takes one more micro-batch.
constexpr int64_t kStepsSurveyed = 2000;
// Streams of the seed. The adapter's first values take stream 0.
constexpr uint64_t kHoldOutStream = 1;
constexpr uint64_t kFirstEpochStream = 2;

}  // namespace

double Schedule::learning_rate(int64_t step) const {
  if (step <= warmup) return peak * static_cast<double>(step) / static_cast<double>(warmup);
  if (decay == "constant") return peak;
  const double done = static_cast<double>(step - 1 - warmup) / static_cast<double>(steps - warmup);
  return peak * (decay == "linear" ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2);
}

int64_t default_batch_size(const Rows& rows) {
  const int64_t filling = kTokensPerStep * std::ssize(rows) / count(rows).tokens;
  return std::max<int64_t>(1, std::min<int64_t>(filling, std::ssize(rows) / 10));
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

RowOrder::RowOrder(Rows rows, int64_t batch_size, std::optional<uint64_t> seed)
    : rows_(std::move(rows)), batch_size_(batch_size), seed_(seed) {}

int64_t RowOrder::steps_per_epoch() const { return ceil_div(std::ssize(rows_), batch_size_); }

int64_t RowOrder::most_tokens(int64_t steps) {
  int64_t most = 0;
  for (int64_t step = 1; step <= std::min(steps, kStepsSurveyed); ++step)
    most = std::max(most, count(rows_of_step(step)).tokens);
  return most;
}

Rows RowOrder::rows_of_step(int64_t step) {
  if (const int64_t epoch = (step - 1) / steps_per_epoch(); epoch != epoch_) {
    epoch_ = epoch;
    order_ = rows_;
    if (seed_) Random(*seed_, kFirstEpochStream + epoch).shuffle(order_);
  }
  const int64_t first = (step - 1) % steps_per_epoch() * batch_size_;
  return {order_.begin() + first,
          order_.begin() + std::min<int64_t>(first + batch_size_, std::ssize(order_))};
}

}  // namespace temper
