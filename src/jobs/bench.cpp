#include "jobs/bench.h"

#include <algorithm>
#include <cmath>

#include "backend/profile.h"
#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/random.h"
#include "infer/text/generator.h"
#include "jobs/tune.h"
#include "models/language/files/model_source.h"
#include "models/language/gguf/gguf_writing.h"
#include "quant/type_choices.h"
#include "train/objectives/flow_matching.h"
#include "train/objectives/sft.h"
#include "train/trainer.h"

namespace temper {
namespace {

constexpr double kBenchLearningRate = 2e-4;

struct Bench {
  ModelSpec model;
  PlanOptions options;
  std::unique_ptr<Backend> backend;
};

std::optional<DType> mix_named(const std::string& name) {
  for (const ExportType& mix : gguf_mixes()) {
    if (mix.name == name) return mix.type;
  }
  return std::nullopt;
}

// Speed depends on a model's shape and on how evenly its experts are chosen, so a configuration file gets
// random weights.
ModelSpec random_model(const Path& file, std::optional<DType> mix, uint64_t seed) {
  const DecoderConfig config = read_decoder_config(file);
  return {config, random_weights(seed, mix ? gguf_types_for(*mix, config) : stated_types(config))};
}

Bench open_bench(const BenchOptions& options) {
  const std::string& name = options.model.model;
  const bool shape_only = Path(name).extension() == ".json";
  const std::optional<DType> mix = mix_named(options.model.quantize);
  if (mix && !shape_only) {
    throw UsageError(
        fmt::format("--quantize {} is for a config.json: `temper export` makes such a file of a model",
                    options.model.quantize));
  }
  const ModelSource source = shape_only ? ModelSource() : find_model(name, "", ModelFiles::kAll);
  ModelSpec model = shape_only ? random_model(name, mix, options.seed) : open_model(source, source.config());
  const PlanOptions plan = mix ? options.model.plan : plan_options(options.model, source, model);
  return {std::move(model), plan, open_device(options.model.device)};
}

std::vector<int32_t> random_ids(Random& random, int64_t count, const DecoderConfig& config) {
  std::vector<int32_t> ids(count);
  for (int32_t& id : ids) id = static_cast<int32_t>(random.below(config.vocabulary));
  return ids;
}

// The median of the rounds after the warm-up.
double median(std::vector<double> values, int64_t warmup) {
  values.erase(values.begin(), values.begin() + warmup);
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

// A line for each kind of op, with the time that the device's measured limits would allow.
Json profile_of(Backend& backend, const std::function<void()>& round) {
  const std::vector<OpTime> times = profile(backend, round);
  const Limits limits = measure_limits(backend);
  Json ops = Json::array();
  for (const OpTime& op : times) {
    ops.push_back({{"op", op.name},
                   {"calls", op.calls},
                   {"ms", 1e3 * op.seconds},
                   {"limit_ms", 1e3 * limit_seconds(op, limits)}});
  }
  return {{"copy_gb_per_s", limits.bytes_per_second / 1e9},
          {"matmul_gflop_per_s", limits.operations_per_second / 1e9},
          {"ops", ops}};
}

// Adds what both benchmarks report. `round` runs one more of the rounds that were timed, for the profile.
Json with_common_figures(Json figures, const Plan& plan, Backend& backend, const BenchOptions& options,
                         const std::function<void()>& round) {
  figures["peak_gib"] = static_cast<double>(backend.peak_bytes()) / kGiB;
  figures["planned_gib"] = static_cast<double>(plan.memory.on_device()) / kGiB;
  figures["device"] = backend.info().name;
  if (options.profile) figures["profile"] = profile_of(backend, round);
  return figures;
}

Json time_steps(const std::function<StepResult()>& take_step, const Plan& plan, Backend& backend,
                const BenchOptions& options) {
  std::vector<double> seconds;
  double first_step = 0;
  StepResult last;
  for (int64_t step = 0; step < options.warmup + options.steps; ++step) {
    last = take_step();
    if (!std::isfinite(last.grad_norm)) fail("the gradient of step {} is not finite", step + 1);
    seconds.push_back(last.seconds);
    if (step == 0) first_step = options.since_start.seconds();
    show_progress(fmt::format("step {}/{}  {:.0f} tokens/s", step + 1, options.warmup + options.steps,
                              last.tokens_per_second()),
                  step + 1 == options.warmup + options.steps);
  }
  return with_common_figures(
      {{"tokens_per_s", static_cast<double>(last.tokens) / median(seconds, options.warmup)},
       {"steps_per_s", 1 / median(seconds, options.warmup)},
       {"loss", last.loss.mean()},
       {"grad_norm", last.grad_norm},
       {"micro_batch_tokens", plan.micro_batch_tokens},
       {"recompute", plan.recomputed_layers > 0},
       {"first_step_s", first_step}},
      plan, backend, options, take_step);
}

// Latents and prompts are cached before a run, so random ones stand for them.
Json bench_image_training(const BenchTrainOptions& options, const PlanReport& report) {
  const std::string& name = options.model.model;
  if (mix_named(options.model.quantize))
    throw UsageError("--quantize: an image model takes " + either(quantize_names()));
  ImageModelSpec spec = Path(name).extension() == ".json"
                            ? ImageModelSpec{read_denoiser_config(name), random_weights(options.seed)}
                            : open_image_model({name, ModelFiles::kAll, std::nullopt});
  const DenoiserConfig& config = spec.config;
  spec.adapter =
      new_adapter(adaptable_modules(config), options.rank, static_cast<double>(options.rank), options.seed);
  constexpr int64_t kPixelsToAPatch = 16;
  const int64_t side = ceil_div(options.resolution.value_or(1024), kPixelsToAPatch);
  const TokenLayout layout{{side, side}, options.seq};
  PlanOptions wanted = options.model.plan;
  wanted.quantize = quantization_of(options.model.quantize, nullptr);
  const auto backend = open_device(options.model.device);
  const Plan plan = plan_images(*backend, spec, Task::kTrain, count_tokens(config, layout), wanted,
                                [&](Denoiser& model, const Plan& tried) {
                                  FlowMatchingObjective objective(model, tried, {layout});
                                  const Trainer trainer(model.first_adapter().trainables(), objective, tried);
                                });
  if (options.dry_run) {
    report(plan, *backend);
    return {};
  }
  inform("Plan: {}", describe(plan));
  const auto model = load_denoiser(*backend, spec, plan, Task::kTrain);
  FlowMatchingObjective objective(*model, plan, {layout});
  Trainer trainer(model->first_adapter().trainables(), objective, plan);

  Random random(options.seed);
  const auto noise = [&](int64_t rows, int64_t cols) {
    HostTensor values = HostTensor::from_floats(gaussian_noise(random, rows * cols), {rows, cols});
    return MergedTensor{.base = std::move(values)}.as(backend->activation_type(), 1);
  };
  std::vector<ImageExample> examples(
      options.batch, {noise(side * side, config.patch_width),
                      layout.grid,
                      {noise(options.seq, config.text_width),
                       config.family->has_clip ? noise(1, config.pooled_width) : HostTensor()}});
  const auto take_step = [&] {
    for (ImageExample& example : examples) {
      example.noise.level = random.uniform();
      example.noise_seed = random.next();
    }
    return trainer.step(objective.batch_of(examples, Task::kTrain), kBenchLearningRate);
  };
  return time_steps(take_step, plan, *backend, options);
}

struct GenerationTimes {
  double first_token = 0;  // since the program's start
  double prompts = 0;
  double answers = 0;
};

// All requests arrive together. An answer's first token comes from its prompt's pass, and each of the others
// from a step of its own.
GenerationTimes generation_round(const Generator& generator, const BenchGenerateOptions& options,
                                 Random& random) {
  Engine& engine = *generator.engine;
  engine.forget_finished();
  const Stopwatch watch;
  for (int64_t i = 0; i < options.batch; ++i) {
    engine.add({.prompt = random_ids(random, options.seq, generator.model->config()),
                .max_tokens = options.new_tokens + 1,
                .sampling = {.temperature = 0}});
  }
  GenerationTimes times;
  while (!engine.idle()) {
    const std::vector<GenerationEvent> events = engine.step();
    // A chunk without an event is not waited for, so the device may still be busy with it.
    if (events.empty()) generator.model->backend().wait();
    const bool answers = !events.empty() && events.front().counts.generated > 1;
    (answers ? times.answers : times.prompts) += watch.seconds() - times.prompts - times.answers;
    for (const GenerationEvent& event : events) {
      if (event.ending == Ending::kNotFinite) throw Error(ErrorCode::kNotFinite, kNotFiniteMessage);
      if (event.counts.reused > 0)
        fail("two random prompts start alike, which would flatter the figures: change --seed");
      if (times.first_token == 0) times.first_token = options.since_start.seconds();
    }
  }
  return times;
}

}  // namespace

Json bench_training(const BenchTrainOptions& options, const PlanReport& report) {
  const std::string& name = options.model.model;
  if (Path(name).extension() == ".json" ? is_diffusers_config(name) : is_image_model(name))
    return bench_image_training(options, report);
  if (options.resolution)
    throw UsageError(fmt::format("--resolution is for image models, and {} is none", name));
  Bench bench = open_bench(options);
  Backend& backend = *bench.backend;
  const DecoderConfig& config = bench.model.config;
  bench.model.adapter = new_adapter(config, options.rank, static_cast<double>(options.rank), options.seed);
  const Workload workload{Task::kTrain, options.seq, options.seq, options.batch, options.batch * options.seq,
                          "--seq"};
  const Plan plan = plan_sft(backend, bench.model, workload, bench.options);
  if (options.dry_run) {
    report(plan, backend);
    return {};
  }
  inform("Plan: {}", describe(plan));
  const auto model = load_model(backend, bench.model, plan, Task::kTrain);
  bench.model.adapter.reset();
  SftObjective objective(*model, plan);
  Trainer trainer(model->adapter().trainables(), objective, plan);

  Random random(options.seed);
  const auto take_step = [&] {
    std::vector<Example> examples(options.batch);
    for (Example& example : examples) {
      example = {random_ids(random, options.seq, config), std::vector<bool>(options.seq, true)};
      example.trained[0] = false;
    }
    return trainer.step(objective.batch_of(rows_of(examples), Task::kTrain), kBenchLearningRate);
  };
  return time_steps(take_step, plan, backend, options);
}

Json bench_generation(const BenchGenerateOptions& options) {
  const Bench bench = open_bench(options);
  const int64_t context = options.seq + options.new_tokens + 1;
  const Generator generator(*bench.backend, bench.model, nullptr,
                            {.context = context,
                             .streams = options.batch,
                             .cache_tokens = options.batch * context,
                             .plan = bench.options,
                             .cache_option = options.batch == 1 ? "a --seq and an -n that add up to"
                                                                : "a --batch times --seq and -n of"});
  if (const int64_t streams = generator.engine->limits().streams; streams < options.batch)
    fail(ErrorCode::kOutOfMemory, "there is memory for the state of only {} sequences: lower --batch",
         streams);
  Random random(options.seed);
  const auto round = [&] { return generation_round(generator, options, random); };
  std::vector<GenerationTimes> rounds(options.warmup + options.steps);
  std::generate(rounds.begin(), rounds.end(), round);
  const auto speed = [&](int64_t tokens, double (*seconds_of)(const GenerationTimes&)) {
    std::vector<double> seconds(rounds.size());
    std::transform(rounds.begin(), rounds.end(), seconds.begin(), seconds_of);
    return static_cast<double>(options.batch * tokens) / median(seconds, options.warmup);
  };
  return with_common_figures(
      {{"tokens_per_s", speed(options.new_tokens, [](const GenerationTimes& t) { return t.answers; })},
       {"prompt_tokens_per_s", speed(options.seq, [](const GenerationTimes& t) { return t.prompts; })},
       {"overall_tokens_per_s",
        speed(options.new_tokens, [](const GenerationTimes& t) { return t.prompts + t.answers; })},
       {"first_step_s", rounds.front().first_token}},
      generator.plan, *bench.backend, options, round);
}

}  // namespace temper
