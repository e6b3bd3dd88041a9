#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "formats/safetensors.h"

// A run's checkpoint: one safetensors file, which docs/training.md describes. Every later release must read
// what this one writes, so fields and groups of tensors may be added, but none may change its meaning.
namespace temper {

// Raise it when a checkpoint holds something that an older reader must not pass over.
constexpr int kCheckpointVersion = 2;

struct HeldOutLoss {
  int64_t step = 0;
  double loss = 0;
  std::vector<std::pair<std::string, double>> metrics;  // the objective's own
};

// How far a run has come. The learning rate and the order of the rows follow from the step.
struct Progress {
  int64_t step = 0;  // the last one taken
  int64_t skipped_steps = 0;
  int64_t skips_in_a_row = 0;
  std::optional<double> loss;  // of that step
  std::optional<double> valid_loss_before;
  std::vector<HeldOutLoss> valid_losses;  // since then

  std::optional<HeldOutLoss> best() const;  // the earliest of the lowest
};

Json to_json(const std::vector<HeldOutLoss>& losses);

struct RunState {  // NOLINT(bugprone-exception-escape): Json's destructor allocates
  Json record;     // run.json, without its plan and result
  Json execution;  // the plan, and what it ran on
  Progress progress;
  TensorMap trained;    // under PEFT's keys
  TensorMap best;       // the same at Progress::best(), if there is one
  TensorMap optimizer;  // see Optimizer::state_views()
  // metrics.jsonl up to that step. Only version 1 has it, and it is never written.
  std::optional<std::string> metrics;
};

// Replaces `file` in one step, or leaves it as it was.
void write_run_state(const Path& file, const RunState& state);
// `tensors` are those of `file`. One that is damaged, or from a newer release, is an Error.
RunState run_state_of(const TensorMap& tensors, const Path& file);

}  // namespace temper
