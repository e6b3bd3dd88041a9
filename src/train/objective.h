#pragma once

#include <functional>
#include <optional>

#include "base/random.h"
#include "plan/plan.h"
#include "train/metrics.h"

namespace temper {

// Indices of items. An item is what must share a pass through the model: a row, a preference pair, a prompt
// with its sampled answers, an image.
using Items = std::vector<int64_t>;

template <class T>
std::vector<T> select(const std::vector<T>& all, const Items& items) {
  std::vector<T> chosen;
  chosen.reserve(items.size());
  for (const int64_t item : items) chosen.push_back(all[item]);
  return chosen;
}

// The items of an optimiser step, or some held-out ones. Every rank has the same batch, and runs its share.
struct Batch {
  struct Capacity {
    int64_t tokens = 0;
    int64_t items = 0;
    int64_t path_tokens = 0;  // as in Plan. If this is not 0, `tokens` counts shared ones once
  };

  Task task = Task::kTrain;
  std::vector<int64_t> tokens;       // of each item
  std::vector<int64_t> shared;       // optional: how many of each item's first tokens the one before has too
  int64_t targets = 0;               // of all items: the loss is a mean over these
  std::optional<Capacity> packing;   // of a micro-batch. Without it, items go one at a time, in order
  std::vector<std::string> metrics;  // the names that `run` adds to
  // Takes a micro-batch through the model, and returns the sum of its losses. For Task::kTrain it also adds
  // the gradient of that sum over `targets`. That must take one backward pass, in which the ranks may start
  // to sum it. The items are indices into `tokens`.
  std::function<double(const Items& items, Metrics& metrics)> run;
};

// What a model is trained for, on some data. Construction takes any memory that the objective needs.
class Objective {
 public:
  virtual ~Objective() = default;

  // Runs the largest and the smallest pass of each kind, for Backend::prepare.
  virtual void dry_run() const = 0;
  // Of the training items or, for Task::kEvaluate, the held-out ones. Every rank makes the same calls, so the
  // objective may exchange data here, or generate it. `random` is the step's own stream.
  virtual Batch batch(Task task, const Items& items, Random& random) = 0;
};

}  // namespace temper
