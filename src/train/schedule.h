#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "data/packing.h"

// Which rows and which learning rate each step gets. Both depend on the data and the seed, never on the
// device.
namespace temper {

// A linear warm-up, then a decay that would reach zero on the step after the last. No step has a rate of
// zero.
struct Schedule {
  double peak = 0;
  int64_t warmup = 0;
  int64_t steps = 0;
  std::string decay;  // "cosine", "linear" or "constant"

  double learning_rate(int64_t step) const;  // counted from 1
};

// Enough rows for a step to fill a GPU, but few enough for an epoch to have ten steps.
int64_t default_batch_size(const Rows& rows);

// Takes a seeded choice of `count` rows out of `rows`. Both parts keep their order.
Rows hold_out(Rows& rows, int64_t count, uint64_t seed);

// Goes through the rows epoch after epoch. An epoch's last step takes the rows that are left.
class RowOrder {
 public:
  // `batch_size` is at most the number of rows. With a seed, each epoch is shuffled anew.
  RowOrder(Rows rows, int64_t batch_size, std::optional<uint64_t> seed);

  int64_t steps_per_epoch() const;
  // The most tokens in any of the first `steps` steps, or of the first few thousand.
  int64_t most_tokens(int64_t steps);
  Rows rows_of_step(int64_t step);  // counted from 1

 private:
  Rows rows_;
  int64_t batch_size_;
  std::optional<uint64_t> seed_;
  Rows order_;
  int64_t epoch_ = -1;  // the one that order_ is for
};

}  // namespace temper
