#include "jobs/train/train_setup.h"

#include "base/digest.h"
#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "jobs/train/resuming.h"

namespace temper {

void check_rank_and_alpha(const TrainOptions& options, const Adapter& adapter, const Path& source) {
  if (options.rank.value_or(adapter.rank) == adapter.rank &&
      options.alpha.value_or(adapter.alpha) == adapter.alpha)
    return;
  fail("{}: this adapter has rank {} and alpha {}, which --rank and --alpha cannot change", source.string(),
       adapter.rank, adapter.alpha);
}

Json adapter_fingerprint(const std::optional<Path>& source, const Adapter& adapter, const Path& output) {
  if (!source) return {};
  std::error_code absent;
  // An interrupt replaces these with later adapters of the same run.
  for (const Path& own : {output, output / kRunBestFolder}) {
    if (std::filesystem::equivalent(*source, own, absent)) return "this run";
  }
  return digest(fmt::format("{} {}", FingerprintedWeights::fingerprint(adapter.tensors), adapter.scale()));
}

TrainOptions resolved_options(TrainOptions options, const TrainSetup::RunShape& outline,
                              const Adapter& adapter, const std::optional<Path>& adapter_source) {
  options.steps = outline.schedule.steps;
  options.learning_rate = outline.schedule.peak;
  options.warmup = outline.schedule.warmup;
  options.batch_size = outline.batch_size;
  options.max_length = outline.max_length;
  options.eval_every = outline.eval_every;
  options.quantize = quantization_name(outline.quantize);
  options.rank = adapter.rank;
  options.alpha = adapter.alpha;
  options.dropout = adapter.dropout;
  options.adapter = adapter_source ? std::filesystem::absolute(*adapter_source).string() : "";
  return options;
}

void announce_steps(const TrainSetup::RunShape& outline, int64_t parameters, int64_t steps_per_epoch,
                    std::string_view unit) {
  const Schedule& schedule = outline.schedule;
  inform("Training {} parameters: {} step{} of {} {}{} ({:.2f} epochs), peak learning rate {:g}", parameters,
         schedule.steps, schedule.steps == 1 ? "" : "s", outline.batch_size, unit,
         outline.batch_size == 1 ? "" : "s",
         static_cast<double>(schedule.steps) / static_cast<double>(steps_per_epoch), schedule.peak);
}

}  // namespace temper
