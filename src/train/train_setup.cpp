#include "train/train_setup.h"

#include <algorithm>

#include "base/digest.h"
#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/version.h"
#include "formats/checkpoint.h"
#include "text/jinja/clock.h"
#include "train/resuming.h"
#include "train/run_folder.h"

namespace temper {
namespace {

// A dry run downloads no weights.
Blueprint blueprint_of(const TrainOptions& options, const ModelSource& source, const DecoderConfig& config) {
  if (!options.dry_run || has_weights(source.folder)) {
    return open_blueprint(source, config);
  }
  inform("The weights are not here, so the plan is for a 16-bit checkpoint of this shape");
  return {config, random_weights(0),
          source.adapter ? std::optional(read_adapter(*source.adapter)) : std::nullopt, true};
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

// At most ten times a run, and on at most a tenth as many tokens as are trained in between. An evaluation has
// no backward pass, so it then takes under a twentieth of the time.
int64_t default_eval_every(const RowCounts& train, const RowCounts& valid, const RowOrder& order,
                           int64_t steps) {
  return std::max(ceil_div(steps, 10), ceil_div(10 * valid.tokens * order.steps_per_epoch(), train.tokens));
}

Json adapter_fingerprint(const ModelSource& source, const Adapter& adapter, const Path& output) {
  if (!source.adapter) return {};
  std::error_code absent;
  // An interrupt replaces these with later adapters of the same run.
  for (const Path& own : {output, output / "best"}) {
    if (std::filesystem::equivalent(*source.adapter, own, absent)) return "this run";
  }
  return digest(fmt::format("{} {}", FingerprintedWeights::fingerprint(adapter.tensors), adapter.scale()));
}

}  // namespace

TrainSetup::TrainSetup(const TrainOptions& given)
    : options(given),
      source(find_model(options.model, options.adapter,
                        options.dry_run ? ModelFiles::kTokenizer : ModelFiles::kAll)),
      blueprint(with_starting_adapter(options, source, blueprint_of(options, source, source.config()))),
      codec(open_codec(source)),
      max_length(resolve_max_length(options.max_length, blueprint.config.context)),
      data(options, codec, max_length),
      counts(count(data.train)),
      batch_size(std::min<int64_t>(options.batch_size.value_or(default_batch_size(data.train)),
                                   std::ssize(data.train))),
      order(data.train, batch_size, options.shuffle ? std::optional(options.seed) : std::nullopt),
      schedule(schedule_of(options, order)),
      most_tokens(std::max({counts.longest, count(data.valid).longest, order.most_tokens(schedule.steps)})),
      eval_every(
          options.eval_every.value_or(default_eval_every(counts, count(data.valid), order, schedule.steps))),
      quantize(resolve_quantization(options.quantize, source, blueprint)) {
  if (data.valid.empty() && options.eval_every > 0) warn("--eval-every does nothing: no rows are held out");
}

Plan TrainSetup::make_plan(Backend& backend) const {
  const RowCounts valid = count(data.valid);
  PlanOptions wanted = options.plan;
  wanted.quantize = quantize;
  return plan_training(backend, blueprint,
                       {Task::kTrain, std::max(counts.longest, valid.longest),
                        std::min(counts.shortest, valid.shortest), batch_size, most_tokens},
                       wanted);
}

void TrainSetup::announce() const {
  int64_t parameters = 0;
  for (const auto& [key, tensor] : blueprint.adapter->tensors) parameters += tensor.count();
  inform("Data: {} rows to train on ({} tokens, {} of them targets; the longest has {}) and {} held out",
         data.train.size(), counts.tokens, counts.targets, counts.longest, data.valid.size());
  inform("Training {} parameters: {} steps of {} rows ({:.2f} epochs), peak learning rate {:g}", parameters,
         schedule.steps, batch_size,
         static_cast<double>(schedule.steps) / static_cast<double>(order.steps_per_epoch()), schedule.peak);
}

Json TrainSetup::record() const {
  const Adapter& adapter = *blueprint.adapter;
  Json json{
      {"format_version", kRunFormatVersion},
      {"temper_version", version()},
      {"options",
       {{"steps", schedule.steps},
        {"batch_size", batch_size},
        {"max_length", max_length},
        {"valid", options.valid.empty() ? Json() : Json(options.valid)},
        {"eval_every", eval_every},
        {"shuffle", options.shuffle},
        {"seed", options.seed},
        {"rank", adapter.rank},
        {"alpha", adapter.alpha},
        {"adapter", source.adapter ? Json(std::filesystem::absolute(*source.adapter).string()) : Json()},
        {"optimizer", options.plan.eight_bit_moments ? "adamw8bit" : "adamw"},
        {"lr", schedule.peak},
        {"warmup", schedule.warmup},
        {"schedule", schedule.decay},
        {"weight_decay", options.optimizer.weight_decay},
        {"max_grad_norm", options.optimizer.max_grad_norm}}},
      {"base",
       {{"model", source.name},
        {"revision", source.revision.empty() ? Json() : Json(source.revision)},
        {"quantize", quantization_name(quantize)},
        {"config_fingerprint", digest(read_json_object<SortedJson>(config_file(source.folder)).dump())},
        {"adapter_fingerprint", adapter_fingerprint(source, adapter, options.output)}}},
      {"template", codec.has_chat_template() ? Json(codec.chat_template_source()) : Json()},
      {"data",
       {{"file", std::filesystem::absolute(options.data).string()},
        {"rows_read", data.main.rows_read},
        {"rows_cut", data.main.rows_cut},
        {"rows_without_targets", data.main.rows_without_targets},
        {"rows_skipped", data.main.rows_skipped},
        {"rows_trained", data.train.size()},
        {"rows_held_out", data.valid.size()},
        {"tokens", counts.tokens},
        {"targets", counts.targets},
        {"fingerprint", fingerprint(data.train)},
        {"valid_fingerprint", fingerprint(data.valid)}}}};
  if (codec.chat_template_source().find("strftime_now") != std::string::npos)
    json["template_time"] = jinja::template_time();
  return json;
}

}  // namespace temper
