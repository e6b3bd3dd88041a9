#include "train/train_job.h"

#include <fmt/ranges.h>

#include <cmath>
#include <cstdlib>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "base/stopwatch.h"
#include "train/optimizer_state.h"
#include "train/resuming.h"
#include "train/run_folder.h"
#include "train/run_state.h"
#include "train/train_setup.h"

namespace temper {
namespace {

constexpr int kMostSkipsInARow = 3;

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

// Resuming would only bring it about again.
class Diverged : public Error {
 public:
  Diverged(std::string_view what, bool untrained)
      : Error(fmt::format("{} is not finite, so no adapter is saved: {}, or run `temper doctor`", what,
                          untrained ? "check the model's weights" : "lower --lr")) {}
};

void refuse_changes(const Json& before, const Json& now, const std::string& run) {
  const std::vector<std::string> changes = changes_between(before, now);
  if (changes.empty()) return;
  fail("{}: cannot resume, since {}. Undo that, or start again with --overwrite in place of --resume", run,
       fmt::join(changes, "; "));
}

void announce_plan(const Plan& plan, const Backend& backend, const DecoderConfig& config) {
  inform("Plan: {} {}", name_of(backend.activation_type()), describe(plan, config));
}

TrainResult finished_result(const Json& record) {
  const Json& stored = record.at("result");
  const auto number = [&](const char* key) {
    return stored.value(key, Json()).is_number() ? std::optional(stored.at(key).get<double>()) : std::nullopt;
  };
  const auto whole = [&](const char* key) { return static_cast<int64_t>(number(key).value_or(0)); };
  return {.steps = whole("steps"),
          .skipped_steps = whole("skipped_steps"),
          .peak_bytes = whole("peak_bytes"),
          .loss = number("loss"),
          .valid_loss_before = number("valid_loss_before"),
          .valid_loss_after = number("valid_loss_after"),
          .best_step = number("best_step") ? std::optional(whole("best_step")) : std::nullopt,
          .best_valid_loss = number("best_valid_loss")};
}

// A run on its device, from its first step or from its checkpoint.
class Job {
 public:
  Job(TrainSetup& setup, RunFolder& folder)
      : options_(setup.options), setup_(setup), folder_(folder), record_(setup.record()) {}

  TrainResult run(std::optional<RunState> saved, const DeviceOpener& open) {
    try {
      start(saved, open);
      saved.reset();
      const InterruptWatch watch;
      take_steps();
      return finish();
    } catch (const Diverged&) {
      throw;
    } catch (const Error& error) {
      if (!saved_step_) throw;
      fail("{}; the same command with --resume continues from the checkpoint of step {}", error.what(),
           *saved_step_);
    }
  }

 private:
  // Nothing in the folder is touched until the model is loaded and the checkpoint, if any, is accepted.
  void start(const std::optional<RunState>& saved, const DeviceOpener& open) {
    if (saved) {
      refuse_changes(saved->record, record_, options_.output);
      setup_.blueprint.adapter->tensors = saved->trained;
      setup_.blueprint.adapter->source = folder_.checkpoint();
    } else if (options_.resume) {
      inform("{} has no checkpoint, so the run starts from step 1", options_.output);
    }
    backend_ = open(options_.device);
    choose_plan(saved);
    load();
    if (saved) {
      refuse_changes(saved->record, record_, options_.output);  // now with the weights
      restore(*saved);
    } else {
      progress_.valid_loss_before = held_out_loss("before");
    }
    folder_.start(saved ? saved->metrics : "");
  }

  void choose_plan(const std::optional<RunState>& saved) {
    const DecoderConfig& config = setup_.blueprint.config;
    const std::optional<Plan> stored =
        saved ? reusable_plan(saved->execution, *backend_, options_, config, setup_.most_tokens)
              : std::nullopt;
    plan_ = stored ? *stored : setup_.make_plan(*backend_);
    plan_.placement.quantize = setup_.quantize;
    setup_.announce();
    announce_plan(plan_, *backend_, config);
  }

  void load() {
    Blueprint& blueprint = setup_.blueprint;
    auto noting = std::make_unique<FingerprintedWeights>(std::move(blueprint.weights));
    const FingerprintedWeights& weights = *noting;
    blueprint.weights = std::move(noting);
    model_ = load_model(*backend_, blueprint, plan_, Task::kTrain);
    record_["base"]["weights_fingerprint"] = weights.fingerprint();
    blueprint.adapter.reset();
    trainer_.emplace(*model_, plan_, options_.optimizer);
  }

  void restore(const RunState& saved) {
    naming(folder_.checkpoint().string(), [&] {
      write_optimizer_state(*backend_, model_->adapter(), trainer_->optimizer(), saved.optimizer);
    });
    progress_ = saved.progress;
    trainer_->set_steps_applied(progress_.step - progress_.skipped_steps);
    // Copied, so that the file's space comes free when it is replaced.
    for (const auto& [key, tensor] : saved.best)
      best_[key] = HostTensor::from_floats(tensor.to_floats(), tensor.shape);
    saved_step_ = progress_.step;
    inform("Resuming after step {} of {}", progress_.step, setup_.schedule.steps);
  }

  // Whatever is due after a step comes before the next, so an evaluation that an interrupt cut short is made
  // up for after a resume.
  void take_steps() {
    const Stopwatch clock;
    const int64_t first = progress_.step;
    since_save_ = {};
    for (;;) {
      if (evaluation_is_due()) evaluate();
      if (progress_.step >= setup_.schedule.steps || interrupted()) return;
      if (progress_.step > first && save_is_due()) save();
      const StepResult taken = take_step();
      const int64_t left = setup_.schedule.steps - progress_.step;
      const double seconds_left =
          clock.seconds() / static_cast<double>(progress_.step - first) * static_cast<double>(left);
      show_progress(fmt::format("step {}/{}  loss {:.4f}  {:.0f} tokens/s  {}  {} left", progress_.step,
                                setup_.schedule.steps, taken.loss.mean(), taken.tokens_per_second(),
                                format_bytes(backend_->peak_bytes()), format_duration(seconds_left)),
                    left == 0);
    }
  }

  StepResult take_step() {
    const int64_t step = progress_.step + 1;
    const double learning_rate = setup_.schedule.learning_rate(step);
    const StepResult taken = trainer_->step(setup_.order.rows_of_step(step), learning_rate);
    folder_.add_metrics({{"step", step},
                         {"loss", taken.loss.mean()},
                         {"grad_norm", taken.grad_norm},
                         {"lr", learning_rate},
                         {"tokens_per_s", taken.tokens_per_second()},
                         {"tokens", taken.tokens},
                         {"targets", taken.loss.targets}});
    progress_.step = step;
    progress_.loss = taken.loss.mean();
    if (std::isfinite(taken.grad_norm)) {
      progress_.skips_in_a_row = 0;
      return taken;
    }
    warn("step {} was skipped: its gradient is not finite", step);
    ++progress_.skipped_steps;
    if (++progress_.skips_in_a_row == kMostSkipsInARow || step == setup_.schedule.steps)
      throw Diverged(fmt::format("the gradient of step {}", step), progress_.skips_in_a_row == step);
    return taken;
  }

  // Empty if no rows are held out, or after an interrupt.
  std::optional<double> held_out_loss(std::string_view when) const {
    const Loss loss = trainer_->evaluate(setup_.data.valid);
    if (loss.targets == 0) return std::nullopt;
    if (!std::isfinite(loss.sum)) {
      if (progress_.step == 0) throw Diverged("the held-out loss before training", true);
      throw Diverged(fmt::format("the held-out loss after step {}", progress_.step), false);
    }
    inform("Held-out loss {}: {:.4f}", when, loss.mean());
    return loss.mean();
  }

  bool has_evaluated() const {
    return !progress_.valid_losses.empty() && progress_.valid_losses.back().step == progress_.step;
  }

  bool evaluation_is_due() const {
    const int64_t step = progress_.step;
    return step > 0 && !has_evaluated() &&
           (step == setup_.schedule.steps || (setup_.eval_every > 0 && step % setup_.eval_every == 0));
  }

  void evaluate() {
    const int64_t step = progress_.step;
    const auto loss =
        held_out_loss(step == setup_.schedule.steps ? "after" : fmt::format("at step {}", step));
    if (!loss) return;
    progress_.valid_losses.push_back({step, *loss});
    if (progress_.best()->step == step) best_ = model_->adapter().read().tensors;
  }

  bool save_is_due() const {
    if (!options_.save_every) return since_save_.seconds() >= options_.save_seconds;
    return *options_.save_every > 0 && progress_.step % *options_.save_every == 0;
  }

  void save() {
    write_run_state(folder_.checkpoint(),
                    {record_, execution_of(plan_, *backend_, options_.device), progress_, folder_.metrics(),
                     model_->adapter().read().tensors, best_,
                     read_optimizer_state(*backend_, model_->adapter(), trainer_->optimizer())});
    saved_step_ = progress_.step;
    since_save_ = {};
  }

  TrainResult result() const {
    TrainResult result{.steps = progress_.step,
                       .skipped_steps = progress_.skipped_steps,
                       .interrupted = interrupted(),
                       .peak_bytes = backend_->peak_bytes(),
                       .loss = progress_.loss,
                       .valid_loss_before = progress_.valid_loss_before};
    if (progress_.step == setup_.schedule.steps && has_evaluated())
      result.valid_loss_after = progress_.valid_losses.back().loss;
    if (const auto best = progress_.best()) {
      result.best_step = best->step;
      result.best_valid_loss = best->loss;
    }
    return result;
  }

  TrainResult finish() {
    const TrainResult outcome = result();
    if (outcome.valid_loss_after > outcome.valid_loss_before)
      warn("the held-out loss has risen: try a lower --lr or fewer steps");
    const bool keep_checkpoint = outcome.interrupted || options_.save_every > 0;
    try {
      if (keep_checkpoint) save();
    } catch (const Error& error) {
      warn("{}", error.what());  // there may still be room for the adapter, which is smaller
    }
    if (!saved_step_) folder_.remove_checkpoint();  // that of a run which this one replaces
    write_adapters(outcome);
    if (!keep_checkpoint) folder_.remove_checkpoint();

    inform("{} to {}",
           outcome.interrupted ? fmt::format("Interrupted: saved the adapter as of step {}", outcome.steps)
                               : "Saved the adapter",
           options_.output);
    if (outcome.interrupted && saved_step_) {
      inform("The same command with --resume continues from step {}", *saved_step_);
    } else if (outcome.best_step && *outcome.best_step != outcome.steps) {
      inform("The held-out loss was lowest at step {} ({:.4f}): that adapter is in {}", *outcome.best_step,
             *outcome.best_valid_loss, (Path(options_.output) / "best").string());
    }
    return outcome;
  }

  void write_adapters(const TrainResult& outcome) {
    const Adapter adapter = model_->adapter().read();
    Json record = record_;
    record["plan"] = to_json(plan_, *backend_, setup_.blueprint.config);
    if (const auto best = progress_.best()) {
      Adapter at_best = adapter;
      at_best.tensors = best_;
      record["result"] = {{"steps", best->step}, {"valid_loss_after", best->loss}};
      folder_.write_best(at_best, record);
    } else {
      folder_.remove_best();
    }
    record["result"] = to_json(outcome);
    record["result"]["valid_losses"] = to_json(progress_.valid_losses);
    folder_.finish(adapter, record);
  }

  const TrainOptions& options_;
  TrainSetup& setup_;
  RunFolder& folder_;
  Json record_;
  std::unique_ptr<Backend> backend_;
  Plan plan_;
  std::unique_ptr<Decoder> model_;
  std::optional<Trainer> trainer_;
  Progress progress_;
  TensorMap best_;
  std::optional<int64_t> saved_step_;  // of this run's checkpoint
  Stopwatch since_save_;
};

}  // namespace

TrainResult train(const TrainOptions& options, const DeviceOpener& open) {
  RunFolder folder(options.output, {options.overwrite, options.resume});
  const bool finished = folder.start_from() == RunFolder::Start::kFinished;
  std::optional<RunState> saved;
  if (folder.start_from() == RunFolder::Start::kFromCheckpoint) saved = read_run_state(folder.checkpoint());
  const Json record = finished ? folder.read_record() : saved ? saved->record : Json::object();
  // A template that writes the date must write that of the first day, unless the user has set another.
  if (record.contains("template_time"))
    setenv("SOURCE_DATE_EPOCH", to_text(record.at("template_time")).c_str(), 0);

  TrainSetup setup(options);
  if (!finished) return Job(setup, folder).run(std::move(saved), open);
  refuse_changes(record, setup.record(), options.output);
  inform("{} is finished already: there is nothing to resume", options.output);
  return finished_result(record);
}

void dry_run(const TrainOptions& options, const PlanReport& report) {
  const TrainSetup setup(options);
  const auto backend = open_device(options.device);
  const Plan plan = setup.make_plan(*backend);
  setup.announce();
  announce_plan(plan, *backend, setup.blueprint.config);
  report(plan, *backend, setup.blueprint.config);
}

Json to_json(const TrainResult& result) {
  return {{"steps", result.steps},
          {"skipped_steps", result.skipped_steps},
          {"interrupted", result.interrupted},
          {"loss", or_null(result.loss)},
          {"valid_loss_before", or_null(result.valid_loss_before)},
          {"valid_loss_after", or_null(result.valid_loss_after)},
          {"best_step", or_null(result.best_step)},
          {"best_valid_loss", or_null(result.best_valid_loss)},
          {"peak_bytes", result.peak_bytes}};
}

}  // namespace temper
