#include "jobs/train/train_job.h"

#include <fmt/ranges.h>

#include <cmath>
#include <cstdlib>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/log_entry.h"
#include "base/scope_exit.h"
#include "base/stopwatch.h"
#include "infer/image/image_model.h"
#include "jobs/train/distributed.h"
#include "jobs/train/resuming.h"
#include "jobs/train/train_setup.h"
#include "options/recorded_options.h"
#include "run/run_adapter.h"
#include "run/run_folder.h"
#include "run/run_state.h"

namespace temper {
namespace {

constexpr int kMostSkipsInARow = 3;

// Training has diverged. Unlike other errors, this one does not suggest --resume, which would diverge again.
class Diverged : public Error {
 public:
  Diverged(std::string_view what, bool untrained)
      : Error(ErrorCode::kNotFinite,
              fmt::format("{} is not finite, so no adapter is saved: {}, or run `temper doctor`", what,
                          untrained ? "check the model's weights" : "lower --lr")) {}
};

void refuse_changes(const RunRecord& before, const Json& now, const std::string& run) {
  const std::vector<std::string> changes = changes_between(before, {now, run});
  if (changes.empty()) return;
  fail(
      "{0}: cannot resume, since {1}. Undo that, or train on with --adapter {0} and another output, or "
      "replace the run: give --overwrite and no --resume",
      run, fmt::join(changes, "; "));
}

Plan plan_run(const TrainSetup& setup, Backend& backend, PlanOptions wanted) {
  wanted.quantize = setup.shape.quantize;
  return setup.make_plan(backend, wanted);
}

void settle_plan(const TrainSetup& setup, const Plan& plan, const Backend& backend, Ranks& ranks) {
  check_host_memory(ranks, plan);
  for (const std::string& note : setup.notes) inform("{}", note);
  const RunShape& shape = setup.shape;
  const int64_t steps = shape.schedule.steps;
  const int64_t batch = shape.order.batch_size();
  inform("Training {} parameters: {} step{} of {} {}{} ({:.2f} epochs), peak learning rate {:g}",
         shape.parameters, steps, steps == 1 ? "" : "s", batch, shape.item_name(), batch == 1 ? "" : "s",
         static_cast<double>(steps) / static_cast<double>(shape.order.steps_per_epoch()),
         shape.schedule.peak);
  log_entry({.message = fmt::format("Plan: {} {}", name_of(backend.activation_type()), describe(plan)),
             .event = {{"name", "plan"}}});
  if (batch < ranks.size())
    warn("--batch-size {} is for all ranks together, so {} of {} are idle in each step", batch,
         ranks.size() - batch, ranks.size());
}

std::unique_ptr<TrainSetup> set_up(TrainOptions& options) {
  const ModelKind kind = is_image_model(options.model) ? ModelKind::kImage : ModelKind::kText;
  settle_options(options, kind);
  auto setup = kind == ModelKind::kImage ? set_up_images(options) : set_up_text(options);
  if (setup->shape.held_out_items == 0 && options.eval_every > 0 && !options.from_record)
    warn("--eval-every does nothing: no {}s are held out", setup->shape.item_name());
  return setup;
}

// A run on its device, from its first step or from its checkpoint. Only rank 0 has a folder.
class Job {
 public:
  Job(TrainOptions& options, TrainSetup& setup, std::optional<RunFolder>& folder)
      : options_(options),
        ranks_(*options.ranks),
        setup_(setup),
        shape_(setup.shape),
        folder_(folder),
        record_(setup.record) {}

  TrainResult run(std::optional<RunState> saved, RunRecord& stored, const DeviceOpener& open) {
    try {
      if (saved && !ranks_.are_several())
        accept_new_reading(*saved, stored, {record_, ""}, checkpoint_name());
      start(saved, stored, open);
      saved.reset();
      const InterruptWatch watch;
      take_steps_together();
      return folder_ ? finish() : result();
    } catch (const Diverged&) {
      throw;
    } catch (const Error& error) {
      if (!saved_step_ || !folder_) throw;
      fail(error.code(), "{}; the same command with --resume continues from the checkpoint of step {}",
           error.what(), *saved_step_);
    }
  }

 private:
  // Nothing in the folder but its cache is touched until the model is loaded and the checkpoint, if any, is
  // accepted.
  void start(const std::optional<RunState>& saved, const RunRecord& stored, const DeviceOpener& open) {
    refuse_disagreement(ranks_, record_);
    if (saved) {
      refuse_changes(stored, record_, options_.output);
    } else if (options_.resume) {
      inform("{} has no checkpoint, so the run starts from step 1", options_.output);
    }
    OwnDevice device = open_own_device(options_, open);
    backend_ = std::move(device.backend);
    communicator_ = std::move(device.communicator);
    choose_plan(saved);
    parts_ = std::move(setup_).load(*backend_, plan_, folder_ ? &*folder_ : nullptr);
    trainer_.emplace(parts_.make_trainer(plan_, ranks_, communicator_.get()));
    record_["base"]["weights_fingerprint"] = parts_.weights_fingerprint;
    refuse_disagreement(ranks_, record_);
    if (saved) {
      refuse_changes(stored, record_, options_.output);  // with the weights' fingerprint too
      restore(*saved);
    }
    refuse_other_values(ranks_, trainables());
    if (folder_) check_disk_space(*folder_, options_, shape_, progress_.step);
    if (const auto before = saved ? std::nullopt : held_out_loss("before"))
      progress_.valid_loss_before = before->loss;
    ranks_.relay_warnings();
    if (!folder_) return;
    folder_->start(progress_.step, saved ? saved->metrics : std::nullopt);
    folder_->announce(record_, backend_->info().id);
  }

  const Trainables& trainables() const { return parts_.tuning->trainables(); }
  Path checkpoint_name() const { return folder_ ? folder_->checkpoint() : "rank 0's checkpoint"; }

  void choose_plan(const std::optional<RunState>& saved) {
    const std::optional<Plan> stored =
        saved && !saved->execution.is_null()
            ? reusable_plan(saved->execution, *backend_, options_, shape_.layers, shape_.most_tokens)
            : std::nullopt;
    plan_ = stored ? *stored : plan_run(setup_, *backend_, options_.plan);
    plan_.placement.quantize = shape_.quantize;
    settle_plan(setup_, plan_, *backend_, ranks_);
  }

  void restore(const RunState& saved) {
    progress_ = saved.progress;
    trainables().restore(saved.trained, checkpoint_name());
    naming(checkpoint_name().string(), [&] {
      trainer_->optimizer().write_state(saved.optimizer, progress_.step - progress_.skipped_steps);
    });
    // Copied, so that the file's space comes free when it is replaced.
    for (const auto& [key, tensor] : saved.best)
      best_[key] = HostTensor::from_floats(tensor.to_floats(), tensor.shape);
    saved_step_ = progress_.step;
    inform("Resuming after step {} of {}", progress_.step, shape_.schedule.steps);
  }

  // A step that the ranks give up has changed nothing but the gradients, so rank 0 can save without the
  // others.
  void take_steps_together() {
    if (!ranks_.are_several()) return take_steps();
    ranks_.before_interrupted_wait([this] { save_if_possible(); });
    const ScopeExit done([this] { ranks_.before_interrupted_wait(nullptr); });
    try {
      take_steps();
    } catch (const RanksStopped&) {
      request_interrupt();
    } catch (const RankFailed&) {
      save_if_possible();
      throw;
    }
  }

  // Whatever is due after a step comes before the next, so an evaluation that an interrupt cut short is made
  // up for after a resume.
  void take_steps() {
    const Stopwatch clock;
    const int64_t first = progress_.step;
    since_save_ = {};
    for (;;) {
      if (evaluation_is_due()) evaluate();
      const bool is_last = progress_.step >= shape_.schedule.steps;
      if (folder_ && !is_last && !interrupted() && progress_.step > first && save_is_due()) save();
      if (folder_ && !interrupted() && parts_.after_step)
        parts_.after_step(progress_.step, trainer_->optimizer(), *folder_);
      if (is_last || interrupted()) return;
      const StepResult taken = take_step();
      const int64_t left = shape_.schedule.steps - progress_.step;
      const double seconds_left =
          clock.seconds() / static_cast<double>(progress_.step - first) * static_cast<double>(left);
      const std::string speed = shape_.kind == ModelKind::kImage
                                    ? fmt::format("{:.2f} s/step", taken.seconds)
                                    : fmt::format("{:.0f} tokens/s", taken.tokens_per_second());
      show_progress(fmt::format("step {}/{}  loss {}  {}  {}  {} left", progress_.step, shape_.schedule.steps,
                                describe(taken.loss), speed, format_bytes(backend_->peak_bytes()),
                                format_duration(seconds_left)),
                    left == 0);
    }
  }

  StepResult take_step() {
    const int64_t step = progress_.step + 1;
    const double learning_rate = shape_.schedule.learning_rate(step);
    StepResult taken =
        trainer_->step(shape_.order.items_of_step(step), Random(~options_.seed, step), learning_rate);
    Json metrics({{"step", step},
                  {"loss", taken.loss.mean()},
                  {"grad_norm", taken.grad_norm},
                  {"lr", learning_rate},
                  {"tokens_per_s", taken.tokens_per_second()},
                  {"tokens", taken.tokens},
                  {"targets", taken.loss.targets},
                  {"computed_tokens", taken.computed_tokens()}});
    for (const auto& [name, mean] : taken.loss.metrics.means()) metrics[name] = mean;
    if (ranks_.are_several()) metrics["exchange_s"] = taken.exchange_seconds;
    if (folder_) folder_->metrics().add(metrics);
    if (options_.on_step) options_.on_step(metrics);
    progress_.step = step;
    progress_.loss = taken.loss.mean();
    if (std::isfinite(taken.grad_norm)) {
      progress_.skips_in_a_row = 0;
      return taken;
    }
    warn("step {} was skipped: its gradient is not finite", step);
    ++progress_.skipped_steps;
    if (++progress_.skips_in_a_row == kMostSkipsInARow || step == shape_.schedule.steps)
      throw Diverged(fmt::format("the gradient of step {}", step), progress_.skips_in_a_row == step);
    return taken;
  }

  // Empty if no rows are held out, or after an interrupt.
  std::optional<HeldOutLoss> held_out_loss(std::string_view when) {
    const Loss loss = trainer_->evaluate(shape_.held_out_items, shape_.held_out_batch_size);
    if (loss.targets == 0) return std::nullopt;
    if (!std::isfinite(loss.sum)) {
      if (progress_.step == 0) throw Diverged("the held-out loss before training", true);
      throw Diverged(fmt::format("the held-out loss after step {}", progress_.step), false);
    }
    HeldOutLoss found{progress_.step, loss.mean(), loss.metrics.means()};
    Json event({{"name", "held_out_loss"}});
    event.update(to_json(std::vector{found}).front());
    log_entry({.message = fmt::format("Held-out loss {}: {}", when, describe(loss)), .event = event});
    return found;
  }

  bool has_evaluated() const {
    return !progress_.valid_losses.empty() && progress_.valid_losses.back().step == progress_.step;
  }

  bool evaluation_is_due() const {
    const int64_t step = progress_.step;
    return step > 0 && !has_evaluated() &&
           (step == shape_.schedule.steps || (shape_.eval_every > 0 && step % shape_.eval_every == 0));
  }

  void evaluate() {
    const int64_t step = progress_.step;
    const auto loss =
        held_out_loss(step == shape_.schedule.steps ? "after" : fmt::format("at step {}", step));
    if (!loss) return;
    progress_.valid_losses.push_back(*loss);
    if (progress_.best()->step == step) best_ = trainables().read();
  }

  bool save_is_due() const {
    if (!options_.save_every) return since_save_.seconds() >= options_.save_seconds;
    return *options_.save_every > 0 && progress_.step % *options_.save_every == 0;
  }

  void save() {
    folder_->metrics().sync();
    write_run_state(folder_->checkpoint(), {record_, execution_of(plan_, *backend_, options_), progress_,
                                            trainables().read(), best_, trainer_->optimizer().read_state()});
    saved_step_ = progress_.step;
    since_save_ = {};
  }

  void save_if_possible() {
    // A launcher leaves too little time to write one checkpoint twice.
    if (!folder_ || (ranks_.are_several() && interrupted() && saved_step_ == progress_.step)) return;
    try {
      save();
    } catch (const Error& error) {
      warn("{}", error.what());
    }
  }

  TrainResult result() const {
    TrainResult result{.steps = progress_.step,
                       .skipped_steps = progress_.skipped_steps,
                       .interrupted = interrupted(),
                       .peak_bytes = backend_->peak_bytes(),
                       .loss = progress_.loss,
                       .valid_loss_before = progress_.valid_loss_before};
    if (progress_.step == shape_.schedule.steps && has_evaluated())
      result.valid_loss_after = progress_.valid_losses.back().loss;
    if (const auto best = progress_.best()) {
      result.best_step = best->step;
      result.best_valid_loss = best->loss;
    }
    return result;
  }

  TrainResult finish() {
    const TrainResult outcome = result();
    const bool decides = RunRecord(record_, "").holds_out_enough();
    if (decides && outcome.valid_loss_after > outcome.valid_loss_before)
      warn("the held-out loss has risen: try a lower --lr or fewer steps");
    const bool keep_checkpoint = outcome.interrupted || options_.save_every > 0;
    if (keep_checkpoint) save_if_possible();  // if that fails, there may still be room for the adapter
    write_adapters(outcome);
    if (!keep_checkpoint) folder_->remove_checkpoint();
    if (!outcome.interrupted) folder_->remove_cache();

    inform("{} to {}",
           outcome.interrupted ? fmt::format("Interrupted: saved the adapter as of step {}", outcome.steps)
                               : "Saved the adapter",
           folder_->output());
    if (folder_->output() != options_.output)
      inform("The run that it is to replace stays in {} until this one is done", options_.output);
    if (outcome.interrupted && saved_step_) {
      inform("The same command with --resume continues from step {}", *saved_step_);
    } else if (decides && outcome.best_step && *outcome.best_step != outcome.steps) {
      inform("The held-out loss was lowest at step {} ({:.4f}): that adapter is in {}", *outcome.best_step,
             *outcome.best_valid_loss, folder_->output() / kRunBestFolder);
      if (prefers_best(*read_run_record(folder_->output()))) {
        inform("The last adapter is clearly worse, so {} means that one, and {} the last", folder_->output(),
               folder_->output() / "last");
      }
    }
    return outcome;
  }

  void write_adapters(const TrainResult& outcome) {
    const auto writer_of = [this](const TensorMap& values) {
      return [this, &values](const Path& folder) {
        make_folders(folder);
        parts_.write_extras(folder, values);
        parts_.tuning->save(folder, values);
      };
    };
    Json record = record_;
    record["plan"] = to_json(plan_, *backend_);
    if (ranks_.are_several())
      record["plan"].update(
          {{"ranks", ranks_.size()}, {"exchange", communicator_ ? communicator_->name() : "host"}});
    if (const auto best = progress_.best()) {
      record["result"] = {{"steps", best->step}, {"valid_loss_after", best->loss}};
      folder_->write_best(writer_of(best_), record);
    }
    record["result"] = to_json(outcome);
    record["result"]["valid_losses"] = to_json(progress_.valid_losses);
    folder_->finish(writer_of(trainer_->optimizer().result()), record);
  }

  TrainOptions& options_;
  Ranks& ranks_;
  TrainSetup& setup_;
  RunShape& shape_;
  std::optional<RunFolder>& folder_;
  Json record_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Communicator> communicator_;
  Plan plan_;
  RunParts parts_;
  std::optional<Trainer> trainer_;
  Progress progress_;
  TensorMap best_;
  std::optional<int64_t> saved_step_;  // of this run's checkpoint
  Stopwatch since_save_;
};

// Rank 0 reads the checkpoint, and sends it to the others.
std::optional<RunState> checkpoint_in(const std::optional<RunFolder>& folder, Ranks& ranks) {
  std::optional<RunState> saved;
  TensorMap tensors;
  if (folder && folder->start_from() == RunFolder::Start::kFromCheckpoint) {
    tensors = read_safetensors(folder->checkpoint());
    saved = run_state_of(tensors, folder->checkpoint());
  }
  ranks.share(tensors);
  return saved || tensors.empty() ? saved : run_state_of(tensors, "rank 0's checkpoint");
}

}  // namespace

TrainResult train(const TrainOptions& given, const DeviceOpener& open) {
  TrainOptions options = given;  // this rank's
  Ranks& ranks = *options.ranks;
  std::optional<RunFolder> folder;
  if (ranks.leads()) folder.emplace(options.output, RunFolder::Options{options.overwrite, options.resume});
  // If the run is finished, rank 0 makes no exchange, and its leaving stops the others.
  const bool finished = folder && folder->start_from() == RunFolder::Start::kFinished;
  std::optional<RunState> saved = finished ? std::nullopt : checkpoint_in(folder, ranks);
  RunRecord record = finished ? *read_run_record(options.output)
                     : saved  ? RunRecord(saved->record, options.output)
                              : RunRecord();
  if (record.exists()) take_recorded_options(record, options);
  // A template that writes the date must write that of the first day, unless the user has set another.
  if (const auto& time = record.text.template_time)
    setenv("SOURCE_DATE_EPOCH", std::to_string(*time).c_str(), 0);
  if (!finished) share_template_time(ranks);

  const auto setup = set_up(options);
  if (!finished) return Job(options, *setup, folder).run(std::move(saved), record, open);
  refuse_changes(record, setup->record, options.output);
  folder->remove_cache();  // if the run was killed just before removing it
  inform("{} is finished already: there is nothing to resume", options.output);
  return record.result.value();
}

void dry_run(const TrainOptions& given, const PlanReport& report) {
  TrainOptions options = given;
  const auto setup = set_up(options);
  const auto [backend, communicator] = open_own_device(options, open_device);
  const Plan plan = plan_run(*setup, *backend, options.plan);
  settle_plan(*setup, plan, *backend, *options.ranks);
  options.ranks->relay_warnings();
  if (options.ranks->leads()) report(plan, *backend);
}

}  // namespace temper
