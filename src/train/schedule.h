#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "data/text/packing.h"
#include "train/objective.h"

// A step's items and learning rate, which depend on the data and the seed and never on the device.
namespace temper {

// Streams of the seed. The adapter's first values take stream 0.
constexpr uint64_t kHoldOutStream = 1;
constexpr uint64_t kFirstEpochStream = 2;

// A linear warm-up, then a decay that would reach zero on the step after the last. No step has a rate of
// zero.
struct Schedule {
  double peak = 0;
  int64_t warmup = 0;
  int64_t steps = 0;
  std::string decay;  // "cosine", "linear" or "constant"

  double learning_rate(int64_t step) const;  // counted from 1
};

// Enough rows for a step to fill a GPU, but few enough for an epoch to have fifty steps.
int64_t default_batch_size(const Rows& rows);

// For a language model of this hidden size. A narrower one needs larger steps to learn as much.
double default_learning_rate(int64_t width);

// Takes a seeded choice of `count` rows out of `rows`. Both parts keep their order.
Rows hold_out(Rows& rows, int64_t count, uint64_t seed);

// Goes through some items epoch after epoch. An epoch's last step takes those that are left.
class StepOrder {
 public:
  // The batch size is cut to `count`. With a seed, each epoch is shuffled anew.
  StepOrder(int64_t count, int64_t batch_size, std::optional<uint64_t> seed);

  int64_t batch_size() const { return batch_size_; }
  int64_t steps_per_epoch() const;
  Items items_of_step(int64_t step);  // counted from 1

 private:
  int64_t batch_size_;
  std::optional<uint64_t> seed_;
  Items order_;
  int64_t epoch_ = -1;  // the one that order_ is for
};

}  // namespace temper
