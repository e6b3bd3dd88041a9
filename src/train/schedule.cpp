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
constexpr int64_t kFewestStepsInAnEpoch = 50;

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

}  // namespace temper
