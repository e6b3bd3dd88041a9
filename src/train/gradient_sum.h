#pragma once

#include <functional>
#include <vector>

#include "backend/communicator.h"
#include "models/trainables.h"
#include "ranks/ranks.h"

namespace temper {

// Adds up the ranks' gradients: on the device if they have a communicator, and else through the host.
class GradientSum {
 public:
  GradientSum(const Trainables& trainables, Ranks& ranks, Communicator* communicator);

  // Finds this rank's gradients. It calls `before_last` ahead of its last micro-batch, if it has any.
  using Passes = std::function<void(const std::function<void()>& before_last)>;
  // Leaves the sums in the gradients, and returns the seconds that it waited for them after `passes`. If it
  // throws, the gradients are of no use.
  double after(const Passes& passes);

 private:
  // What one all-reduce takes. It is ready once the last backward pass has gone through `layer`.
  struct Bucket {
    Tensor gradients;
    int64_t layer = -1;  // -1 for the end of the pass
  };

  void through_host();
  void beside(const Passes& passes);

  const Trainables& trainables_;
  Ranks& ranks_;
  Communicator* communicator_;
  std::vector<Bucket> buckets_;   // in the order of their sums, which depends on no rank's plan
  std::vector<float> exchanged_;  // a piece of the gradients
};

}  // namespace temper
