// A language model and its rows, for a run.

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "formats/checkpoint.h"
#include "jobs/train/train_data.h"
#include "jobs/train/train_setup.h"
#include "jobs/tune.h"
#include "models/language/decoder_config.h"
#include "models/language/gguf/gguf_writing.h"
#include "text/files/tokenizer_files.h"
#include "text/jinja/template.h"
#include "train/objectives/sft.h"

namespace temper {
namespace {

// A dry run downloads no weights.
ModelSpec spec_of(const TrainOptions& options, const ModelSource& source, const DecoderConfig& config) {
  if (!options.dry_run || has_weights(source.folder)) {
    return open_model(source, config);
  }
  inform("The weights are not here, so the plan is for a 16-bit checkpoint of this shape{}",
         config.mxfp4_experts ? ", with its experts in MXFP4" : "");
  return {config, random_weights(0, stated_types(config)),
          source.adapter ? std::optional(read_adapter(*source.adapter, config)) : std::nullopt, true};
}

// Whether `targets`, if there are any, name just the projections that the adapter has.
bool has_targets(const Adapter& adapter, const DecoderConfig& config, const std::set<std::string>& targets) {
  if (targets.empty()) return true;
  std::vector<Module> adapted = all_modules(config);
  const std::vector<Module> wanted = target_modules(adapted, targets);
  std::erase_if(adapted, [&](const Module& module) { return !adapter.adapts(module); });
  return std::ranges::equal(adapted, wanted, {}, &Module::name, &Module::name);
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

Schedule schedule_of(const TrainOptions& options, const StepOrder& order, int64_t width) {
  const int64_t steps = steps_of(options, order);
  if (options.warmup > steps) warn("the warm-up of {} steps outlasts the run's {}", *options.warmup, steps);
  return {options.learning_rate.value_or(default_learning_rate(width)),
          options.warmup.value_or(std::min<int64_t>(steps / 10, 100)), steps, options.schedule};
}

// At most ten times a run, and on at most a tenth as many tokens as are trained in between. An evaluation has
// no backward pass, so it then takes under a twentieth of the time.
int64_t default_eval_every(const RowCounts& train, const RowCounts& valid, const StepOrder& order,
                           int64_t steps) {
  return std::max(ceil_div(steps, 10), ceil_div(10 * valid.tokens * order.steps_per_epoch(), train.tokens));
}

// The members are in the order of their cost, so that most mistakes show early.
struct TextSetup final : TrainSetup {
  explicit TextSetup(const TrainOptions& given)
      : options(given),
        source(find_model(options.model, options.adapter,
                          options.dry_run ? ModelFiles::kConfiguration : ModelFiles::kAll)),
        spec(with_starting_adapter(options, source, spec_of(options, source, source.config()))),
        codec(open_codec(source, options.text)),
        data(options, codec, spec.config.context),
        counts(count(data.train)) {
    StepOrder order = step_order(options, std::ssize(data.train), default_batch_size(data.train));
    const Schedule schedule = schedule_of(options, order, spec.config.width);
    const RowCounts valid = count(data.valid);
    workload = workload_of(data.train, order, schedule.steps, options.ranks->size());
    workload.longest_row = std::max(counts.longest, valid.longest);
    workload.shortest_row = std::min(counts.shortest, valid.shortest);
    workload.most_tokens = std::max(workload.most_tokens, workload.longest_row);
    shape = {
        .order = order,
        .schedule = schedule,
        .max_length = data.max_length,
        .most_tokens = workload.most_tokens,
        .eval_every = options.eval_every.value_or(default_eval_every(counts, valid, order, schedule.steps)),
        .held_out_items = std::ssize(data.valid),
        .held_out_batch_size = std::ssize(data.valid),
        .layers = spec.config.layers,
        .quantize = resolve_quantization(options.quantize, source, spec)};
    settle(options, *spec.adapter, source.adapter);
    if (!options.dry_run && !options.from_record)
      check_for_untrained_tokens(spec, data.train, codec, options.allow_untrained_tokens);
    write_notes();
  }

  void write_notes() {
    notes = {fmt::format(
        "Data: {} rows to train on ({} tokens, {} of them targets; the longest has {}) and {} held out",
        data.train.size(), counts.tokens, counts.targets, counts.longest, data.valid.size())};
    if (const auto& shared = data.main.shared_system; shared && options.text.inherit_system) {
      notes.push_back(
          fmt::format("Every row has the same system message, which becomes the tune's default{}",
                      options.text.system.value_or(*shared) == *shared ? "" : " in place of --system"));
    }
    if (const std::string obstacle = gguf_obstacle(spec.config); !obstacle.empty())
      notes.push_back("This model will not export to GGUF: " + obstacle);
    if (!spec.adapter->whole_modules.empty())
      notes.emplace_back(
          "With its embeddings, this adapter exports as merged, gguf or mlx, but not as gguf-lora or "
          "mlx-lora");
  }

  // The planner's dry runs and the real run build the same parts.
  RunParts parts_on(Decoder& model, const Plan& plan) const {
    return {.tuning = &model.adapter(),
            .objective = std::make_unique<SftObjective>(model, plan, data.train, data.valid),
            .optimizer = options.optimizer,
            .write_extras = [this](const Path& folder, const TensorMap& /*values*/) {
              if (has_own_tokenizer(codec))
                copy_tokenizer_files(codec.options().adapter, folder / kRunTokenizerFolder);
            }};
  }

  Plan make_plan(Backend& backend, const PlanOptions& wanted) const override {
    return temper::make_plan(backend, spec, workload, wanted,
                             [&](Decoder& model, const Plan& plan, MemoryMeter& meter) {
                               parts_on(model, plan).make_trainer(plan, *options.ranks);
                               meter.book(MemoryUse::kOptimizer);
                             });
  }

  RunParts load(Backend& backend, const Plan& plan, RunFolder* /*folder*/) && override {
    const FingerprintedWeights& weights = fingerprinted(spec.weights);
    const std::shared_ptr<Decoder> model = load_model(backend, spec, plan, Task::kTrain);
    spec.adapter.reset();
    RunParts parts = parts_on(*model, plan);
    parts.model = model;
    parts.weights_fingerprint = weights.fingerprint();
    return parts;
  }

  Json own_record() const override {
    Json json({{"base",
                {{"config_fingerprint", source.fingerprint()},
                 {"config", fs::exists(source.folder / "config.json") ? source.config_json() : Json()}}},
               {"longest_row", counts.longest},
               {"data", data.record(options)}});
    json.update(text_record(codec, data.main));
    if (codec.chat_template_source().find("strftime_now") != std::string::npos)
      json["template_time"] = jinja::template_time();
    return json;
  }

  const TrainOptions& options;
  ModelSource source;
  ModelSpec spec;  // with the adapter to start from
  TextCodec codec;
  TrainData data;
  RowCounts counts;  // of the rows to train on
  Workload workload;
};

}  // namespace

std::unique_ptr<TrainSetup> set_up_text(const TrainOptions& options) {
  return std::make_unique<TextSetup>(options);
}

}  // namespace temper
