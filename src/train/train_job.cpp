#include "train/train_job.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/json.h"
#include "base/log.h"
#include "base/stopwatch.h"
#include "base/version.h"
#include "models/model_source.h"
#include "train/run_folder.h"
#include "train/schedule.h"
#include "train/train_data.h"

namespace temper {
namespace {

constexpr int kMostSkipsInARow = 3;

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

[[noreturn]] void fail_not_finite(std::string_view what, bool untrained) {
  fail("{} is not finite, so no adapter is saved: {}, or run `temper doctor`", what,
       untrained ? "check the model's weights" : "lower --lr");
}

std::optional<Adapter> starting_adapter(const TrainOptions& options, const ModelSource& source) {
  if (!source.adapter) return std::nullopt;
  Adapter adapter = read_adapter(*source.adapter);
  if (options.rank.value_or(adapter.rank) != adapter.rank ||
      options.alpha.value_or(adapter.alpha) != adapter.alpha) {
    fail("{}: this adapter has rank {} and alpha {}, which --rank and --alpha cannot change",
         source.adapter->string(), adapter.rank, adapter.alpha);
  }
  if (adapter.dropout > 0) warn("{}: its lora_dropout is not applied", source.adapter->string());
  return adapter;
}

Schedule schedule_of(const TrainOptions& options, const RowOrder& order) {
  const int64_t steps = options.steps.value_or(options.epochs * order.steps_per_epoch());
  if (options.warmup > steps) warn("the warm-up of {} steps outlasts the run's {}", *options.warmup, steps);
  return {options.learning_rate, options.warmup.value_or(std::min<int64_t>(steps / 10, 100)), steps,
          options.schedule};
}

// The members are in the order of their cost, so that most mistakes show before the weights are loaded.
class Job {
 public:
  explicit Job(const TrainOptions& options)
      : options_(options),
        folder_(options.output, options.overwrite),
        source_(find_model(options.model, options.adapter, ModelFiles::kAll)),
        config_(source_.config()),
        start_(starting_adapter(options, source_)),
        codec_(open_codec(source_)),
        max_length_(resolve_max_length(options.max_length, config_.context)),
        data_(options, codec_, max_length_),
        batch_size_(std::min<int64_t>(options.batch_size.value_or(default_batch_size(data_.train)),
                                      std::ssize(data_.train))),
        order_(data_.train, batch_size_, options.shuffle ? std::optional(options.seed) : std::nullopt),
        schedule_(schedule_of(options, order_)),
        backend_(open_device(options.device)),
        model_(load_base(*backend_, source_, config_)) {}

  TrainResult run() {
    attach_adapter();
    const int64_t longest = std::max(count(data_.train).longest, count(data_.valid).longest);
    Trainer trainer(*model_, {longest, std::max(longest, order_.most_tokens())}, options_.plan,
                    options_.optimizer);
    announce(trainer.plan());

    TrainResult result;
    result.valid_loss_before = held_out_loss(trainer, "before");
    folder_.start();
    const InterruptWatch watch;
    take_steps(trainer, result);
    result.valid_loss_after = held_out_loss(trainer, "after");
    result.interrupted = interrupted();
    if (result.valid_loss_after > result.valid_loss_before)
      warn("the held-out loss has risen: try a lower --lr or fewer steps");

    const Adapter adapter = model_->adapter().read();
    folder_.finish(adapter, record(adapter, trainer.plan(), result));
    inform("{} to {}",
           result.interrupted ? fmt::format("Interrupted: saved the adapter as of step {}", result.steps)
                              : "Saved the adapter",
           options_.output);
    return result;
  }

 private:
  void attach_adapter() {
    const int64_t rank = options_.rank.value_or(kDefaultRank);
    Adapter adapter =
        start_ ? *std::exchange(start_, {})
               : new_adapter(model_->linears(), rank, options_.alpha.value_or(rank), options_.seed);
    adapter.base_model = source_.name;
    adapter.base_revision = source_.revision;
    model_->attach(std::move(adapter), true);
  }

  void announce(const Plan& plan) const {
    const RowCounts counts = count(data_.train);
    inform("Data: {} rows to train on ({} tokens, {} of them targets; the longest has {}) and {} held out",
           data_.train.size(), counts.tokens, counts.targets, counts.longest, data_.valid.size());
    inform("Training {} parameters: {} steps of {} rows ({:.2f} epochs), peak learning rate {:g}",
           model_->adapter().parameter_count(), schedule_.steps, batch_size_,
           static_cast<double>(schedule_.steps) / static_cast<double>(order_.steps_per_epoch()),
           schedule_.peak);
    inform("Plan: {} micro-batches of up to {} tokens in {}{}", name_of(backend_->activation_type()),
           plan.micro_batch_tokens, format_bytes(plan.workspace_bytes),
           plan.recompute ? ", recomputing each layer to save memory" : "");
  }

  std::optional<double> held_out_loss(const Trainer& trainer, std::string_view when) const {
    const Loss loss = trainer.evaluate(data_.valid);
    if (loss.targets == 0) return std::nullopt;
    if (!std::isfinite(loss.sum))
      fail_not_finite(fmt::format("the held-out loss {} training", when), when == "before");
    inform("Held-out loss {}: {:.4f}", when, loss.mean());
    return loss.mean();
  }

  void take_steps(Trainer& trainer, TrainResult& result) {
    const Stopwatch clock;
    int skips_in_a_row = 0;
    for (int64_t step = 1; step <= schedule_.steps && !interrupted(); ++step) {
      const double learning_rate = schedule_.learning_rate(step);
      const StepResult taken = trainer.step(order_.rows_of_step(step), learning_rate);
      folder_.add_metrics({{"step", step},
                           {"loss", taken.loss.mean()},
                           {"grad_norm", taken.grad_norm},
                           {"lr", learning_rate},
                           {"tokens_per_s", taken.tokens_per_second()},
                           {"tokens", taken.tokens},
                           {"targets", taken.loss.targets}});
      skips_in_a_row = std::isfinite(taken.grad_norm) ? 0 : skips_in_a_row + 1;
      if (skips_in_a_row > 0) warn("step {} was skipped: its gradient is not finite", step);
      if (skips_in_a_row == kMostSkipsInARow || (skips_in_a_row > 0 && step == schedule_.steps)) {
        fail_not_finite(fmt::format("the gradient of step {}", step), skips_in_a_row == step);
      }
      result.steps = step;
      result.loss = taken.loss.mean();
      const double seconds_left =
          clock.seconds() / static_cast<double>(step) * static_cast<double>(schedule_.steps - step);
      show_progress(fmt::format("step {}/{}  loss {:.4f}  {:.0f} tokens/s  {}  {} left", step,
                                schedule_.steps, *result.loss, taken.tokens_per_second(),
                                format_bytes(backend_->peak_bytes()), format_duration(seconds_left)),
                    step == schedule_.steps);
    }
  }

  Json record(const Adapter& adapter, const Plan& plan, const TrainResult& result) const {
    const RowCounts counts = count(data_.train);
    return {
        {"format_version", kRunFormatVersion},
        {"temper_version", version()},
        {"options",
         {{"steps", schedule_.steps},
          {"batch_size", batch_size_},
          {"max_length", max_length_},
          {"valid", options_.valid.empty() ? Json() : Json(options_.valid)},
          {"shuffle", options_.shuffle},
          {"seed", options_.seed},
          {"rank", adapter.rank},
          {"alpha", adapter.alpha},
          {"adapter", source_.adapter ? Json(std::filesystem::absolute(*source_.adapter).string()) : Json()},
          {"optimizer", "adamw"},
          {"lr", schedule_.peak},
          {"warmup", schedule_.warmup},
          {"schedule", schedule_.decay},
          {"weight_decay", options_.optimizer.weight_decay},
          {"max_grad_norm", options_.optimizer.max_grad_norm}}},
        {"base",
         {{"model", source_.name},
          {"revision", source_.revision.empty() ? Json() : Json(source_.revision)},
          {"quantize", "none"}}},
        {"template", codec_.has_chat_template() ? Json(codec_.chat_template_source()) : Json()},
        {"data",
         {{"file", std::filesystem::absolute(options_.data).string()},
          {"rows_read", data_.main.rows_read},
          {"rows_cut", data_.main.rows_cut},
          {"rows_without_targets", data_.main.rows_without_targets},
          {"rows_trained", data_.train.size()},
          {"rows_held_out", data_.valid.size()},
          {"tokens", counts.tokens},
          {"targets", counts.targets},
          {"fingerprint", fingerprint(data_.train)}}},
        {"plan",
         {{"device", backend_->info().id},
          {"device_name", backend_->info().name},
          {"activations", name_of(backend_->activation_type())},
          {"micro_batch_tokens", plan.micro_batch_tokens},
          {"recompute", plan.recompute ? "full" : "none"},
          {"workspace_bytes", plan.workspace_bytes}}},
        {"result", to_json(result)}};
  }

  const TrainOptions& options_;
  RunFolder folder_;
  ModelSource source_;
  DecoderConfig config_;
  std::optional<Adapter> start_;
  TextCodec codec_;
  int64_t max_length_;
  TrainData data_;
  int64_t batch_size_;
  RowOrder order_;
  Schedule schedule_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Decoder> model_;
};

}  // namespace

TrainResult train(const TrainOptions& options) { return Job(options).run(); }

Json to_json(const TrainResult& result) {
  return {{"steps", result.steps},
          {"interrupted", result.interrupted},
          {"loss", or_null(result.loss)},
          {"valid_loss_before", or_null(result.valid_loss_before)},
          {"valid_loss_after", or_null(result.valid_loss_after)}};
}

}  // namespace temper
