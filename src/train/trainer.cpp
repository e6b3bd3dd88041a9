#include "train/trainer.h"

#include <algorithm>
#include <numeric>

#include "base/interrupt.h"
#include "base/log.h"
#include "base/stopwatch.h"
#include "train/dealing.h"

namespace temper {
namespace {

// Adds this rank's share of `batch` to `loss`. False if an evaluation was interrupted.
bool add_share(const Batch& batch, Ranks& ranks, Loss& loss,
               const std::function<void()>& before_last = nullptr) {
  loss.targets += batch.targets;
  for (const std::string& name : batch.metrics) loss.metrics.declare(name);
  const std::vector<Items> micro_batches =
      micro_batches_of(batch, shares_of(batch, ranks.size())[ranks.rank()]);
  for (size_t i = 0; i < micro_batches.size(); ++i) {
    ranks.stop_if_interrupted();
    if (batch.task == Task::kEvaluate && interrupted()) return false;
    if (batch.task == Task::kEvaluate && i > 0)
      show_progress(fmt::format("Evaluating: {}%", 100 * i / micro_batches.size()));
    if (before_last && i + 1 == micro_batches.size()) before_last();
    loss.sum += batch.run(micro_batches[i], loss.metrics);
  }
  return true;
}

Loss sum_over(Ranks& ranks, Loss loss) {
  loss.sum = ranks.sum(loss.sum);
  loss.metrics.sum_over(ranks);
  return loss;
}

}  // namespace

Loss run_batch(const Batch& batch, Ranks& ranks) {
  Loss loss;
  return add_share(batch, ranks, loss) ? sum_over(ranks, std::move(loss)) : Loss();
}

Trainer::Trainer(const Trainables& trainables, Objective& objective, const Plan& plan,
                 const OptimizerOptions& options, Ranks& ranks, Communicator* communicator)
    : objective_(objective),
      ranks_(ranks),
      optimizer_(trainables, options, plan.eight_bit_moments),
      gradient_sum_(trainables, ranks, communicator) {
  trainables.backend.prepare([&] {
    objective.dry_run();
    optimizer_.dry_run();
  });
  optimizer_.start_average();
}

StepResult Trainer::step(const Items& items, Random random, double learning_rate) {
  const Stopwatch watch;
  StepResult result = step(objective_.batch(Task::kTrain, items, random), learning_rate);
  result.seconds = watch.seconds();  // with the making of the batch
  return result;
}

StepResult Trainer::step(const Batch& batch, double learning_rate) {
  const Stopwatch watch;
  StepResult result{.tokens = std::reduce(batch.tokens.begin(), batch.tokens.end())};
  result.exchange_seconds = gradient_sum_.after(
      [&](const auto& before_last) { add_share(batch, ranks_, result.loss, before_last); });
  result.loss = sum_over(ranks_, std::move(result.loss));
  result.grad_norm = optimizer_.step(learning_rate);
  result.seconds = watch.seconds();
  return result;
}

Loss Trainer::evaluate(int64_t count, int64_t batch_size) {
  Loss loss;
  Random random(0);  // the same at every evaluation
  for (int64_t first = 0; first < count; first += batch_size) {
    Items items(std::min(batch_size, count - first));
    std::iota(items.begin(), items.end(), first);
    if (!add_share(objective_.batch(Task::kEvaluate, items, random), ranks_, loss)) return {};
  }
  return sum_over(ranks_, std::move(loss));
}

}  // namespace temper
