#include "train/loss.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/log.h"

namespace temper {
namespace {

double run_batch(const Decoder& model, const Plan& plan, const TokenBatch& batch, Pass pass,
                 float gradient_scale) {
  nn::Tape tape(model.backend(), plan.micro_batch_tokens, pass == Pass::kTrain);
  const Tensor losses = model.losses(tape, batch, gradient_scale, {.recompute = plan.recompute});
  tape.backward();
  const std::vector<float> values = model.backend().read_floats(losses);
  return std::accumulate(values.begin(), values.end(), 0.0);
}

}  // namespace

Loss run_rows(const Decoder& model, const Plan& plan, const Rows& rows, Pass pass) {
  Loss loss{0, count(rows).targets};
  const std::vector<Rows> groups = split_to_fit(rows, plan.micro_batch_tokens);
  for (size_t i = 0; i < groups.size(); ++i) {
    if (pass == Pass::kEvaluate && interrupted()) return {};
    if (pass == Pass::kEvaluate && i > 0)
      show_progress(fmt::format("Evaluating: {}%", 100 * i / groups.size()));
    loss.sum += run_batch(model, plan, pack(groups[i]), pass, 1 / static_cast<float>(loss.targets));
  }
  return loss;
}

void rehearse_rows(const Decoder& model, const Plan& plan, int64_t longest_row, Pass pass) {
  for (const int64_t tokens : {plan.micro_batch_tokens, int64_t{1}}) {
    TokenBatch batch;
    while (batch.size() < tokens)
      batch.add_sequence(std::vector<int32_t>(std::min(longest_row, tokens - batch.size())));
    batch.outputs.resize(tokens);
    batch.labels.resize(tokens);
    run_batch(model, plan, batch, pass, 1);
  }
}

Loss evaluate(Decoder& model, const Rows& rows, const PlanOptions& options) {
  const RowCounts counts = count(rows);
  model.allow_positions(counts.longest);
  const Plan plan =
      make_plan(model.backend(), {counts.longest, counts.tokens}, options,
                [&](const Plan& each) { rehearse_rows(model, each, counts.longest, Pass::kEvaluate); });
  const Loss loss = run_rows(model, plan, rows, Pass::kEvaluate);
  if (!std::isfinite(loss.sum))
    fail("the loss is not finite: the model's weights or its adapter are damaged");
  return loss;
}

}  // namespace temper
