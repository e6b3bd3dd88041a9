#pragma once

#include "base/json.h"
#include "checkpoints/fingerprint.h"
#include "options/recorded_options.h"
#include "run/run_folder.h"
#include "train/schedule.h"
#include "train/trainer.h"

// What a run needs to know of its model and data, whether those are text or images.
namespace temper {

// The sizes of a run, once its options have their defaults.
struct RunShape {
  ModelKind kind = ModelKind::kText;
  StepOrder order{0, 0, {}};
  Schedule schedule;
  int64_t max_length = 0;
  int64_t most_tokens = 0;  // in a rank's share of a step, or in a held-out item
  int64_t eval_every = 0;   // 0 for only at the end
  int64_t held_out_items = 0;
  int64_t held_out_batch_size = 0;
  int64_t layers = 0;
  std::optional<DType> quantize;
  int64_t parameters = 0;     // that are trained
  int64_t adapter_bytes = 0;  // in a file

  const char* item_name() const { return kind == ModelKind::kImage ? "image" : "row"; }
};

// What a Trainer is made of, on the device.
struct RunParts {
  std::shared_ptr<void> model;  // to which the others refer
  const Tuning* tuning = nullptr;
  std::unique_ptr<Objective> objective;
  OptimizerOptions optimizer;
  std::string weights_fingerprint;
  // Writes the files that go beside a tune with these values.
  std::function<void(const Path& folder, const TensorMap& values)> write_extras;
  // Optional: writes what is due after this many steps and not in the folder yet, such as sample images.
  std::function<void(int64_t steps, const Optimizer&, const RunFolder&)> after_step;

  Trainer make_trainer(const Plan& plan, Ranks& ranks, Communicator* communicator = nullptr) const {
    return {tuning->trainables(), *objective, plan, optimizer, ranks, communicator};
  }
};

// What a training command comes to on any device: the model, the data, and each option's value. Construction
// checks all that it can without loading weights.
class TrainSetup {  // NOLINT(bugprone-exception-escape): Json's destructor allocates
 public:
  virtual ~TrainSetup() = default;

  virtual Plan make_plan(Backend& backend, const PlanOptions& wanted) const = 0;
  // Uses the setup up, but the result refers to its data. Only rank 0 has a folder.
  virtual RunParts load(Backend& backend, const Plan& plan, RunFolder* folder) && = 0;

  RunShape shape;
  Json record;                     // run.json, without its plan and result
  std::vector<std::string> notes;  // for the user, before the plan

 protected:
  // Completes the shape, and makes the record unless this is a dry run. For the end of a constructor.
  void settle(TrainOptions options, const Adapter& adapter, const std::optional<Path>& adapter_source);
  // The record's fields for this kind of model.
  virtual Json own_record() const = 0;
};

// The options are those that settle_options() has completed.
std::unique_ptr<TrainSetup> set_up_text(const TrainOptions& options);
std::unique_ptr<TrainSetup> set_up_images(const TrainOptions& options);

// What text and image setups share.

// `usual_batch_size` serves unless the options have one.
StepOrder step_order(const TrainOptions& options, int64_t items, int64_t usual_batch_size = 1);
int64_t steps_of(const TrainOptions& options, const StepOrder& order);
// Makes `weights` note what is taken from them.
const FingerprintedWeights& fingerprinted(std::unique_ptr<Weights>& weights);
// An Error if the options ask for another rank or alpha than those of the adapter from `source`.
void check_rank_and_alpha(const TrainOptions& options, const Adapter& adapter, const Path& source);

// An Error if the folder's disk, or the limit on a file's size, has no room for the run's adapters and
// checkpoints.
void check_disk_space(const RunFolder& folder, const TrainOptions& options, const RunShape& shape,
                      int64_t steps_taken);

}  // namespace temper
