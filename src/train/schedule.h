#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "data/text/packing.h"

// Which rows and which learning rate each step gets. Both depend on the data and the seed, never on the
// device.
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

// Each rank's rows, in their order, with about as many tokens for each. Some may get none.
std::vector<Rows> shares_of(const Rows& rows, int ranks);

// Goes through the places of some rows epoch after epoch. An epoch's last step takes those that are left.
class StepOrder {
 public:
  // `batch_size` is at most `count`. With a seed, each epoch is shuffled anew.
  StepOrder(int64_t count, int64_t batch_size, std::optional<uint64_t> seed);

  int64_t batch_size() const { return batch_size_; }
  int64_t steps_per_epoch() const;
  std::span<const int64_t> places_of_step(int64_t step);  // counted from 1; good until the next call

 private:
  int64_t batch_size_;
  std::optional<uint64_t> seed_;
  std::vector<int64_t> order_;
  int64_t epoch_ = -1;  // the one that order_ is for
};

class RowOrder : public StepOrder {
 public:
  RowOrder(Rows rows, int64_t batch_size, std::optional<uint64_t> seed);

  // The most tokens that a rank has in any of the first `steps` steps, or of the first few thousand.
  int64_t most_tokens(int64_t steps, int ranks = 1);
  Rows rows_of_step(int64_t step);

 private:
  Rows rows_;
};

}  // namespace temper
