#include "train/train_job.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/json.h"
#include "base/log.h"
#include "base/stopwatch.h"
#include "base/version.h"
#include "formats/checkpoint.h"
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

// A dry run downloads no weights.
Blueprint blueprint_of(const TrainOptions& options, const ModelSource& source, const DecoderConfig& config) {
  if (!options.dry_run || std::filesystem::exists(source.folder / kWeightsFile) ||
      std::filesystem::exists(source.folder / kWeightsIndexFile)) {
    return open_blueprint(source, config);
  }
  inform("The weights are not here, so the plan is for a 16-bit checkpoint of this shape");
  return {config, random_weights(0),
          source.adapter ? std::optional(read_adapter(*source.adapter)) : std::nullopt};
}

Blueprint with_starting_adapter(const TrainOptions& options, const ModelSource& source, Blueprint model) {
  const int64_t rank = options.rank.value_or(kDefaultRank);
  if (!model.adapter)
    model.adapter = new_adapter(model.config, rank, options.alpha.value_or(rank), options.seed);
  Adapter& adapter = *model.adapter;
  if (options.rank.value_or(adapter.rank) != adapter.rank ||
      options.alpha.value_or(adapter.alpha) != adapter.alpha) {
    fail("{}: this adapter has rank {} and alpha {}, which --rank and --alpha cannot change",
         source.adapter->string(), adapter.rank, adapter.alpha);
  }
  if (adapter.dropout > 0) warn("{}: its lora_dropout is not applied", source.adapter->string());
  adapter.base_model = source.name;
  adapter.base_revision = source.revision;
  return model;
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
        folder_(options.dry_run ? std::nullopt
                                : std::make_optional<RunFolder>(options.output, options.overwrite)),
        source_(find_model(options.model, options.adapter,
                           options.dry_run ? ModelFiles::kTokenizer : ModelFiles::kAll)),
        blueprint_(with_starting_adapter(options, source_, blueprint_of(options, source_, source_.config()))),
        codec_(open_codec(source_)),
        max_length_(resolve_max_length(options.max_length, blueprint_.config.context)),
        data_(options, codec_, max_length_),
        counts_(count(data_.train)),
        batch_size_(std::min<int64_t>(options.batch_size.value_or(default_batch_size(data_.train)),
                                      std::ssize(data_.train))),
        order_(data_.train, batch_size_, options.shuffle ? std::optional(options.seed) : std::nullopt),
        schedule_(schedule_of(options, order_)),
        backend_(open_device(options.device)),
        plan_(make_plan()) {
    announce();
  }

  void report(const PlanReport& to) const { to(plan_, *backend_, blueprint_.config); }

  TrainResult run() {
    const auto model = load_model(*backend_, blueprint_, plan_, Task::kTrain);
    blueprint_.adapter.reset();
    Trainer trainer(*model, plan_, options_.optimizer);

    TrainResult result;
    result.valid_loss_before = held_out_loss(trainer, "before");
    folder_->start();
    const InterruptWatch watch;
    take_steps(trainer, result);
    result.valid_loss_after = held_out_loss(trainer, "after");
    result.interrupted = interrupted();
    result.peak_bytes = backend_->peak_bytes();
    if (result.valid_loss_after > result.valid_loss_before)
      warn("the held-out loss has risen: try a lower --lr or fewer steps");

    const Adapter adapter = model->adapter().read();
    folder_->finish(adapter, record(adapter, result));
    inform("{} to {}",
           result.interrupted ? fmt::format("Interrupted: saved the adapter as of step {}", result.steps)
                              : "Saved the adapter",
           options_.output);
    return result;
  }

 private:
  Plan make_plan() {
    const RowCounts valid = count(data_.valid);
    const int64_t longest = std::max(counts_.longest, valid.longest);
    PlanOptions options = options_.plan;
    options.quantize = resolve_quantization(options_.quantize, source_, blueprint_);
    return plan_training(*backend_, blueprint_,
                         {Task::kTrain, longest, std::min(counts_.shortest, valid.shortest), batch_size_,
                          std::max(longest, order_.most_tokens(schedule_.steps))},
                         options);
  }

  void announce() const {
    int64_t parameters = 0;
    for (const auto& [key, tensor] : blueprint_.adapter->tensors) parameters += tensor.count();
    inform("Data: {} rows to train on ({} tokens, {} of them targets; the longest has {}) and {} held out",
           data_.train.size(), counts_.tokens, counts_.targets, counts_.longest, data_.valid.size());
    inform("Training {} parameters: {} steps of {} rows ({:.2f} epochs), peak learning rate {:g}", parameters,
           schedule_.steps, batch_size_,
           static_cast<double>(schedule_.steps) / static_cast<double>(order_.steps_per_epoch()),
           schedule_.peak);
    inform("Plan: {} {}", name_of(backend_->activation_type()), describe(plan_, blueprint_.config));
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
      folder_->add_metrics({{"step", step},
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

  Json record(const Adapter& adapter, const TrainResult& result) const {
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
          {"optimizer", plan_.eight_bit_moments ? "adamw8bit" : "adamw"},
          {"lr", schedule_.peak},
          {"warmup", schedule_.warmup},
          {"schedule", schedule_.decay},
          {"weight_decay", options_.optimizer.weight_decay},
          {"max_grad_norm", options_.optimizer.max_grad_norm}}},
        {"base",
         {{"model", source_.name},
          {"revision", source_.revision.empty() ? Json() : Json(source_.revision)},
          {"quantize", quantization_name(plan_.placement.quantize)}}},
        {"template", codec_.has_chat_template() ? Json(codec_.chat_template_source()) : Json()},
        {"data",
         {{"file", std::filesystem::absolute(options_.data).string()},
          {"rows_read", data_.main.rows_read},
          {"rows_cut", data_.main.rows_cut},
          {"rows_without_targets", data_.main.rows_without_targets},
          {"rows_trained", data_.train.size()},
          {"rows_held_out", data_.valid.size()},
          {"tokens", counts_.tokens},
          {"targets", counts_.targets},
          {"fingerprint", fingerprint(data_.train)}}},
        {"plan", to_json(plan_, *backend_, blueprint_.config)},
        {"result", to_json(result)}};
  }

  const TrainOptions& options_;
  std::optional<RunFolder> folder_;
  ModelSource source_;
  Blueprint blueprint_;
  TextCodec codec_;
  int64_t max_length_;
  TrainData data_;
  RowCounts counts_;
  int64_t batch_size_;
  RowOrder order_;
  Schedule schedule_;
  std::unique_ptr<Backend> backend_;
  Plan plan_;
};

}  // namespace

TrainResult train(const TrainOptions& options) { return Job(options).run(); }

void dry_run(const TrainOptions& options, const PlanReport& report) { Job(options).report(report); }

Json to_json(const TrainResult& result) {
  return {{"steps", result.steps},
          {"interrupted", result.interrupted},
          {"loss", or_null(result.loss)},
          {"valid_loss_before", or_null(result.valid_loss_before)},
          {"valid_loss_after", or_null(result.valid_loss_after)},
          {"peak_bytes", result.peak_bytes}};
}

}  // namespace temper
