#pragma once

#include "base/json_fwd.h"
#include "options/recorded_options.h"
#include "run/run_folder.h"
#include "train/schedule.h"

// What a run needs to know of its model and data, whether those are text or images.
namespace temper {

// A model on its device, with its optimiser and its data.
class Learner {
 public:
  virtual ~Learner() = default;

  virtual Optimizer& optimizer() = 0;
  virtual StepResult step(int64_t number, double learning_rate) = 0;  // counted from 1
  virtual Loss held_out_loss() const = 0;                             // as LossPasses::run
  // Writes whatever else is due after this many steps, and is not in the folder yet.
  // Only rank 0 is asked.
  virtual void show(int64_t /*steps*/, const RunFolder& /*folder*/) {}
};

// What a training command comes to on any device: the model, the data, and each option's value. No weights
// are loaded.
class TrainSetup {
 public:
  struct RunShape {
    Schedule schedule;
    int64_t batch_size = 0;
    int64_t max_length = 0;
    int64_t most_tokens = 0;  // in a rank's share of a step, or in a held-out row
    int64_t eval_every = 0;   // 0 for only at the end
    int64_t layers = 0;
    std::optional<DType> quantize;
    bool shows_seconds = false;  // of a step, rather than tokens a second
  };

  virtual ~TrainSetup() = default;

  virtual const RunShape& outline() const = 0;
  virtual Adapter& starting_adapter() = 0;
  virtual std::unique_ptr<Weights>& weights() = 0;

  // run.json, without its plan and result.
  virtual Json record() const = 0;
  virtual void announce() const = 0;
  virtual Plan make_plan(Backend& backend) const = 0;

  // Both come before the model is loaded, and the first only before step 1.
  virtual void check_start() {}
  virtual void prepare_data(RunFolder& /*folder*/, Backend& /*backend*/) {}
  // It uses up the weights and the starting adapter. The setup must outlive the result.
  virtual std::unique_ptr<Learner> load(Backend& backend, const Plan& plan) = 0;

  virtual void write(const Path& folder, const Adapter& adapter) const { write_adapter(folder, adapter); }
};

// Both take options that settle_options() has completed.
std::unique_ptr<TrainSetup> set_up_text(const TrainOptions& options);
std::unique_ptr<TrainSetup> set_up_images(const TrainOptions& options);

// For both of those:

// An Error if the options ask for another rank or alpha than those of the adapter from `source`.
void check_rank_and_alpha(const TrainOptions& options, const Adapter& adapter, const Path& source);
// Tells the adapter from `source` from others, unless it is in the run's own folder.
Json adapter_fingerprint(const std::optional<Path>& source, const Adapter& adapter, const Path& output);
// For new_record(): `options`, with the values that the run has chosen for its defaults.
TrainOptions resolved_options(TrainOptions options, const TrainSetup::RunShape& outline,
                              const Adapter& adapter, const std::optional<Path>& adapter_source);
void announce_steps(const TrainSetup::RunShape& outline, int64_t parameters, int64_t steps_per_epoch,
                    std::string_view unit);

}  // namespace temper
