// A language model and its rows, for a run.

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/random.h"
#include "formats/checkpoint.h"
#include "jobs/train/token_tables.h"
#include "jobs/train/train_data.h"
#include "jobs/train/train_setup.h"
#include "jobs/tune.h"
#include "models/language/decoder_config.h"
#include "models/language/gguf/gguf_limits.h"
#include "quant/type_choices.h"
#include "text/files/tokenizer_files.h"
#include "text/jinja/clock.h"
#include "train/trainer.h"

namespace temper {
namespace {

// A dry run downloads no weights.
ModelSpec spec_of(const TrainOptions& options, const ModelSource& source, const DecoderConfig& config) {
  if (!options.dry_run || has_weights(source.folder)) {
    return open_model(source, config);
  }
  inform("The weights are not here, so the plan is for a 16-bit checkpoint of this shape");
  return {config, random_weights(0),
          source.adapter ? std::optional(read_adapter(*source.adapter)) : std::nullopt, true};
}

// Whether `targets`, if there are any, name just the projections that the adapter has.
bool has_targets(const Adapter& adapter, const DecoderConfig& config, const std::set<std::string>& targets) {
  const Adapter wanted{.targets = targets};
  const std::vector<Module> modules = all_modules(config);
  return targets.empty() || std::all_of(modules.begin(), modules.end(), [&](const Module& module) {
           return wanted.adapts(module.name) == adapter.adapts(module.name);
         });
}

ModelSpec with_starting_adapter(const TrainOptions& options, const ModelSource& source, ModelSpec model) {
  const int64_t rank = options.rank.value_or(kDefaultRank);
  if (!model.adapter)
    model.adapter =
        new_adapter(model.config, rank, options.alpha.value_or(rank), options.seed, options.target_modules);
  Adapter& adapter = *model.adapter;
  if (!source.adapter) adapter.rank_stabilised = options.rslora;
  if (source.adapter && ((options.rslora && !adapter.rank_stabilised) ||
                         !has_targets(adapter, model.config, options.target_modules)))
    fail("{}: --rslora and --target-modules cannot change an adapter that exists", source.adapter->string());
  if (source.adapter) check_rank_and_alpha(options, adapter, *source.adapter);
  if (adapter.dropout > 0 && !options.dropout)
    warn("{}: its lora_dropout is not applied, unless you give --dropout {}", source.adapter->string(),
         adapter.dropout);
  adapter.dropout = options.dropout.value_or(0);
  if (options.train_embeddings) add_tables_to_adapter(model, options.dry_run);
  adapter.base_model = source.name;
  adapter.base_revision = source.revision;
  return model;
}

Schedule schedule_of(const TrainOptions& options, const RowOrder& order, int64_t width) {
  const int64_t steps = options.steps.value_or(options.epochs.value_or(0) * order.steps_per_epoch());
  if (options.warmup > steps) warn("the warm-up of {} steps outlasts the run's {}", *options.warmup, steps);
  return {options.learning_rate.value_or(default_learning_rate(width)),
          options.warmup.value_or(std::min<int64_t>(steps / 10, 100)), steps, options.schedule};
}

// At most ten times a run, and on at most a tenth as many tokens as are trained in between. An evaluation has
// no backward pass, so it then takes under a twentieth of the time.
int64_t default_eval_every(const RowCounts& train, const RowCounts& valid, const RowOrder& order,
                           int64_t steps) {
  return std::max(ceil_div(steps, 10), ceil_div(10 * valid.tokens * order.steps_per_epoch(), train.tokens));
}

// The members are in the order of their cost, so that most mistakes show early.
struct TextSetup final : TrainSetup {
  explicit TextSetup(const TrainOptions& given);

  const RunShape& outline() const override { return whole; }
  Adapter& starting_adapter() override { return spec.adapter.value(); }
  std::unique_ptr<Weights>& weights() override { return spec.weights; }
  Json record() const override;
  void announce() const override;
  Plan make_plan(Backend& backend) const override;
  void check_start() override {
    check_for_untrained_tokens(spec, data.train, codec, options.allow_untrained_tokens);
  }
  std::unique_ptr<Learner> load(Backend& backend, const Plan& plan) override;
  void write(const Path& folder, const Adapter& adapter) const override;

  const TrainOptions& options;
  ModelSource source;
  ModelSpec spec;  // with the adapter to start from
  TextCodec codec;
  TrainData data;
  RowCounts counts;  // of the rows to train on
  int64_t batch_size;
  RowOrder order;
  RunShape whole;
};

class TextLearner final : public Learner {
 public:
  TextLearner(TextSetup& setup, std::unique_ptr<Decoder> model, const Plan& plan)
      : setup_(setup),
        model_(std::move(model)),
        trainer_(*model_, plan, setup.options.optimizer, *setup.options.ranks) {}

  Optimizer& optimizer() override { return trainer_; }
  StepResult step(int64_t number, double learning_rate) override {
    return trainer_.step(setup_.order.rows_of_step(number), learning_rate,
                         Random(~setup_.options.seed, number).next());
  }
  Loss held_out_loss() const override { return trainer_.evaluate(setup_.data.valid); }

 private:
  TextSetup& setup_;
  std::unique_ptr<Decoder> model_;
  Trainer trainer_;
};

std::unique_ptr<Learner> TextSetup::load(Backend& backend, const Plan& plan) {
  auto model = load_model(backend, spec, plan, Task::kTrain);
  spec.adapter.reset();
  return std::make_unique<TextLearner>(*this, std::move(model), plan);
}

TextSetup::TextSetup(const TrainOptions& given)
    : options(given),
      source(find_model(options.model, options.adapter,
                        options.dry_run ? ModelFiles::kConfiguration : ModelFiles::kAll)),
      spec(with_starting_adapter(options, source, spec_of(options, source, source.config()))),
      codec(open_codec(source, options.text)),
      data(options, codec, spec.config.context),
      counts(count(data.train)),
      batch_size(std::min<int64_t>(options.batch_size.value_or(default_batch_size(data.train)),
                                   std::ssize(data.train))),
      order(data.train, batch_size, options.shuffle ? std::optional(options.seed) : std::nullopt) {
  const Schedule schedule = schedule_of(options, order, spec.config.width);
  const RowCounts valid = count(data.valid);
  whole = {
      .schedule = schedule,
      .batch_size = batch_size,
      .max_length = data.max_length,
      .most_tokens =
          std::max({counts.longest, valid.longest, order.most_tokens(schedule.steps, options.ranks->size())}),
      .eval_every = options.eval_every.value_or(default_eval_every(counts, valid, order, schedule.steps)),
      .layers = spec.config.layers,
      .quantize = resolve_quantization(options.quantize, source, spec)};
  if (data.valid.empty() && options.eval_every > 0 && !options.from_record)
    warn("--eval-every does nothing: no rows are held out");
}

Plan TextSetup::make_plan(Backend& backend) const {
  const RowCounts valid = count(data.valid);
  PlanOptions wanted = options.plan;
  wanted.quantize = whole.quantize;
  return plan_training(backend, spec,
                       {Task::kTrain, std::max(counts.longest, valid.longest),
                        std::min(counts.shortest, valid.shortest), batch_size, whole.most_tokens},
                       wanted);
}

void TextSetup::announce() const {
  int64_t parameters = 0;
  const Adapter& adapter = *spec.adapter;
  for (const auto& [key, tensor] : adapter.tensors) {
    const auto is_it = [&own = key](const std::string& module) { return own == whole_module_key(module); };
    if (std::ranges::any_of(adapter.frozen_modules, is_it)) continue;
    if (!adapter.ties_whole_modules || !is_it(kHeadModule)) parameters += tensor.count();
  }
  inform("Data: {} rows to train on ({} tokens, {} of them targets; the longest has {}) and {} held out",
         data.train.size(), counts.tokens, counts.targets, counts.longest, data.valid.size());
  announce_steps(whole, parameters, order.steps_per_epoch(), "row");
  if (const auto& shared = data.main.shared_system; shared && options.text.inherit_system) {
    inform("Every row has the same system message, which becomes the tune's default{}",
           options.text.system.value_or(*shared) == *shared ? "" : " in place of --system");
  }
  if (const std::string obstacle = gguf_obstacle(spec.config); !obstacle.empty())
    inform("This model will not export to GGUF: {}", obstacle);
  if (!adapter.whole_modules.empty())
    inform("With its embeddings, this adapter exports as merged or gguf, but not as gguf-lora");
}

void TextSetup::write(const Path& folder, const Adapter& adapter) const {
  if (has_own_tokenizer(codec)) copy_tokenizer_files(codec.options().adapter, folder / kRunTokenizerFolder);
  write_adapter(folder, adapter);
}

Json TextSetup::record() const {
  const Adapter& adapter = *spec.adapter;
  Json json(
      {{"base",
        {{"model", source.name},
         {"revision", source.revision.empty() ? Json() : Json(source.revision)},
         {"config_fingerprint", source.fingerprint()},
         {"config", std::filesystem::exists(source.folder / "config.json") ? source.config_json() : Json()},
         {"adapter_fingerprint", adapter_fingerprint(source.adapter, adapter, options.output)}}},
       {"longest_row", counts.longest},
       {"data", data.record(options)}});
  json.update(text_record(codec, data.main));
  if (codec.chat_template_source().find("strftime_now") != std::string::npos)
    json["template_time"] = jinja::template_time();
  return new_record(resolved_options(options, whole, adapter, source.adapter), ModelKind::kText, json);
}

}  // namespace

std::unique_ptr<TrainSetup> set_up_text(const TrainOptions& options) {
  return std::make_unique<TextSetup>(options);
}

}  // namespace temper
