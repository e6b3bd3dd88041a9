#include "jobs/train/train_setup.h"

#include "base/digest.h"
#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/version.h"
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

Json start_record(const TrainOptions& options, const TrainSetup::RunShape& outline, const Adapter& adapter,
                  const std::optional<Path>& adapter_source) {
  return {{"format_version", kRunFormatVersion},
          {"temper_version", version()},
          {"options",
           {{"steps", outline.schedule.steps},
            {"batch_size", outline.batch_size},
            {"max_length", outline.max_length},
            {"valid", options.valid.empty() ? Json() : Json(options.valid)},
            {"eval_every", outline.eval_every},
            {"shuffle", options.shuffle},
            {"seed", options.seed},
            {"rank", adapter.rank},
            {"alpha", adapter.alpha},
            {"rslora", options.rslora},
            {"dropout", adapter.dropout},
            {"target_modules", options.target_modules},
            {"train_embeddings", options.train_embeddings},
            {"adapter", adapter_source ? Json(std::filesystem::absolute(*adapter_source).string()) : Json()},
            {"optimizer", options.plan.eight_bit_moments ? "adamw8bit" : "adamw"},
            {"lr", outline.schedule.peak},
            {"warmup", outline.schedule.warmup},
            {"schedule", outline.schedule.decay},
            {"weight_decay", options.optimizer.weight_decay},
            {"max_grad_norm", options.optimizer.max_grad_norm},
            {"adam", {options.optimizer.beta1, options.optimizer.beta2, options.optimizer.epsilon}}}}};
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
