#include "jobs/train/train_setup.h"

#include "base/digest.h"
#include "base/error.h"
#include "models/lora_set.h"

namespace temper {
namespace {

constexpr int64_t kHeaderBytesOfATensor = 128;

// Tells the adapter from `source` from others, unless it is in the run's own folder.
Json adapter_fingerprint(const std::optional<Path>& source, const Adapter& adapter, const Path& output) {
  if (!source) return {};
  // An interrupt replaces the run's own adapters with later ones.
  if (is_same_file(*source, output) || is_same_file(*source, output / kRunBestFolder)) return "this run";
  return digest(fmt::format("{} {}", FingerprintedWeights::fingerprint(adapter.tensors), adapter.scale()));
}

}  // namespace

StepOrder step_order(const TrainOptions& options, int64_t items, int64_t usual_batch_size) {
  return {items, options.batch_size.value_or(usual_batch_size),
          options.shuffle ? std::optional(options.seed) : std::nullopt};
}

int64_t steps_of(const TrainOptions& options, const StepOrder& order) {
  return options.steps.value_or(options.epochs.value_or(0) * order.steps_per_epoch());
}

const FingerprintedWeights& fingerprinted(std::unique_ptr<Weights>& weights) {
  weights = std::make_unique<FingerprintedWeights>(std::move(weights));
  return static_cast<const FingerprintedWeights&>(*weights);
}

void check_rank_and_alpha(const TrainOptions& options, const Adapter& adapter, const Path& source) {
  if (options.rank.value_or(adapter.rank) == adapter.rank &&
      options.alpha.value_or(adapter.alpha) == adapter.alpha)
    return;
  fail("{}: this adapter has rank {} and alpha {}, which --rank and --alpha cannot change", source,
       adapter.rank, adapter.alpha);
}

void TrainSetup::settle(TrainOptions options, const Adapter& adapter,
                        const std::optional<Path>& adapter_source) {
  shape.parameters = trained_parameters(adapter);
  for (const auto& [key, tensor] : adapter.tensors)
    shape.adapter_bytes += 4 * tensor.count() + kHeaderBytesOfATensor;
  if (options.dry_run) return;

  Json own = own_record();
  Json base({{"model", adapter.base_model},
             {"revision", adapter.base_revision.empty() ? Json() : Json(adapter.base_revision)}});
  base.update(own["base"]);
  base["adapter_fingerprint"] = adapter_fingerprint(adapter_source, adapter, options.output);
  own["base"] = base;
  // The record has the values that the run has chosen for its defaults.
  options.steps = shape.schedule.steps;
  options.learning_rate = shape.schedule.peak;
  options.warmup = shape.schedule.warmup;
  options.batch_size = shape.order.batch_size();
  options.max_length = shape.max_length;
  options.eval_every = shape.eval_every;
  options.quantize = quantization_name(shape.quantize);
  options.plan.precision = options.plan.fp8() ? "fp8" : "bf16";
  options.rank = adapter.rank;
  options.alpha = adapter.alpha;
  options.dropout = adapter.dropout;
  options.adapter = adapter_source ? fs::absolute(*adapter_source).string() : "";
  record = new_record(options, shape.kind, own);
}

}  // namespace temper
