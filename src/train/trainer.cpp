#include "train/trainer.h"

#include <cmath>

#include "base/integers.h"
#include "base/stopwatch.h"

namespace temper {

Trainer::Trainer(Decoder& model, const Plan& plan, const OptimizerOptions& optimizer)
    : backend_(model.backend()), passes_(model, plan) {
  const nn::Parameters& parameters = model.adapter().parameters();
  const nn::Parameter& all = parameters.all();
  const int64_t count = all.value.cols;
  const DType moment = plan.eight_bit_moments ? DType::kU8 : DType::kF32;
  update_ = {.values = all.value,
             .grads = all.grad,
             .first_moment = backend_.allocate(moment, 1, count),
             .second_moment = backend_.allocate(moment, 1, count),
             .working = parameters.has_working_copy() ? all.working : Tensor(),
             .norm_squared = backend_.allocate(DType::kF32, 1, 1),
             .max_norm = static_cast<float>(optimizer.max_grad_norm),
             .weight_decay = static_cast<float>(optimizer.weight_decay)};
  if (plan.eight_bit_moments)
    update_.moment_scales = backend_.allocate(DType::kF32, 2, ceil_div(count, ops::kMomentBlock));

  backend_.prepare([&] {
    passes_.rehearse(Task::kTrain);
    passes_.rehearse(Task::kEvaluate);
    apply_gradients(0);
  });
}

double Trainer::apply_gradients(double learning_rate) {
  update_.learning_rate = static_cast<float>(learning_rate);
  backend_.run(ops::SumOfSquares{update_.grads, update_.norm_squared});
  backend_.run(update_);
  return std::sqrt(backend_.read_floats(update_.norm_squared).front());
}

StepResult Trainer::step(const Rows& rows, double learning_rate) {
  const Stopwatch watch;
  StepResult result{.loss = passes_.run(rows, Task::kTrain), .tokens = count(rows).tokens};
  result.grad_norm = apply_gradients(learning_rate);
  if (std::isfinite(result.grad_norm)) ++update_.step;
  result.seconds = watch.seconds();
  return result;
}

Plan plan_training(Backend& backend, const Blueprint& model, const Workload& workload,
                   const PlanOptions& options) {
  return make_plan(backend, model, workload, options,
                   [](Decoder& decoder, const Plan& plan) { const Trainer trainer(decoder, plan); });
}

}  // namespace temper
