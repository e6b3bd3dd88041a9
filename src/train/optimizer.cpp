#include "train/optimizer.h"

#include <algorithm>
#include <cmath>

#include "base/integers.h"
#include "base/stopwatch.h"
#include "train/optimizer_state.h"

namespace temper {

Optimizer::Optimizer(Backend& backend, const LoraSet& adapter, const Plan& plan,
                     const OptimizerOptions& options, Ranks& ranks)
    : backend_(backend), ranks_(ranks), adapter_(adapter), decay_(static_cast<float>(options.average_decay)) {
  const nn::Parameters& parameters = adapter.parameters();
  const nn::Parameter& all = parameters.all();
  const int64_t count = all.value.cols;
  const DType moment = plan.eight_bit_moments ? DType::kU8 : DType::kF32;
  update_ = {.values = all.value,
             .grads = all.grad,
             .first_moment = backend.allocate(moment, 1, count),
             .second_moment = backend.allocate(moment, 1, count),
             .working = parameters.has_working_copy() ? all.working : Tensor(),
             .norm_squared = backend.allocate(DType::kF32, 1, 1),
             .max_norm = static_cast<float>(options.max_grad_norm),
             .beta1 = static_cast<float>(options.beta1),
             .beta2 = static_cast<float>(options.beta2),
             .epsilon = static_cast<float>(options.epsilon),
             .weight_decay = static_cast<float>(options.weight_decay)};
  if (plan.eight_bit_moments)
    update_.moment_scales = backend.allocate(DType::kF32, 2, ceil_div(count, ops::kMomentBlock));
  if (decay_ > 0) decayed_sum_ = backend.allocate(DType::kF32, 1, count);
}

void Optimizer::prepare(const std::function<void()>& dry_run_passes) {
  backend_.prepare([&] {
    dry_run_passes();
    apply_gradients(0);
  });
  if (!decayed_sum_) return;
  backend_.run(ops::Copy{update_.values, decayed_sum_, true});
  backend_.run(ops::ScaleBiasCap{.x = decayed_sum_, .scale = 1 / (1 - decay_)});
}

void Optimizer::for_each_piece(const Tensor& vector, const std::function<void(const Tensor&)>& visit) {
  constexpr int64_t kPieceValues = 1 << 20;
  for (int64_t first = 0; first < vector.cols; first += kPieceValues)
    visit(vector.slice_cols(first, std::min(kPieceValues, vector.cols - first)));
}

// Through the host, which serves every backend and needs no MPI that knows GPUs.
void Optimizer::add_up_gradients() {
  for_each_piece(update_.grads, [&](const Tensor& piece) {
    exchanged_.resize(piece.cols);
    backend_.read(piece, DType::kF32, exchanged_.data());
    ranks_.sum(exchanged_);
    backend_.write(piece, exchanged_);
  });
}

double Optimizer::apply_gradients(double learning_rate) {
  update_.learning_rate = static_cast<float>(learning_rate);
  backend_.run(ops::SumOfSquares{update_.grads, update_.norm_squared});
  backend_.run(update_);
  const double norm = std::sqrt(backend_.read_floats(update_.norm_squared).front());
  if (decayed_sum_ && std::isfinite(norm)) {
    backend_.run(ops::ScaleBiasCap{.x = decayed_sum_, .scale = decay_});
    backend_.run(ops::Copy{update_.values, decayed_sum_, true});
  }
  return norm;
}

StepResult Optimizer::take_step(double learning_rate, int64_t tokens,
                                const std::function<Loss()>& add_gradients) {
  const Stopwatch watch;
  StepResult result{.loss = add_gradients(), .tokens = tokens};
  if (ranks_.are_several()) {
    const Stopwatch exchange;
    add_up_gradients();
    result.exchange_seconds = exchange.seconds();
  }
  result.grad_norm = apply_gradients(learning_rate);
  if (std::isfinite(result.grad_norm)) ++update_.step;
  result.seconds = watch.seconds();
  return result;
}

Adapter Optimizer::result() const {
  Adapter adapter = adapter_.read();
  if (!decayed_sum_) return adapter;
  for (const auto& [key, matrix] : matrices_in(decayed_sum_, *this)) {
    std::vector<float> values = backend_.read_floats(matrix);
    for (float& value : values) value *= 1 - decay_;
    adapter.tensors[key] = HostTensor::from_floats(std::move(values), {matrix.rows, matrix.cols});
  }
  return adapter;
}

}  // namespace temper
