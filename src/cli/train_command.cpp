#include <csignal>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/json.h"
#include "cli/commands.h"
#include "jobs/train/train_job.h"
#include "ranks/ranks.h"

namespace temper::cli {
namespace {

int run_train(const TrainOptions& given, bool json) {
  return run_on_ranks([&](Ranks& ranks) {
    TrainOptions options = given;
    options.ranks = &ranks;
    if (options.dry_run) {
      dry_run(options, [&](const auto&... plan) { print_plan(plan..., json); });
      return 0;
    }
    if (options.output.empty()) throw UsageError("--output is required");
    std::signal(SIGPIPE, SIG_IGN);  // a run outlives the reader of its progress
    const TrainResult result = train(options);
    if (json && ranks.leads()) {
      Json summary = to_json(result);
      summary["run"] = options.output;
      print_json(summary);
    }
    return result.interrupted ? kInterruptedStatus : 0;
  });
}

// Reports each step's metrics.
int run_piped_train(const TrainOptions& given) {
  if (is_one_of_ranks()) {  // only rank 0 would get a result
    fail("under mpirun, train with the `temper` command; TEMPER_MPI=off makes each script a run of its own");
  }
  TrainOptions options = given;
  options.on_step = [](const Json& metrics) {
    if (!report_to_caller(metrics)) request_interrupt();
  };
  return run_train(options, true);
}

}  // namespace

Command train_command() { return {"train", "Fine-tune a model with LoRA", run_train, run_piped_train}; }

}  // namespace temper::cli
