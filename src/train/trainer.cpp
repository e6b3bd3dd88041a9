#include "train/trainer.h"

namespace temper {

Trainer::Trainer(Decoder& model, const Plan& plan, const OptimizerOptions& optimizer, Ranks& ranks)
    : Optimizer(model.backend(), model.adapter(), plan, optimizer, ranks), passes_(model, plan, ranks) {
  prepare([&] {
    passes_.dry_run(Task::kTrain);
    passes_.dry_run(Task::kEvaluate);
  });
}

StepResult Trainer::step(const Rows& rows, double learning_rate, uint64_t dropout_seed) {
  return take_step(learning_rate, count(rows).tokens,
                   [&] { return passes_.run(rows, Task::kTrain, dropout_seed); });
}

Plan plan_training(Backend& backend, const ModelSpec& model, const Workload& workload,
                   const PlanOptions& options) {
  return make_plan(backend, model, workload, options,
                   [](Decoder& decoder, const Plan& plan) { const Trainer trainer(decoder, plan); });
}

}  // namespace temper
