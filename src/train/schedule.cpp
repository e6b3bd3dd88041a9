#include "train/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "base/integers.h"
#include "base/random.h"

namespace temper {
namespace {

constexpr int64_t kTokensPerStep = 8192;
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

int64_t RowOrder::most_tokens() const {
  std::vector<int64_t> lengths(rows_.size());
  std::transform(rows_.begin(), rows_.end(), lengths.begin(),
                 [](const Example* row) { return length_of(*row); });
  std::partial_sort(lengths.begin(), lengths.begin() + batch_size_, lengths.end(), std::greater());
  return std::accumulate(lengths.begin(), lengths.begin() + batch_size_, int64_t{0});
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
