#pragma once

#include "data/packing.h"
#include "models/decoder.h"
#include "train/plan.h"

namespace temper {

struct Loss {
  double sum = 0;  // negative log-likelihood, in nats
  int64_t targets = 0;

  double mean() const { return sum / static_cast<double>(targets); }
};

enum class Pass { kEvaluate, kTrain };

// The loss over all rows' targets. Pass::kTrain also adds the gradient of its mean to the adapter's
// gradients: every target weighs the same, however the rows fall into micro-batches. An evaluation that is
// interrupted (base/interrupt.h) stops, with no targets.
Loss run_rows(const Decoder& model, const Plan& plan, const Rows& rows, Pass pass);

// Does what run_rows does for its largest and its smallest micro-batch, for make_plan.
void rehearse_rows(const Decoder& model, const Plan& plan, int64_t longest_row, Pass pass);

// Plans and runs an evaluation.
Loss evaluate(Decoder& model, const Rows& rows, const PlanOptions& options);

}  // namespace temper
