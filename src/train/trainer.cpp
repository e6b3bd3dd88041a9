#include "train/trainer.h"

#include <cmath>

#include "base/stopwatch.h"

namespace temper {

Trainer::Trainer(Decoder& model, const Workload& workload, const PlanOptions& plan,
                 const OptimizerOptions& optimizer)
    : model_(model) {
  Backend& backend = model.backend();
  const nn::Parameters& parameters = model.adapter().parameters();
  const nn::Parameter& all = parameters.all();
  update_ = {.values = all.value,
             .grads = all.grad,
             .first_moment = backend.allocate(DType::kF32, 1, all.value.cols),
             .second_moment = backend.allocate(DType::kF32, 1, all.value.cols),
             .working = parameters.has_working_copy() ? all.working : Tensor(),
             .norm_squared = backend.allocate(DType::kF32, 1, 1),
             .max_norm = static_cast<float>(optimizer.max_grad_norm),
             .weight_decay = static_cast<float>(optimizer.weight_decay)};
  model.allow_positions(workload.longest_row);
  plan_ = make_plan(backend, workload, plan, [&](const Plan& each) {
    rehearse_rows(model, each, workload.longest_row, Pass::kTrain);
    rehearse_rows(model, each, workload.longest_row, Pass::kEvaluate);
    apply_gradients(0);
  });
}

double Trainer::apply_gradients(double learning_rate) {
  Backend& backend = model_.backend();
  update_.learning_rate = static_cast<float>(learning_rate);
  backend.run(ops::SumOfSquares{update_.grads, update_.norm_squared});
  backend.run(update_);
  return std::sqrt(backend.read_floats(update_.norm_squared).front());
}

StepResult Trainer::step(const Rows& rows, double learning_rate) {
  const Stopwatch watch;
  StepResult result{.loss = run_rows(model_, plan_, rows, Pass::kTrain), .tokens = count(rows).tokens};
  result.grad_norm = apply_gradients(learning_rate);
  if (std::isfinite(result.grad_norm)) ++update_.step;
  result.seconds = watch.seconds();
  return result;
}

}  // namespace temper
